"""The waits between health checks must not keep pbs_mom from stopping."""

import asyncio

from torsion.node.health import health_check


def test_a_cancellation_is_not_lost_when_it_comes_together_with_the_awaited_event():
    async def cancel_just_as_the_wait_ends():
        event = asyncio.Event()
        waiting = asyncio.create_task(health_check._wait(event, 60))
        for _ in range(3):
            await asyncio.sleep(0)
        event.set()
        await asyncio.sleep(0)
        was_waiting = waiting.cancel()
        await asyncio.wait([waiting])
        return waiting.cancelled() == was_waiting

    assert asyncio.run(cancel_just_as_the_wait_ends())

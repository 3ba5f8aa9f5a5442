import asyncio

from torsion.node.health import health_check


def test_a_signal_to_stop_is_not_lost_when_it_comes_with_what_was_awaited():
    async def cancel_as_it_ends():
        event = asyncio.Event()
        waiting = asyncio.create_task(health_check._wait(event, 60))
        for _ in range(3):
            await asyncio.sleep(0)
        event.set()
        await asyncio.sleep(0)
        was_waiting = waiting.cancel()
        await asyncio.wait([waiting])
        return waiting.cancelled() == was_waiting

    assert asyncio.run(cancel_as_it_ends())

"""Carrying out Deliver orders: delivering output that finished runs have left in the spool.

Normally a run's shepherd delivers its output, and this module has nothing to do.
"""

import asyncio
import logging
from collections.abc import Callable

from torsion.daemon.command_wrappers import helper_command
from torsion.model.run import OutputState, RunId
from torsion.node.host_info import HostInfo
from torsion.pbs.escaping import one_line
from torsion.protocol.framing import FrameReader
from torsion.protocol.msgpack_lite import pack, unpack
from torsion.protocol.node_messages import Deliver, Delivered
from torsion.shepherd.files.late_delivery import LateDelivery

log = logging.getLogger(__name__)

_MAX_USERS = 16
_MAX_ORDERS_PER_USER = 1000


class OutputDeliverer:
    """Delivers output in helper processes that run as its owners, one at a time for each user.

    An order that exceeds the limits or gets no result is dropped. The server repeats it.
    """

    def __init__(self, host: HostInfo, node_name: str, answer: Callable[[Delivered], None]) -> None:
        self._host = host
        self._node_name = node_name
        self._answer = answer
        self._pending: dict[str, dict[RunId, Deliver]] = {}  # By user.
        self._tasks: set[asyncio.Task[None]] = set()

    def deliver(self, order: Deliver) -> None:
        if order.user not in self._pending and len(self._pending) < _MAX_USERS:
            self._pending[order.user] = {}
            task = asyncio.create_task(self._deliver_for_user(order.user))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        pending = self._pending.get(order.user)
        if pending is not None and len(pending) < _MAX_ORDERS_PER_USER:
            pending[order.run] = order

    async def _deliver_for_user(self, user: str) -> None:
        pending = self._pending[user]
        try:
            while pending:
                if not await self._run_helper(pending):
                    break
        except OSError as error:
            log.warning("cannot deliver %s's output: %s", user, error)
        finally:
            del self._pending[user]

    async def _run_helper(self, pending: dict[RunId, Deliver]) -> bool:
        """Answers and removes each order that has a result. Returns whether all of them had one."""
        orders = list(pending.values())
        user, uid = orders[0].user, orders[0].uid
        command = helper_command(
            "shepherd.files.late_delivery",
            self._host.state_dir.path,
            self._node_name,
            user,
            str(uid),
            str(self._host.settings.setup_limit_s),
        )
        helper = await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        requests = [_helper_request(order) for order in orders]
        output, errors = await helper.communicate(pack(requests))
        results = FrameReader().feed(output)
        for order, result in zip(orders, results, strict=False):
            state, note, suffixes = unpack(result)
            del pending[order.run]
            self._answer(Delivered(order.run, OutputState(state), note, suffixes))
        if errors:
            log.warning("cannot deliver %s's output: %s", user, one_line(errors.strip()))
        return len(results) == len(orders)


def _helper_request(order: Deliver) -> LateDelivery:
    return LateDelivery(
        order.job_id,
        order.run.attempt,
        order.start_count,
        order.spool_stem,
        order.streams,
        order.suffix,
        order.drops_partial,
        order.collected,
        order.in_doubt,
    )

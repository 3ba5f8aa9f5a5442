"""Having output that runs have left in the spool delivered, as its owner."""

import asyncio
import logging
from collections.abc import Callable

from torsion.daemon.command_wrappers import helper_line
from torsion.model.run import OutputState, RunId
from torsion.node.host_info import HostInfo
from torsion.pbs.escaping import one_line
from torsion.protocol.framing import FrameReader
from torsion.protocol.msgpack_lite import pack, unpack
from torsion.protocol.node_messages import Deliver, Delivered
from torsion.shepherd.files.late_delivery import LateDelivery

log = logging.getLogger(__name__)

_MOST_USERS, _MOST_FOR_A_USER = 16, 1000


class OutputDeliverer:
    """An order that finds no room, or is not answered, is dropped. The server repeats it."""

    def __init__(self, site: HostInfo, node: str, answer: Callable[[Delivered], None]) -> None:
        self._site = site
        self._node = node
        self._answer = answer
        self._wanted: dict[str, dict[RunId, Deliver]] = {}  # By user.
        self._tasks: set[asyncio.Task[None]] = set()

    def deliver(self, order: Deliver) -> None:
        if order.user not in self._wanted and len(self._wanted) < _MOST_USERS:
            self._wanted[order.user] = {}
            self._tasks.add(task := asyncio.create_task(self._serve(order.user)))
            task.add_done_callback(self._tasks.discard)
        wanted = self._wanted.get(order.user)
        if wanted is not None and len(wanted) < _MOST_FOR_A_USER:
            wanted[order.run] = order

    async def _serve(self, user: str) -> None:
        try:
            while self._wanted[user] and await self._run_helper(self._wanted[user]):
                pass
        except OSError as error:
            log.warning("cannot deliver %s's output: %s", user, error)
        finally:
            del self._wanted[user]

    async def _run_helper(self, wanted: dict[RunId, Deliver]) -> bool:
        """Returns whether it answered all the orders."""
        orders = list(wanted.values())
        user, uid, site = orders[0].user, orders[0].uid, self._site
        arguments = (site.home.path, self._node, user, str(uid), str(site.settings.setup_limit_s))
        helper = await asyncio.create_subprocess_exec(
            *helper_line("shepherd.files.late_delivery", *arguments),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        output, complaint = await helper.communicate(pack([_errand(order) for order in orders]))
        results = FrameReader().feed(output)
        for order, (state, note, suffixes) in zip(orders, map(unpack, results), strict=False):
            del wanted[order.run]
            self._answer(Delivered(order.run, OutputState(state), note, suffixes))
        if complaint:
            log.warning("cannot deliver %s's output: %s", user, one_line(complaint.strip()))
        return len(results) == len(orders)


def _errand(order: Deliver) -> LateDelivery:
    return LateDelivery(
        order.job_id,
        order.run.attempt,
        order.start_count,
        order.spool_stem,
        order.streams,
        order.suffix,
        order.drops_partial,
    )

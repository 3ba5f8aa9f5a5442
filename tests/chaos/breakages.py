"""Ways to break Torsion on purpose, to show that the checker notices."""

from typing import NamedTuple


class Breakage(NamedTuple):
    edits: list[tuple[str, str, str]]  # Each edit is a file, its old text and the new text.
    fault: str  # The kind of fault that exposes the bug.
    hosts: tuple[str, ...]  # The hosts on which that fault is injected.


BREAKAGES = {
    # The server answers first, and commits a moment later.
    "commit-order": Breakage(
        edits=[
            (
                "server/commit/pipeline.py",
                "                await self._commit(changes)\n",
                "                from torsion.rules.events import SendReply\n"
                "                effects = self.engine.cluster.effects\n"
                "                answers = [one for one in effects if isinstance(one, SendReply)]\n"
                "                others = [one for one in effects if type(one) is not SendReply]\n"
                "                effects[:] = others\n"
                "                perform(answers)\n"
                "                await asyncio.sleep(0.05)\n"
                "                await self._commit(changes)\n",
            )
        ],
        fault="kill_daemon",
        hosts=("head",),
    ),
    # The server takes a run that was lost with its node for one that never began.
    "run-check": Breakage(
        edits=[
            (
                "rules/runs/reconcile.py",
                "    end = status.end\n",
                "    end = status.end\n"
                "    if end and end.ending is Ending.REBOOTED:\n"
                "        end = RunEnd(Ending.NEVER_BEGAN)\n",
            )
        ],
        fault="lose_power",
        hosts=("n1", "n2"),
    ),
    # CRIU lets a job that it has saved run on for a moment, so the image is behind.
    "stale-image": Breakage(
        edits=[
            (
                "shepherd/checkpoint/criu.py",
                "arguments, lambda: None):\n            yield\n",
                '[*arguments, b"--leave-running"], lambda: None):\n            yield\n'
                "        select.select([], [], [], 0.5)\n",
            )
        ],
        fault="kill_fork_server",
        hosts=("n1",),
    ),
    # The server's start orders never expire.
    "start-deadline": Breakage(
        edits=[("rules/runs/start_run.py", "node.clock_offset + cluster", "1e9 + cluster")],
        fault="oversleep",
        hosts=("n1", "n2"),
    ),
}

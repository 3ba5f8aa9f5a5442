"""What a shepherd does in place of an executor that was killed or stopped, or is stuck."""

import time
from collections.abc import Callable

from torsion.pbs import exit_status
from torsion.shepherd.executor import Executor
from torsion.shepherd.job.process_tree import ProcessTree
from torsion.shepherd.messages import KillReason
from torsion.shepherd.progress import ENDING, SETTING_UP, SharedProgress
from torsion.shepherd.records import Ending, RunEnd, Usage
from torsion.system.clock import boot_clock


def kill_processes(
    executor: Executor, reason: KillReason | None, pause: Callable[[float], None]
) -> ProcessTree:
    """Kills the executor, and then the job's processes, which the shepherd has adopted."""
    executor.kill()
    process_tree = ProcessTree(pause)
    process_tree.note_other_child()
    process_tree.terminate(reason.kill_delay_s if reason else 0)
    return process_tree


def presumed_end(
    progress: SharedProgress,
    trouble: str,
    reason: KillReason | None,
    cpu_s: float,
    *,
    has_final_image: bool,
    was_restored: bool,
) -> RunEnd:
    """Returns how the run ended, as far as the executor's recorded progress shows.

    `trouble` says what happened to the executor, and `reason` why the run was being ended.
    """
    usage = Usage(progress.used_s(boot_clock()), cpu_s)
    lost = RunEnd(Ending.LOST, trouble, exit_status.LOST, time.time(), progress.leader, usage)
    reason_note = reason.note if reason else ""
    if has_final_image:
        return lost._replace(ending=Ending.CHECKPOINTED, note="", exit_status=0)
    if progress.stage == ENDING:
        status = progress.exit_status
        return lost._replace(ending=Ending.FINISHED, note=reason_note, exit_status=status)
    if progress.stage == SETTING_UP and not was_restored and not reason_note:
        return RunEnd(Ending.NEVER_BEGAN, trouble)
    if reason:
        status = reason.exit_status
        return lost._replace(ending=Ending.FINISHED, note=reason_note, exit_status=status)
    return lost

"""Running prologues and epilogues ("hooks"), with TORQUE's arguments, variables and exit codes."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from torsion.model.user import UserAccount
from torsion.pbs import exit_status, job_variables
from torsion.pbs.escaping import one_line
from torsion.pbs.units import format_duration
from torsion.shepherd.messages import NO_EXTRA_OUTPUT, ExtraOutput
from torsion.shepherd.records import Ending, RunEnd, Usage
from torsion.shepherd.run_order import LaunchSpec, RunOrder
from torsion.system.clock import boot_clock
from torsion.system.launch_process import ProcessSpec, launch_by_spawn

# The roles of the site's hooks, which are also the names of their files in mom_priv.
PROLOGUE = "prologue"
USER_PROLOGUE = "prologue.user"
EPILOGUE = "epilogue"
USER_EPILOGUE = "epilogue.user"
PRECANCEL = "epilogue.precancel"
SITE_HOOKS = (PROLOGUE, USER_PROLOGUE, EPILOGUE, USER_EPILOGUE, PRECANCEL)
SISTER_SUFFIX = ".parallel"  # Added to the file's name for a sister node.
# The roles of the job's own hooks, from `-l prologue=` and `-l epilogue=`.
OWN_PROLOGUE = "own prologue"
OWN_EPILOGUE = "own epilogue"

SYSTEM_PATH = b"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_ABORT_CODE = 1  # A prologue exits with this to end the job. Any other failure requeues the job.
_MAX_OUTPUT_BYTES = 1 << 20


class HookResult(NamedTuple):
    """How a hook ended. The defaults stand for success, and for a hook that does not exist."""

    code: int | None = 0  # None if the hook did not exit.
    failure: str = ""

    def end_after_failed_prologue(self) -> RunEnd:
        if self.code == _ABORT_CODE:
            return RunEnd(Ending.FINISHED, self.failure, exit_status.SETUP_FAILED)
        return RunEnd(Ending.NEVER_BEGAN, self.failure)


class Hooks:
    """Runs the hooks of one run. An epilogue is given the run's `end`, and a prologue None."""

    def __init__(
        self,
        spec: LaunchSpec,
        order: RunOrder,
        account: UserAccount,
        pause: Callable[[float], None],
    ) -> None:
        self._spec = spec
        self._order = order
        self._account = account
        self._pause = pause

    def run(
        self,
        role: str,
        streams: tuple[int, int],
        end: RunEnd | None,
        is_cancelled: Callable[[], bool],
    ) -> HookResult:
        """Runs a hook in the working directory, with `streams` as its output and error."""
        path = self._order.hooks[role]
        if role in (OWN_PROLOGUE, OWN_EPILOGUE):
            name = f"job's {role} {one_line(path)}"
        else:
            name = one_line(os.path.basename(path))
        arguments = [path, *self._arguments(end)]
        variables = hook_variables(self._spec, self._order)
        try:
            pid = launch_by_spawn(ProcessSpec(path, arguments, variables, (0, *streams)))
        except OSError as error:
            return HookResult(None, f"the {name} cannot be run: {error.strerror}")
        return self._wait_for(pid, name, is_cancelled)

    def run_as_daemon(
        self, role: str, end: RunEnd | None, is_cancelled: Callable[[], bool] = lambda: False
    ) -> tuple[HookResult, ExtraOutput]:
        """Runs a hook as the daemon's user, if the run has one for this role.

        Its output is collected and returned, because only the job's user may open the job's files.
        """
        if role not in self._order.hooks:
            return HookResult(), NO_EXTRA_OUTPUT
        os.chdir(os.path.dirname(self._order.hooks[role]))
        os.umask(0o022)
        scratch_path = self._order.journal_path + b"~"
        with _unnamed_file(scratch_path) as output_file, _unnamed_file(scratch_path) as error_file:
            result = self.run(role, (output_file.fileno(), error_file.fileno()), end, is_cancelled)
            output = os.pread(output_file.fileno(), _MAX_OUTPUT_BYTES, 0)
            error = os.pread(error_file.fileno(), _MAX_OUTPUT_BYTES, 0)
        os.chdir("/")
        if result.failure and (lines := (error.strip() or output.strip()).splitlines()):
            result = HookResult(result.code, f"{result.failure} ({one_line(lines[-1][:200])})")
        return result, ExtraOutput(output, error)

    def _wait_for(self, pid: int, name: str, is_cancelled: Callable[[], bool]) -> HookResult:
        limit_s = self._spec.setup_limit_s
        give_up_at = boot_clock() + limit_s
        while True:
            ended_pid, wait_status = os.waitpid(pid, os.WNOHANG)
            if ended_pid:
                break
            is_late = boot_clock() >= give_up_at
            if is_late or is_cancelled():
                # The hook is not waited for, because it may be stuck in a hung file system.
                with suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
                what = f"did not finish within {limit_s} s" if is_late else "was cut short"
                return HookResult(None, f"the {name} {what}")
            self._pause(give_up_at - boot_clock())
        code = os.waitstatus_to_exitcode(wait_status)
        if code == 0:
            return HookResult()
        what = f"exited with {code}" if code > 0 else f"was ended by signal {-code}"
        return HookResult(code, f"the {name} {what}")

    def _arguments(self, end: RunEnd | None) -> list[bytes]:
        order, account = self._order, self._account
        resources, queue, charged_account = self._spec.hook_arguments
        identity = [
            order.job_id.encode(),
            os.fsencode(account.user),
            os.fsencode(account.group),
            order.job_name,
        ]
        if end is None:
            return [*identity, resources, queue, charged_account, order.script_path]
        return [
            *identity,
            b"%d" % end.session,
            resources,
            _resources_used(end.usage or Usage()),
            queue,
            charged_account,
            b"%d" % end.exit_status,
            order.script_path,
        ]


def hook_variables(spec: LaunchSpec, order: RunOrder) -> dict[bytes, bytes]:
    """Returns the few variables that a hook or a checkpoint script gets."""
    assigned = spec.final_variables | order.variables
    variables = job_variables.for_hook(assigned, spec.variables, spec.hook_arguments.resources)
    if b"LANG" in os.environb:
        variables[b"LANG"] = os.environb[b"LANG"]
    variables[b"TORSION_HOME"] = os.fsencode(spec.state_directory)
    variables[b"PATH"] = SYSTEM_PATH
    return variables


def _resources_used(usage: Usage) -> bytes:
    return (
        f"cput={format_duration(usage.cpu_s)},vmem={usage.virtual_kb}kb,"
        f"walltime={format_duration(usage.walltime_s)},mem={usage.memory_kb}kb,energy_used=0"
    ).encode()


def _unnamed_file(path: bytes) -> BinaryIO:
    file = open(path, "w+b", buffering=0)  # noqa: SIM115
    os.unlink(path)
    return file

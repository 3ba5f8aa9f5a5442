"""Prologues and epilogues, with TORQUE's arguments, variables and exit codes."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from torsion.model.user import UserAccount
from torsion.pbs import exit_status
from torsion.pbs.escaping import one_line
from torsion.pbs.units import format_duration
from torsion.shepherd import untyped_messages as messages
from torsion.shepherd.run_order import (
    LaunchSpec,
    RunOrder,
)
from torsion.shepherd.untyped_messages import EndFields, Remarks
from torsion.system.clock import boot_clock
from torsion.system.launch_process import ProcessSpec, pooled

PROLOGUE, USER_PROLOGUE = "prologue", "prologue.user"
EPILOGUE, USER_EPILOGUE, PRECANCEL = "epilogue", "epilogue.user", "epilogue.precancel"
SITE_HOOKS = (PROLOGUE, USER_PROLOGUE, EPILOGUE, USER_EPILOGUE, PRECANCEL)
SISTER_SUFFIX = ".parallel"
# From -l prologue= and -l epilogue=.
OWN_PROLOGUE, OWN_EPILOGUE = "own prologue", "own epilogue"

_ABORT = 1
_MOST_OUTPUT_BYTES = 1 << 20
_PASSED_ON = (
    *(b"LANG", b"PBS_GPUFILE", b"PBS_JOBID", b"PBS_MSHOST", b"PBS_NODEFILE", b"PBS_NODENUM"),
    *(b"PBS_NP", b"PBS_NUM_NODES", b"PBS_NUM_PPN", b"PBS_O_WORKDIR", b"TORSION_HOME"),
)
_PATH = b"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


class HookResult(NamedTuple):
    code: int | None = 0  # None if it did not exit.
    failure: str = ""

    def as_prologue(self) -> EndFields | None:
        """How the run ends, unless it may go on."""
        if not self.failure:
            return None
        if self.code == _ABORT:
            return EndFields(messages.FINISHED, self.failure, exit_status.SETUP_FAILED)
        return EndFields(messages.NEVER_BEGAN, self.failure)


class Hooks:
    def __init__(
        self,
        template: LaunchSpec,
        task: RunOrder,
        account: UserAccount,
        pause: Callable[[float], None],
    ) -> None:
        self._template = template
        self._task = task
        self._account = account
        self._pause = pause

    def run(
        self,
        role: str,
        streams: tuple[int, int],
        end: EndFields | None = None,
        cancelled: Callable[[], object] = bool,
    ) -> HookResult:
        """In the present directory. An epilogue is given the run's `end`."""
        path = self._task.hooks.get(role)
        if path is None:
            return HookResult()
        name, limit_s = one_line(os.path.basename(path)), self._template.setup_limit_s
        if role in (OWN_PROLOGUE, OWN_EPILOGUE):
            name = f"job's {role} {one_line(path)}"
        try:
            pid = pooled(
                ProcessSpec(
                    path,
                    [path, *self._arguments(end)],
                    variables(self._template, self._task),
                    (0, *streams),
                )
            )
        except OSError as error:
            return HookResult(None, f"the {name} cannot be run: {error.strerror}")
        give_up_at = boot_clock() + limit_s
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            if (late := boot_clock() >= give_up_at) or cancelled():
                # Not waited for: it may be stuck in a hung file system.
                with suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
                why = f"did not finish within {limit_s} s" if late else "was cut short"
                return HookResult(None, f"the {name} {why}")
            self._pause(give_up_at - boot_clock())
        code = os.waitstatus_to_exitcode(ended[1])
        how = f"exited with {code}" if code >= 0 else f"was ended by signal {-code}"
        return HookResult(code, f"the {name} {how}" if code else "")

    def run_as_daemon(
        self, role: str, end: EndFields | None = None, cancelled: Callable[[], object] = bool
    ) -> tuple[HookResult, Remarks]:
        """Its output is collected, because only the user may open the job's files."""
        if role not in self._task.hooks:
            return HookResult(), Remarks()
        os.chdir(os.path.dirname(self._task.hooks[role]))
        os.umask(0o022)
        scratch = self._task.journal_path + b"~"
        with _unnamed_file(scratch) as output, _unnamed_file(scratch) as error:
            outcome = self.run(role, (output.fileno(), error.fileno()), end, cancelled)
            texts = [os.pread(file.fileno(), _MOST_OUTPUT_BYTES, 0) for file in (output, error)]
        os.chdir("/")
        if outcome.failure and (lines := (texts[1].strip() or texts[0].strip()).splitlines()):
            outcome = HookResult(outcome.code, f"{outcome.failure} ({one_line(lines[-1][:200])})")
        return outcome, Remarks(texts[0], texts[1])

    def _arguments(self, end: EndFields | None) -> list[bytes]:
        own, account = self._task.variables, self._account
        resources, queue, charged = self._template.hook_arguments
        names = (os.fsencode(account.user), os.fsencode(account.group))
        first = [own[b"PBS_JOBID"], *names, own[b"PBS_JOBNAME"]]
        if end is None:
            return [*first, resources, queue, charged, self._task.script_path]
        walltime_s, cpu_s, memory_kb, virtual_kb = end.usage or (0, 0, 0, 0)
        used = (
            f"cput={format_duration(cpu_s)},vmem={virtual_kb}kb,"
            f"walltime={format_duration(walltime_s)},mem={memory_kb}kb,energy_used=0"
        )
        last = [queue, charged, b"%d" % end.exit_status, self._task.script_path]
        return [*first, b"%d" % end.session, resources, used.encode(), *last]


def variables(template: LaunchSpec, task: RunOrder) -> dict[bytes, bytes]:
    """Of what the user submitted, only the working directory reaches a script that is root."""
    known = dict(os.environb) | template.final_variables | task.variables
    known[b"PBS_O_WORKDIR"] = template.variables.get(b"PBS_O_WORKDIR", b"")
    passed = {name: known[name] for name in _PASSED_ON if name in known}
    resources = dict(pair.partition(b"=")[::2] for pair in template.hook_arguments[0].split(b","))
    return passed | {b"PATH": _PATH, b"PBS_RESOURCE_NODES": resources.get(b"nodes", b"")}


def _unnamed_file(path: bytes) -> BinaryIO:
    file = open(path, "w+b", buffering=0)  # noqa: SIM115
    os.unlink(path)
    return file

"""Turning the server's order into a shepherd's: the job's variables, files and interpreter."""

import os

from torsion.daemon.account import Account
from torsion.home import Home, host_name
from torsion.node.logins import Applicant
from torsion.pbs.ids import format_id
from torsion.pbs.streams import element_path, expand_path
from torsion.pbs.variables import split_variables
from torsion.shepherd import login
from torsion.shepherd.orders import Task, Template
from torsion.wire.link import Start

# Scripts look at this to tell TORQUE from PBS Pro. It is the release that Torsion matches.
_PBS_VERSION = b"TORQUE-6.1.3"
_DEFAULT_PATH = b"/usr/local/bin:/usr/bin:/bin"
_FROM_DAEMON = (b"LANG", b"TZ")


class Recipe:
    """Made once for a job, and used for each of its runs that is placed alike."""

    def __init__(self, order: Start, account: Account, home: Home) -> None:
        assert order.body is not None
        self._home = home
        self._spec = spec = order.body.spec
        self._basis = _basis(order)
        submitted = split_variables(order.body.variables)
        shell = spec.shell or account.shell
        user = os.fsencode(account.user)
        variables = {
            **{name: os.environb[name] for name in _FROM_DAEMON if name in os.environb},
            b"PATH": _DEFAULT_PATH,
            **submitted,
            b"HOME": account.home,
            b"LOGNAME": user,
            b"USER": user,
            b"SHELL": shell,
        }
        self.template = Template(
            script=order.body.script,
            interpreter=_interpreter(order.body.script) or [shell],
            arguments=list(spec.arguments),
            # `-S /usr/bin/python3` names an interpreter, which has no profile to read.
            login_shell=shell if os.path.basename(shell) in login.PROFILES else account.shell,
            named_shell=spec.shell,
            variables=variables,
            final_variables=_job_variables(order, home),
            submitted_path=submitted.get(b"PATH", b""),
            commands_folder=os.fsencode(home.commands),
            start_dir=spec.start_dir,
            umask=spec.umask,
            undelivered_folder=os.fsencode(home.undelivered),
        )
        resources = tuple(spec.resources.items())
        key = (spec.user, shell, order.queue, resources, spec.variables_digest, spec.umask)
        self.applicant = Applicant(key, order.run.number, spec.name)

    def suits(self, order: Start) -> bool:
        return _basis(order) == self._basis

    def task(self, order: Start, journal: str, login_mode: int) -> Task:
        spec, element = self._spec, order.element
        suffix = "" if element is None else f"-{element}"
        # A requeued job's old run may still be dying here, with files of its own.
        rerun = f".{order.run.attempt}" if order.start_count > 1 else ""
        stem = f"{order.run.number}{suffix}.{order.server}{rerun}"
        node_file = os.fsencode(f"{self._home.node_files}/{stem}")
        variables = {
            b"PBS_JOBID": format_id(order.run.number, order.server, element).encode(),
            b"PBS_JOBNAME": f"{spec.name}{suffix}".encode(),
            b"PBS_JOBCOOKIE": os.urandom(16).hex().upper().encode(),
            b"PBS_NODEFILE": node_file,
            b"PBS_GPUFILE": node_file + b"gpu",
            b"PBS_MICFILE": node_file + b"mic",
        }
        if element is not None:
            variables[b"PBS_ARRAYID"] = b"%d" % element

        def stream(path: bytes) -> bytes:
            known = (variables, self.template.final_variables, self.template.variables)
            return element_path(expand_path(path, spec.work_dir, *known), element)

        return Task(
            journal=os.fsencode(journal),
            expires_at=order.expires_at,
            variables=variables,
            script_path=os.fsencode(f"{self._home.scripts}/{stem}.SC"),
            node_file=node_file,
            node_lines="".join(
                [f"{it.node}\n" * len(it.slots) for it in order.allotments]
            ).encode(),
            output_path=stream(spec.error_path if spec.join == "eo" else spec.output_path),
            error_path=stream(spec.output_path if spec.join == "oe" else spec.error_path),
            login=login_mode,
            walltime_s=order.walltime_s,
            kill_delay_s=order.kill_delay_s,
            start_count=order.start_count,
        )


def _basis(order: Start) -> tuple[object, ...]:
    widths = [len(allotment.slots) for allotment in order.allotments]
    return (order.run.incarnation, order.run.number, order.queue, order.walltime_s, widths)


def _job_variables(order: Start, home: Home) -> dict[bytes, bytes]:
    variables = {
        b"ENVIRONMENT": b"BATCH",
        b"HOSTNAME": os.fsencode(host_name()),
        b"PBS_ENVIRONMENT": b"PBS_BATCH",
        b"PBS_MOMPORT": b"0",
        b"PBS_NODENUM": b"0",
        b"PBS_NP": b"%d" % sum(len(allotment.slots) for allotment in order.allotments),
        b"PBS_NUM_NODES": b"%d" % len(order.allotments),
        b"PBS_NUM_PPN": b"%d" % len(order.allotments[0].slots),
        b"PBS_QUEUE": order.queue.encode(),
        b"PBS_TASKNUM": b"1",
        b"PBS_VERSION": _PBS_VERSION,
        b"PBS_VNODENUM": b"0",
        b"TORSION_HOME": os.fsencode(home.path),
    }
    if order.walltime_s:
        variables[b"PBS_WALLTIME"] = b"%d" % order.walltime_s
    return variables


def _interpreter(script: bytes) -> list[bytes]:
    """Reads `#!` as the kernel does. Doing it here lets scripts run from a `noexec` home."""
    if not script.startswith(b"#!"):
        return []
    return script[2:4096].partition(b"\n")[0].partition(b"\0")[0].strip().split(None, 1)

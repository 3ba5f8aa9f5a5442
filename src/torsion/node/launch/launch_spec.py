"""Turning the server's order into a shepherd's."""

import hashlib
import os
import resource

from msgspec import to_builtins

from torsion.model.resource_request import Mechanism, ProcessLimits
from torsion.model.run import Image
from torsion.model.settings import LoginShell
from torsion.node.host_info import HostInfo
from torsion.node.launch import job_environment
from torsion.node.launch.find_hooks import find_hooks
from torsion.node.monitor.job_limits import limits_of
from torsion.pbs import output_paths, signals, spool
from torsion.pbs.environment import RESTART_VARIABLE, split_variables
from torsion.pbs.ids import format_id
from torsion.protocol.node_messages import Start
from torsion.shepherd import messages
from torsion.shepherd.checkpoint.quiesce import FINISHED_VARIABLE
from torsion.shepherd.job import out_of_memory
from torsion.shepherd.job.prologue_epilogue import OWN_EPILOGUE, OWN_PROLOGUE
from torsion.shepherd.messages import CheckpointMethod, LaunchSpec, RunOrder
from torsion.system.launch_process import Limit

# So that the node, which says why, usually ends a job for its CPU time before the kernel does.
_CPU_GRACE_S = 5
_OF_EACH_RUN = (b"PBS_JOBID", b"PBS_JOBNAME", b"PBS_ARRAYID", b"PBS_ARRAY_INDEX", b"PBS_ARRAY_ID")


class LaunchSpecBuilder:
    """Made once for a job, and used for each of its runs that is placed alike."""

    def __init__(self, order: Start, site: HostInfo) -> None:
        assert order.body is not None
        self._site = site
        self._spec = spec = order.body.spec
        self._basis = _basis(order, site)
        self._submitted = submitted = split_variables(order.body.variables)
        self.limits = limits = limits_of(order)
        # A personal cluster gives a job a cgroup of its own only to hold it to its memory.
        contained = site.cgroups and (site.shared or limits.memory_bytes)
        # Root's own jobs on a shared cluster get their limits and groups as anyone's do.
        own = spec.uid == site.own_account.uid and not (site.shared and spec.uid == 0)
        folder = spool.spool_folder(
            order.spool_dir, site.home.undelivered, spec.user, shared=site.shared
        )
        group = "" if own and spec.group == site.own_account.group else spec.group
        caveat = ""
        if group and site.own_account.uid != 0:
            why = "a cluster that is not root's cannot change groups"
            group, caveat = "", f"it runs in the group {site.own_account.group}, not {group}: {why}"
        self.template = LaunchSpec(
            user=spec.user,
            uid=spec.uid,
            account=site.own_account if own else None,
            script=order.body.script,
            interpreter=_interpreter(order.body.script),
            arguments=list(spec.arguments),
            named_shell=spec.shell,
            interactive=spec.interactive and not order.rank,
            variables=job_environment.defaults(order, spec, site) | submitted,
            final_variables=job_environment.of_job(order, spec, site),
            named_variables={
                name: submitted[name]
                for name in map(str.encode, spec.named_variables)
                if name in submitted
            },
            submitted_path=submitted.get(b"PATH", b""),
            start_dir=spec.start_dir,
            umask=spec.umask,
            rank=order.rank,
            parallel=len(order.allotments) > 1,
            limits=_process_limits(order.ceilings, limits.virtual_bytes, order.enforce_memory),
            memory_bytes=limits.memory_bytes if contained else 0,
            hook_facts=[_listed(spec.resources), order.queue.encode(), order.account.encode()],
            setup_limit_s=site.settings.setup_limit_s,
            home=site.home.path,
            spool_folder=os.fsencode(folder),
            in_place=spool.streams_in_place(spec, everything=order.in_place),
            oom_score=_oom_score(order, limits.memory_bytes),
            cgroups=list(site.cgroups) if site.cgroups and contained else [],
            counting_cgroups=[site.cgroups.prefix, site.cgroups.memory] if site.cgroups else [],
            group=group,
            groups=list(order.groups),
            is_array=order.element is not None,
            niceness=int(spec.resources.get("nice", 0)),
            forwards_x11=spec.forwards_x11 and spec.interactive,
            caveat=caveat,
            method=None if order.rank else _method(order, spec.user, site),
            warning=order.warning,
            warns_shell_only=signals.warns_shell_only(spec.resources.get("signal", "")),
            logs_in=spec.resources.get("login_shell", order.login_shell) != LoginShell.NEVER,
        )
        self._guarded = bool(site.shared or contained or group or spec.stage_in or spec.stage_out)
        self._guarded |= self.template.method is not None
        self._own_hooks = {
            role: os.fsencode(spec.resources[name])
            for name, role in (("prologue", OWN_PROLOGUE), ("epilogue", OWN_EPILOGUE))
            if name in spec.resources and not order.rank
        }

    def suits(self, order: Start) -> bool:
        return _basis(order, self._site) == self._basis

    def hooks(self) -> dict[str, bytes]:
        """Raises OSError for a script of the site's that must not or cannot be run."""
        sister = self.template.rank > 0
        return (
            find_hooks(self._site.home.mom_priv, self._spec.job_type, sister=sister)
            | self._own_hooks
        )

    def task(self, order: Start, journal: str, hooks: dict[str, bytes]) -> RunOrder:
        spec, site, element, run = self._spec, self._site, order.element, order.run
        own, first = order.allotments[order.rank], order.rank == 0
        label = f"{run.number}" if element is None else f"{run.number}-{element}"
        apart = order.start_count > 1 or self.template.parallel
        stem = output_paths.run_stem(order.server, run.number, element, run.attempt, apart)
        node_file = os.fsencode(f"{site.home.node_files}/{stem}")
        job_id = format_id(run.number, order.server, element)
        naming = output_paths.naming_variables(
            spec.user, spec.name, job_id, element, order.queue, own.node
        )
        files = job_environment.node_files(order.allotments)
        # The same on every node, and not to be guessed by a user who would take the name first.
        secret = hashlib.blake2s(repr(tuple(run)).encode(), digest_size=4).hexdigest()
        remote = output_paths.remote_paths(spec, element, naming, self._submitted) if first else {}
        staged = {f"{output_paths.STAGE_IN}{at}": it for at, it in enumerate(spec.stage_in)}
        staged |= {f"{output_paths.STAGE_OUT}{at}": it for at, it in enumerate(spec.stage_out)}
        script_path = os.fsencode(f"{site.home.scripts}/{stem}.SC") if self.template.script else b""
        tmpdir = os.fsencode(f"{site.tmpdir.rstrip('/')}/torsion.{label}.{secret}")
        spool_stem = b"%s/%s" % (self.template.spool_folder, stem.encode())
        scratch = (
            b"%s.image.%s" % (tmpdir, os.urandom(6).hex().encode()) if self.template.method else b""
        )
        origin = order.origin
        if origin and origin.mechanism is not Mechanism.SIGNAL:
            script_path, node_file, tmpdir, spool_stem = origin.paths
        elif origin and origin.in_place and first:
            *_, tmpdir, spool_stem = origin.paths
        return RunOrder(
            journal=os.fsencode(journal),
            expires_at=order.expires_at,
            guarded=self._guarded or bool(hooks),
            attempt=run.attempt,
            variables={
                **{name: naming[name] for name in _OF_EACH_RUN if name in naming},
                b"PBS_JOBCOOKIE": os.urandom(16).hex().upper().encode(),
                b"TMPDIR": tmpdir,
                b"TORSION_ATTEMPT": b"%d" % run.attempt,
                **({RESTART_VARIABLE: b"%d" % (order.start_count - 1)} if origin else {}),
                **({FINISHED_VARIABLE: tmpdir + b"/.finished"} if self.template.method else {}),
                **job_environment.naming_files(node_file, files),
                **job_environment.for_gpus(order, self._submitted, site),
                **(job_environment.of_msub_run(job_id, element) if spec.from_msub else {}),
            },
            script_path=script_path,
            files=files,
            cpus=site.pinning.take(run, own.slots) if order.pin_cores and not own.exclusive else [],
            streams={
                key: (host, path, self._local_path(order, host, path))
                for key, (host, path) in remote.items()
                if key not in staged
            },
            staged={
                key: (it.host, output_paths.with_index(it.local, element))
                for key, it in staged.items()
                if first
            },
            spool_stem=spool_stem,
            hooks=hooks,
            walltime_s=order.walltime_s,
            kill_delay_s=order.kill_delay_s,
            start_count=order.start_count,
            origin=_plain(origin) if origin else None,
            scratch=scratch,
            requeue_on_oom=order.requeue_on_oom,
        )

    def _local_path(self, order: Start, host: str, path: bytes) -> bytes:
        if host in order.local_hosts or path == b"/dev/null":
            return path
        if here := output_paths.mapped_by_usecp(
            self._site.settings.usecp, host or order.server, path
        ):
            return here
        return path if self._site.is_shared(self._spec.user, host, os.path.dirname(path)) else b""


def _basis(order: Start, site: HostInfo) -> tuple[object, ...]:
    shares = [(it.node, len(it.slots), it.ranks, it.memory_bytes) for it in order.allotments]
    placing = (order.pin_cores, order.allotments[order.rank].exclusive)
    job = (order.run.incarnation, order.run.number, order.queue, order.walltime_s)
    # qalter can change these between two runs.
    asked = (order.body and order.body.spec, order.account, order.ceilings, order.kill_delay_s)
    saving = (order.checkpointing, order.warning, order.origin and order.origin.usage)
    settings = (order.enforce_memory, order.login_shell, order.spool_dir, order.in_place)
    return (job, asked, saving, order.rank, settings, shares, placing, site.settings, order.groups)


def _oom_score(order: Start, limit_bytes: int) -> int:
    if limit_bytes:
        return out_of_memory.RESERVED_SCORE
    reserved = order.allotments[order.rank].memory_bytes
    return out_of_memory.UNENFORCED_SCORE if reserved else out_of_memory.UNRESERVED_SCORE


def _method(order: Start, user: str, site: HostInfo) -> CheckpointMethod | None:
    if (wanted := order.checkpointing) is None or wanted.mechanism is None:
        return None
    settings = site.settings
    programs = {
        Mechanism.CRIU: (site.criu.program, site.home.criu_gate),
        Mechanism.SCRIPTS: (settings.checkpoint_script, settings.restart_script),
        Mechanism.SIGNAL: (),
    }[wanted.mechanism]
    return CheckpointMethod(
        *(wanted.mechanism.value, wanted.signal, wanted.depth, wanted.folder),
        os.fsencode(site.images_of(user)),
        settings.checkpoint_limit_s,
        [os.fsencode(program) for program in programs if program],
    )


def _plain(image: Image) -> messages.ImageFields:
    return messages.ImageFields(*to_builtins(image, builtin_types=[bytes]))


def _listed(resources: dict[str, str]) -> bytes:
    pairs = [f"{name}={value}" for name, value in resources.items() if name != "nodect"]
    if "nodes" in resources:
        pairs.append(f"neednodes={resources['nodes']}")
    return ",".join(pairs).encode()


def _process_limits(
    ceilings: ProcessLimits, virtual_bytes: int, enforce_memory: bool
) -> list[Limit]:
    def least(*limits: int) -> int:
        return min(filter(None, limits), default=0)

    limits = []
    if cpu_s := least(ceilings.process_cpu_s, ceilings.cpu_s and ceilings.cpu_s + _CPU_GRACE_S):
        limits.append((resource.RLIMIT_CPU, cpu_s, cpu_s + _CPU_GRACE_S))
    if enforce_memory and (size := least(ceilings.process_virtual_bytes, virtual_bytes)):
        limits.append((resource.RLIMIT_AS, size, size))
    if ceilings.file_bytes:
        limits.append((resource.RLIMIT_FSIZE, ceilings.file_bytes, ceilings.file_bytes))
    return limits


def _interpreter(script: bytes) -> list[bytes]:
    """Reads `#!` as the kernel does. Doing it here lets scripts run from a `noexec` home."""
    if not script.startswith(b"#!"):
        return []
    return script[2:4096].partition(b"\n")[0].partition(b"\0")[0].strip().split(None, 1)

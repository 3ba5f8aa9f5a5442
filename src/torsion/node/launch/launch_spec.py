"""Turning the server's start order into the LaunchSpec and RunOrder that a shepherd gets."""

import hashlib
import os
import resource

from msgspec import to_builtins

from torsion.model.job import JobSpec
from torsion.model.resource_request import Mechanism, ProcessLimits
from torsion.model.run import Image, RunPaths
from torsion.model.settings import LoginShell
from torsion.model.sweep import variable_names
from torsion.node.host_info import HostInfo
from torsion.node.launch import job_environment, node_file
from torsion.node.launch.find_hooks import find_hooks
from torsion.node.monitor.memory_and_cpu_limits import limits_of
from torsion.pbs import job_variables, output_paths, signals, spool
from torsion.pbs.environment import RESTART_VARIABLE, split_variables
from torsion.pbs.ids import format_id
from torsion.protocol.node_messages import Start
from torsion.shepherd import records
from torsion.shepherd.checkpoint.quiesce import FINISHED_VARIABLE
from torsion.shepherd.job import out_of_memory
from torsion.shepherd.job.prologue_epilogue import OWN_EPILOGUE, OWN_PROLOGUE
from torsion.shepherd.run_order import (
    CheckpointMethod,
    HookArguments,
    LaunchSpec,
    RunOrder,
    read_image,
)
from torsion.system.launch_process import Limit

# The kernel's limit on CPU time is this much higher than the job's. So the node, which tells the
# user why, usually ends the job first.
_CPU_GRACE_S = 5


class LaunchSpecBuilder:
    """Builds a job's launch spec once, and a RunOrder for each of its runs that is placed alike."""

    def __init__(self, order: Start, host: HostInfo) -> None:
        assert order.body is not None
        job = order.body.spec
        self._host = host
        self._job = job
        self._inputs = _launch_spec_inputs(order, host)
        self._submitted = split_variables(order.body.variables)
        self._row_variables = variable_names(job.sweep.columns) if job.sweep else []
        self.limits = limits_of(order)
        self.spec = self._build_spec(order, order.body.script)
        self._needs_executor = bool(
            host.shared
            or self.spec.cgroup_layout
            or self.spec.group
            or self.spec.checkpoint_method
            or job.stage_in
            or job.stage_out
        )
        self._own_hooks = {} if order.rank else _own_hooks(job)

    def suits(self, order: Start) -> bool:
        """Whether `spec` is the right launch spec for this order too."""
        return _launch_spec_inputs(order, self._host) == self._inputs

    def hooks(self) -> dict[str, bytes]:
        """Returns the paths of the run's prologues and epilogues, by role.

        Raises OSError if one of the site's scripts must not or cannot be run.
        """
        is_sister = self.spec.rank > 0
        site_hooks = find_hooks(self._host.state_dir.mom_priv, self._job.job_type, sister=is_sister)
        return site_hooks | self._own_hooks

    def run_order(self, order: Start, journal_path: str, hooks: dict[str, bytes]) -> RunOrder:
        """Returns what a shepherd needs for one run besides `spec`, and takes the run's CPUs."""
        job, host, run, element = self._job, self._host, order.run, order.element
        allocation = order.allocations[order.rank]
        job_id = format_id(run.number, order.server, element)
        naming = output_paths.naming_variables(
            job.user, job.name, job_id, element, order.queue, allocation.node
        )
        node_files = node_file.contents(order.allocations)
        paths = self._new_paths(order)
        scratch_directory = b""
        if self.spec.checkpoint_method:
            scratch_directory = b"%s.image.%s" % (paths.tmpdir, os.urandom(6).hex().encode())
        restart_image = None
        if order.origin:
            paths = _paths_for_restart(paths, order.origin, order.rank)
            restart_image = read_image(to_builtins(order.origin, builtin_types=[bytes]))
        is_pinned = order.pin_cores and not allocation.exclusive
        staged_files = {} if order.rank else _staged_files(job, element)
        return RunOrder(
            journal_path=os.fsencode(journal_path),
            expires_at=order.expires_at,
            needs_executor=self._needs_executor or bool(hooks),
            attempt=run.attempt,
            variables=self._run_variables(order, naming, paths, node_files),
            script_path=paths.script,
            node_files=node_files,
            cpus=host.pinning.take(run, allocation.slots) if is_pinned else [],
            streams={} if order.rank else self._streams(order, naming, staged_files),
            staged_files=staged_files,
            spool_stem=paths.spool_stem,
            hooks=hooks,
            walltime_s=order.walltime_s,
            kill_delay_s=order.kill_delay_s,
            start_count=order.start_count,
            restart_image=restart_image,
            scratch_directory=scratch_directory,
            requeue_on_oom=order.requeue_on_oom,
            job_id=job_id,
            job_name=naming[job_variables.JOB_NAME],
            node_file=paths.node_file,
            command=self._command(order),
            has_retry_left=order.has_retry_left,
        )

    def _command(self, order: Start) -> list[bytes]:
        job = self._job
        if job.sweep and order.element is not None:
            return job.sweep.command_for(order.element, order.row)
        return list(job.arguments) if job.is_command else []

    def _build_spec(self, order: Start, script: bytes) -> LaunchSpec:
        job, host, limits, submitted = self._job, self._host, self.limits, self._submitted
        # A personal cluster gives a job a cgroup of its own only to enforce a memory limit.
        cgroup_layout = host.cgroups if host.shared or limits.memory_bytes else None
        # Root's own jobs on a shared cluster get their limits and groups as anyone's do.
        runs_as_daemon = job.uid == host.own_account.uid and not (host.shared and job.uid == 0)
        group, caveat = _group_to_join(job, host, runs_as_daemon=runs_as_daemon)
        spool_directory = spool.user_spool_directory(
            order.spool_dir, host.state_dir.undelivered, job.user, shared=host.shared
        )
        named = map(str.encode, job.named_variables)
        return LaunchSpec(
            user=job.user,
            uid=job.uid,
            account=host.own_account if runs_as_daemon else None,
            script=script,
            interpreter=_interpreter(script),
            arguments=list(job.arguments),
            named_shell=job.shell,
            interactive=job.interactive and not order.rank,
            variables=job_environment.default_variables(order, job, host) | submitted,
            final_variables=job_environment.final_variables(order, job, host),
            named_variables={name: submitted[name] for name in named if name in submitted},
            submitted_path=submitted.get(b"PATH", b""),
            start_dir=job.start_dir,
            umask=job.umask,
            rank=order.rank,
            parallel=len(order.allocations) > 1,
            limits=_process_limits(
                order.process_limits, limits.virtual_bytes, order.enforce_memory
            ),
            memory_bytes=limits.memory_bytes if cgroup_layout else 0,
            hook_arguments=HookArguments(
                _resource_list(job.resources), order.queue.encode(), order.account.encode()
            ),
            setup_limit_s=host.settings.setup_limit_s,
            state_directory=host.state_dir.path,
            spool_directory=os.fsencode(spool_directory),
            in_place_streams=spool.streams_in_place(job, everything=order.in_place),
            oom_score=_oom_score(order, limits.memory_bytes),
            cgroup_layout=list(cgroup_layout or ()),
            oom_cgroup_layout=[host.cgroups.prefix, host.cgroups.memory] if host.cgroups else [],
            group=group,
            niceness=int(job.resources.get("nice", 0)),
            forwards_x11=job.forwards_x11 and job.interactive,
            caveat=caveat,
            checkpoint_method=None if order.rank else _checkpoint_method(order, job.user, host),
            walltime_warning=order.warning,
            warns_shell_only=signals.warns_shell_only(job.resources.get("signal", "")),
            logs_in=job.resources.get("login_shell", order.login_shell) != LoginShell.NEVER,
            server_groups=list(order.groups),
            is_array=order.element is not None,
            first_node=order.allocations[0].node,
            collects_output=job.collects_output,
        )

    def _new_paths(self, order: Start) -> RunPaths:
        host, run, element = self._host, order.run, order.element
        may_overlap = order.start_count > 1 or self.spec.parallel
        stem = output_paths.run_stem(order.server, run.number, element, run.attempt, may_overlap)
        script = b""
        if self.spec.script:
            script = os.fsencode(f"{host.state_dir.scripts}/{job_variables.script_name(stem)}")
        label = f"{run.number}" if element is None else f"{run.number}-{element}"
        # This is the same on every node, but a user who wants to take the name cannot guess it.
        secret = hashlib.blake2s(repr(tuple(run)).encode(), digest_size=4).hexdigest()
        return RunPaths(
            script,
            os.fsencode(f"{host.state_dir.node_files}/{stem}"),
            os.fsencode(f"{host.tmpdir.rstrip('/')}/torsion.{label}.{secret}"),
            b"%s/%s" % (self.spec.spool_directory, stem.encode()),
        )

    def _run_variables(
        self,
        order: Start,
        naming: dict[bytes, bytes],
        paths: RunPaths,
        node_files: dict[bytes, bytes],
    ) -> dict[bytes, bytes]:
        cookie = os.urandom(16).hex().upper().encode()
        variables = job_variables.for_run(self._job, naming, order.element, paths.node_file, cookie)
        variables.update(zip(self._row_variables, order.row, strict=False))
        variables[b"TMPDIR"] = paths.tmpdir
        variables[b"TORSION_ATTEMPT"] = b"%d" % order.run.attempt
        variables[b"TORSION_RETRY"] = b"%d" % order.retry_count
        if order.origin:
            variables[RESTART_VARIABLE] = b"%d" % (order.start_count - 1)
        if self.spec.checkpoint_method:
            variables[FINISHED_VARIABLE] = paths.tmpdir + b"/.finished"
        variables |= node_file.hostfile_variables(paths.node_file, node_files)
        variables |= job_environment.for_gpus(order, self._submitted, self._host)
        return variables

    def _streams(
        self, order: Start, naming: dict[bytes, bytes], staged_files: dict[str, tuple[str, bytes]]
    ) -> dict[str, tuple[str, bytes, bytes]]:
        remote = output_paths.remote_paths(self._job, order.element, naming, self._submitted)
        return {
            key: (remote_host, path, self._local_path(order, remote_host, path))
            for key, (remote_host, path) in remote.items()
            if key not in staged_files
        }

    def _local_path(self, order: Start, remote_host: str, path: bytes) -> bytes:
        """Returns the path of another host's file on this node, or b"" if none is known."""
        if remote_host in order.local_hosts or path == b"/dev/null":
            return path
        usecp_rules = self._host.settings.usecp
        if mapped := output_paths.mapped_by_usecp(usecp_rules, remote_host or order.server, path):
            return mapped
        is_shared = self._host.is_shared(self._job.user, remote_host, os.path.dirname(path))
        return path if is_shared else b""


def _launch_spec_inputs(order: Start, host: HostInfo) -> tuple[object, ...]:
    """Returns everything in an order that its launch spec depends on, for comparison."""
    shares = [
        (share.node, len(share.slots), share.ranks, share.memory_bytes)
        for share in order.allocations
    ]
    placement = (order.rank, shares, order.pin_cores, order.allocations[order.rank].exclusive)
    job = (order.run.incarnation, order.run.number, order.queue, order.walltime_s, order.groups)
    # qalter can change these between two runs.
    request = (
        order.body and order.body.spec,
        order.account,
        order.process_limits,
        order.kill_delay_s,
    )
    checkpoints = (order.checkpointing, order.warning, order.origin and order.origin.usage)
    settings = (order.enforce_memory, order.login_shell, order.spool_dir, order.in_place)
    return (job, request, checkpoints, settings, placement, host.settings)


def _group_to_join(job: JobSpec, host: HostInfo, *, runs_as_daemon: bool) -> tuple[str, str]:
    """Returns the group to change to, if any, and what to tell the user if that is impossible."""
    daemon = host.own_account
    group = "" if runs_as_daemon and job.group == daemon.group else job.group
    if group and daemon.uid != 0:
        why = "a cluster that is not root's cannot change groups"
        return "", f"it runs in the group {daemon.group}, not {group}: {why}"
    return group, ""


def _own_hooks(job: JobSpec) -> dict[str, bytes]:
    """Returns the scripts that the job names with `-l prologue=` and `-l epilogue=`, by role."""
    roles = {"prologue": OWN_PROLOGUE, "epilogue": OWN_EPILOGUE}
    return {
        role: os.fsencode(job.resources[name])
        for name, role in roles.items()
        if name in job.resources
    }


def _paths_for_restart(new: RunPaths, image: Image, rank: int) -> RunPaths:
    """Returns a run's paths, with those of the image wherever the restart depends on them."""
    if image.mechanism is not Mechanism.SIGNAL:
        return image.paths  # The restored processes still use all of them.
    if image.in_place and rank == 0:
        return new._replace(tmpdir=image.paths.tmpdir, spool_stem=image.paths.spool_stem)
    return new


def _staged_files(job: JobSpec, element: int | None) -> dict[str, tuple[str, bytes]]:
    staged = {}
    for prefix, files in (
        (output_paths.STAGE_IN, job.stage_in),
        (output_paths.STAGE_OUT, job.stage_out),
    ):
        for number, file in enumerate(files):
            staged[f"{prefix}{number}"] = (file.host, output_paths.with_index(file.local, element))
    return staged


def _oom_score(order: Start, limit_bytes: int) -> int:
    if limit_bytes:
        return out_of_memory.RESERVED_SCORE
    reserved_bytes = order.allocations[order.rank].memory_bytes
    return out_of_memory.UNENFORCED_SCORE if reserved_bytes else out_of_memory.UNRESERVED_SCORE


def _checkpoint_method(order: Start, user: str, host: HostInfo) -> CheckpointMethod | None:
    wanted = order.checkpointing
    if wanted is None or wanted.mechanism is None:
        return None
    settings = host.settings
    programs = {
        Mechanism.CRIU: (host.criu.program, host.state_dir.criu_gate),
        Mechanism.SCRIPTS: (settings.checkpoint_script, settings.restart_script),
        Mechanism.SIGNAL: (),
    }[wanted.mechanism]
    return CheckpointMethod(
        mechanism=records.Mechanism(wanted.mechanism.value),
        signal=wanted.signal,
        depth=wanted.depth,
        base=wanted.directory,
        default_base=os.fsencode(host.images_of(user)),
        limit_s=settings.checkpoint_limit_s,
        programs=[os.fsencode(program) for program in programs if program],
    )


def _resource_list(resources: dict[str, str]) -> bytes:
    """Returns a job's resources as TORQUE lists them for a prologue."""
    pairs = [f"{name}={value}" for name, value in resources.items() if name != "nodect"]
    if "nodes" in resources:
        pairs.append(f"neednodes={resources['nodes']}")
    return ",".join(pairs).encode()


def _process_limits(
    requested: ProcessLimits, virtual_bytes: int, enforce_memory: bool
) -> list[Limit]:
    """Returns the limits that the kernel enforces on each of the job's processes."""
    limits = []
    job_cpu_s = requested.cpu_s + _CPU_GRACE_S if requested.cpu_s else 0
    if cpu_s := _lowest_limit(requested.process_cpu_s, job_cpu_s):
        limits.append((resource.RLIMIT_CPU, cpu_s, cpu_s + _CPU_GRACE_S))
    size_bytes = _lowest_limit(requested.process_virtual_bytes, virtual_bytes)
    if enforce_memory and size_bytes:
        limits.append((resource.RLIMIT_AS, size_bytes, size_bytes))
    if requested.file_bytes:
        limits.append((resource.RLIMIT_FSIZE, requested.file_bytes, requested.file_bytes))
    return limits


def _lowest_limit(*limits: int) -> int:
    """Returns the lowest of some limits, where 0 means no limit."""
    return min(filter(None, limits), default=0)


def _interpreter(script: bytes) -> list[bytes]:
    """Reads the `#!` line as the kernel does, so that scripts can run from a `noexec` mount."""
    if not script.startswith(b"#!"):
        return []
    line = script[2:4096].partition(b"\n")[0].partition(b"\0")[0]
    return line.strip().split(None, 1)

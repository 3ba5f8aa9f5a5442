"""What is the same for every run on this node: its hardware, settings, cgroups and directories."""

import hashlib
import logging
import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

from torsion import __version__, user_database
from torsion.daemon import command_wrappers, durable_files
from torsion.daemon.own_user import own_account
from torsion.model.settings import NO_CRIU, Hardware
from torsion.node.gpus import Gpus
from torsion.node.health import criu_check
from torsion.node.launch.cpu_pinning import CpuPinning
from torsion.pbs import hydra
from torsion.pbs.escaping import listed
from torsion.protocol.node_messages import NodeSettings
from torsion.shepherd.checkpoint import criu
from torsion.state_directory import StateDirectory, host_name
from torsion.system import cgroups, switch_user

log = logging.getLogger(__name__)

_TRUST_PROBE_FOR_S = 60.0
_MAX_SHARED_DIRECTORIES = 1000


class HostInfo:
    """The facts about this node that starting and watching runs depends on.

    Creating it also claims the node's cgroups, and installs the files that jobs need.
    """

    def __init__(self, state_dir: StateDirectory, *, runs_jobs: bool) -> None:
        self.state_dir = state_dir
        self.shared = bool(state_dir.roles())  # The cluster is shared, and not personal.
        self.own_account = own_account()
        self.settings = NodeSettings()  # Each Welcome from the server replaces these.
        self.address = ""  # The IP address from which this host reaches the server.
        self.pinning = CpuPinning(lambda: self.settings.slots, shared=self.shared)
        self.cgroups: cgroups.CgroupLayout | None = None
        self.containment = ""  # How limits are enforced, in words.
        self._runs_jobs = runs_jobs
        # The cgroup, such as a container's, that limits the memory of pbs_mom and all its jobs.
        self._limiting_cgroup = cgroups.nearest_limited_group()
        # Until when a probe's result holds, by user, other host and directory.
        self._shared_until: dict[tuple[str, str, bytes], float] = {}
        if runs_jobs:
            self._claim_cgroups()
        self.gpus = Gpus(state_dir)
        self.criu = criu_check.detect() if runs_jobs else criu_check.CriuSupport()
        if self.criu.limitation not in ("", NO_CRIU):
            log.warning("%s", self.criu.limitation)
        self._install_job_files()

    @property
    def tmpdir(self) -> str:
        """The directory in which each run's TMPDIR is made."""
        if self.settings.tmpdir:
            return self.settings.tmpdir
        inherited = "" if self.shared else os.environ.get("TMPDIR", "")
        return inherited if os.path.isabs(inherited) else "/tmp"

    def images_of(self, user: str) -> str:
        """Returns the directory for this user's checkpoint images, unless a job names another."""
        return f"{self.state_dir.images}/{user}" if self.shared else self.state_dir.images

    def hardware(self, max_runs: int) -> Hardware:
        """Describes this node for its Hello to the server."""
        memory_bytes = psutil.virtual_memory().total
        if self._limiting_cgroup:
            memory_bytes = min(memory_bytes, cgroups.memory_limit(self._limiting_cgroup))
        return Hardware(
            cores=len(self.pinning.cpus),
            memory_bytes=memory_bytes,
            max_runs=max_runs,
            uname=" ".join(os.uname()),
            version=__version__,
            gpus=self.gpus.count if self._runs_jobs else 0,
            containment=self.containment,
            no_criu=self.criu.limitation,
            criu_for_root=bool(self.criu.program),
            spool_dir=self.state_dir.undelivered,
            groups=user_database.site_groups() if self.shared else frozenset(),
            given_gpus=self.gpus.given_numbers,
        )

    def available_bytes(self) -> int:
        """Returns how much more memory jobs could use at this moment."""
        available_bytes: int = psutil.virtual_memory().available
        if cgroup := self._limiting_cgroup:
            with suppress(OSError):
                unused_bytes = cgroups.memory_limit(cgroup) - cgroups.memory_held(cgroup)
                available_bytes = min(available_bytes, max(0, unused_bytes))
        return available_bytes

    def note_shared_directory(self, user: str, other_host: str, directory: bytes) -> None:
        """Records that a probe found the directory to be the same here and on another host.

        A probe costs as much as twenty short jobs, so its result is trusted for a while.
        """
        if len(self._shared_until) > _MAX_SHARED_DIRECTORIES:
            self._shared_until.clear()
        self._shared_until[user, other_host, directory] = time.monotonic() + _TRUST_PROBE_FOR_S

    def is_shared(self, user: str, other_host: str, directory: bytes) -> bool:
        """Returns whether a recent probe found the directory to be shared with the other host."""
        return time.monotonic() < self._shared_until.get((user, other_host, directory), 0)

    def repair(self) -> bool:
        """Restores the directories and programs that jobs need. Returns whether any was missing."""
        missing = self._missing_job_files()
        if missing:
            self._install_job_files()
            log.warning("put back what was removed: %s", listed(missing))
        return bool(missing)

    def _claim_cgroups(self) -> None:
        try:
            self.cgroups = cgroups.claim_layout(cgroup_prefix(self.state_dir, host_name()))
        except cgroups.CgroupsUnavailable as error:
            self.containment = f"polling, because there are no cgroups ({error})"
            log.info("limits are enforced by %s", self.containment)
        else:
            self.containment = f"cgroup v{self.cgroups.version}"

    def _job_directories(self) -> list[str]:
        state_dir = self.state_dir
        return [state_dir.scripts, state_dir.node_files, state_dir.undelivered, state_dir.images]

    def _pam_rules_file(self) -> str:
        return f"{self.state_dir.pam_rules}/{switch_user.PAM_SERVICE}"

    def _missing_job_files(self) -> list[str]:
        bin_dir = self.state_dir.commands
        programs = set(command_wrappers.FOR_JOBS)
        paths = [bin_dir]
        if self._runs_jobs:
            paths += self._job_directories()
        if self._runs_jobs and self.shared:
            programs.add(hydra.RANK_WRAPPER)
            paths.append(self._pam_rules_file())
        if self.criu.program:
            paths.append(self.state_dir.criu_gate)
        missing = [path for path in paths if not os.path.exists(path)]
        if bin_dir not in missing:
            missing += [f"{bin_dir}/{name}" for name in programs - set(os.listdir(bin_dir))]
        return missing

    def _install_job_files(self) -> None:
        command_wrappers.install(self.state_dir)
        if self._runs_jobs:
            self._make_job_directories()
        if self._runs_jobs and self.shared:
            self._install_pam_rules()
            wrapper = hydra.rank_wrapper(has_bash=os.path.exists(hydra.BASH)).encode()
            _write_program(f"{self.state_dir.commands}/{hydra.RANK_WRAPPER}", wrapper, 0o755)
        if self.criu.program:
            _write_program(self.state_dir.criu_gate, criu.ACTION_SCRIPT, 0o700)

    def _make_job_directories(self) -> None:
        for directory in self._job_directories():
            os.makedirs(directory, exist_ok=True)
            if self.shared:
                os.chmod(directory, 0o711)

    def _install_pam_rules(self) -> None:
        if os.path.exists(self._pam_rules_file()):
            return
        os.makedirs(self.state_dir.pam_rules, exist_ok=True)
        # PAM complains to the system log if it finds no fallback rules.
        fallback = b"session required pam_deny.so\n"
        durable_files.write_whole(f"{self.state_dir.pam_rules}/other", fallback)
        durable_files.write_whole(self._pam_rules_file(), switch_user.PAM_RULES)


def _write_program(path: str, content: bytes, mode: int) -> None:
    """Writes the file only if it differs, since a node with a full disk must still start."""
    if not os.path.exists(path) or Path(path).read_bytes() != content:
        durable_files.write_whole(path, content, mode)


def cgroup_prefix(state_dir: StateDirectory, host: str) -> str:
    """Returns the prefix that tells this node's cgroups from those of other nodes on the machine.

    It depends on the pid namespace too, because containers may share both a cgroup and the path of
    a state directory while their pids mean different processes.
    """
    identity = os.fsencode(f"{state_dir.path} {host} {os.readlink('/proc/self/ns/pid')}")
    return f"torsion-{hashlib.sha256(identity).hexdigest()[:8]}"

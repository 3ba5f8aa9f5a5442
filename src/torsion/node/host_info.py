"""What is true of this node, and the same for every run."""

import hashlib
import logging
import os
import time
from contextlib import suppress
from pathlib import Path

import psutil

from torsion import __version__, user_database
from torsion.daemon import command_wrappers, state_directory_setup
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
_MOST_SHARED_FOLDERS = 1000


class HostInfo:
    def __init__(self, home: StateDirectory, *, runs_jobs: bool) -> None:
        self.home = home
        self.shared = bool(home.roles())
        self.own_account = own_account()
        self.settings = NodeSettings()
        self.address = ""  # The one from which it reaches the server.
        self.pinning = CpuPinning(lambda: self.settings.slots, shared=self.shared)
        self._memory_bound = cgroups.nearest_limited_group()
        self.cgroups: cgroups.CgroupLayout | None = None
        self.containment = ""
        self._shared_until: dict[tuple[str, str, bytes], float] = {}
        self._runs_jobs = runs_jobs
        if runs_jobs:
            self._claim_cgroups()
        self.gpus = Gpus(home)
        self.criu = criu_check.detect() if runs_jobs else criu_check.CriuSupport()
        if self.criu.lack not in ("", NO_CRIU):
            log.warning("%s", self.criu.lack)
        self._install()

    def repair(self) -> bool:
        """Puts back the folders and programs that jobs need. Returns whether any was missing."""
        home = self.home
        programs = set(command_wrappers.FOR_JOBS)
        paths = [home.commands]
        if self._runs_jobs:
            paths += [home.scripts, home.node_files, home.undelivered, home.images]
        if self._runs_jobs and self.shared:
            programs.add(hydra.RANK_WRAPPER)
            paths.append(f"{home.pam_rules}/{switch_user.PAM_SERVICE}")
        if self.criu.program:
            paths.append(home.criu_gate)
        missing = [path for path in paths if not os.path.exists(path)]
        if home.commands not in missing:
            missing += [
                f"{home.commands}/{name}" for name in programs - set(os.listdir(home.commands))
            ]
        if missing:
            self._install()
            log.warning("put back what was removed: %s", listed(missing))
        return bool(missing)

    @property
    def tmpdir(self) -> str:
        inherited = os.environ.get("TMPDIR", "") if not self.shared else ""
        return self.settings.tmpdir or (inherited if os.path.isabs(inherited) else "/tmp")

    def images_of(self, user: str) -> str:
        return f"{self.home.images}/{user}" if self.shared else self.home.images

    def hardware(self, most_runs: int) -> Hardware:
        memory_bytes = psutil.virtual_memory().total
        if self._memory_bound:
            memory_bytes = min(memory_bytes, cgroups.memory_limit(self._memory_bound))
        uname = " ".join(os.uname())
        return Hardware(
            len(self.pinning.cpus),
            memory_bytes,
            most_runs,
            uname,
            __version__,
            self.gpus.count if self._runs_jobs else 0,
            self.containment,
            self.criu.lack,
            bool(self.criu.program),
            spool_dir=self.home.undelivered,
            groups=user_database.site_groups() if self.shared else frozenset(),
            given_gpus=self.gpus.given_numbers,
        )

    def available_bytes(self) -> int:
        available: int = psutil.virtual_memory().available
        if bound := self._memory_bound:
            with suppress(OSError):
                left = cgroups.memory_limit(bound) - cgroups.memory_held(bound)
                available = min(available, max(0, left))
        return available

    def note_shared(self, user: str, host: str, folder: bytes) -> None:
        """A probe costs as much as twenty short jobs, so its finding holds for a while."""
        if len(self._shared_until) > _MOST_SHARED_FOLDERS:
            self._shared_until.clear()
        self._shared_until[user, host, folder] = time.monotonic() + _TRUST_PROBE_FOR_S

    def is_shared(self, user: str, host: str, folder: bytes) -> bool:
        return time.monotonic() < self._shared_until.get((user, host, folder), 0)

    def _install(self) -> None:
        command_wrappers.install(self.home)
        if self._runs_jobs:
            self._make_folders()
            self._install_rank_wrapper()
        if self.criu.program:
            _write_program(self.home.criu_gate, criu.ACTION_SCRIPT, 0o700)

    def _make_folders(self) -> None:
        home = self.home
        for folder in (home.scripts, home.node_files, home.undelivered, home.images):
            os.makedirs(folder, exist_ok=True)
            if self.shared:
                os.chmod(folder, 0o711)
        rules = f"{home.pam_rules}/{switch_user.PAM_SERVICE}"
        if self.shared and not os.path.exists(rules):
            os.makedirs(home.pam_rules, exist_ok=True)
            # PAM complains to the system's log if it finds no fallback.
            state_directory_setup.write_whole(
                f"{home.pam_rules}/other", b"session required pam_deny.so\n"
            )
            state_directory_setup.write_whole(rules, switch_user.PAM_RULES)

    def _install_rank_wrapper(self) -> None:
        if self.shared:
            content = hydra.rank_wrapper(has_bash=os.path.exists(hydra.BASH)).encode()
            _write_program(f"{self.home.commands}/{hydra.RANK_WRAPPER}", content, 0o755)

    def _claim_cgroups(self) -> None:
        try:
            self.cgroups = cgroups.claim_layout(cgroup_prefix(self.home, host_name()))
        except cgroups.CgroupsUnavailable as error:
            self.containment = f"polling, because there are no cgroups ({error})"
            log.info("limits are enforced by %s", self.containment)
        else:
            self.containment = f"cgroup v{self.cgroups.version}"


def _write_program(path: str, content: bytes, mode: int) -> None:
    """Only if it differs: a node whose disk is full must still start, to look after its jobs."""
    if not os.path.exists(path) or Path(path).read_bytes() != content:
        state_directory_setup.write_whole(path, content, mode)


def cgroup_prefix(home: StateDirectory, host: str) -> str:
    """Containers may share both a cgroup and a home's path, while their pids mean other things."""
    place = os.fsencode(f"{home.path} {host} {os.readlink('/proc/self/ns/pid')}")
    return f"torsion-{hashlib.sha256(place).hexdigest()[:8]}"

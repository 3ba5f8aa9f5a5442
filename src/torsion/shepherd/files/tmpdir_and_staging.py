"""A run's private TMPDIR, and the files that are staged in and out, all as the user."""

import fcntl
import os
import shutil
from contextlib import suppress

from torsion.pbs import output_paths
from torsion.pbs.escaping import describe_error, one_line
from torsion.shepherd.files import transfer_protocol
from torsion.shepherd.files.inode_cache import SpareFolder
from torsion.shepherd.files.transfer_client import TransferClient
from torsion.shepherd.run_order import RunOrder
from torsion.system.files import remove_tree


class Workspace:
    def __init__(
        self,
        task: RunOrder,
        variables: dict[bytes, bytes],
        named: dict[bytes, bytes],
        start_dir: bytes,
        spare: SpareFolder | None,
    ) -> None:
        """Paths of staged files may use `variables`, and before all others the `named` ones."""
        self._named = named
        self._lock: int | None = None
        self._holds_results = False  # They could be neither staged out nor moved to the spool.
        self._spare = spare
        self._task = task
        self._variables = variables
        self._start_dir = start_dir

    @property
    def tmpdir(self) -> bytes:
        return self._task.variables[b"TMPDIR"]

    def create(self) -> None:
        """Its name is the same on all the run's nodes, unless they share the folder."""
        if self._spare and self._spare.take(self.tmpdir):
            return
        os.umask(0o077)
        try:
            os.mkdir(self.tmpdir, 0o700)
        except FileExistsError:
            self._task.variables[b"TMPDIR"] += b"." + os.urandom(3).hex().encode()
            os.mkdir(self.tmpdir, 0o700)

    def recreate(self) -> None:
        """Under the very name that restored processes know."""
        remove_tree(self.tmpdir)
        os.umask(0o077)
        os.mkdir(self.tmpdir, 0o700)

    def lock(self) -> None:
        """systemd-tmpfiles removes old files in /tmp, but not in a folder that is locked."""
        with suppress(OSError):
            self._lock = os.open(self.tmpdir, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(self._lock, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def remove(self) -> str:
        """Returns what the user must be told."""
        if self._holds_results:
            return ""
        if self._spare and self._spare.park(self.tmpdir):
            return ""
        try:
            remove_tree(self.tmpdir)
        except (OSError, RecursionError) as error:
            cause = describe_error(error) if isinstance(error, OSError) else "it is too deep"
            return f"cannot remove its TMPDIR: {cause}"
        return ""

    def stage_in(self, shipping: TransferClient) -> str:
        """Returns why it failed."""
        files = self._files(output_paths.STAGE_IN)
        for key, (host, path) in files.items():
            if os.path.normpath(path) in (self.tmpdir, self._start_dir, self._variables[b"HOME"]):
                files[key] = (host, path + b"/")  # These can only mean "into".
        failures = shipping.stage(files, self.tmpdir)
        return next((f"stagein failed: {cause}" for cause in failures.values()), "")

    def stage_out(self, shipping: TransferClient) -> list[str]:
        files = self._files(output_paths.STAGE_OUT)
        return [
            f"stageout of {one_line(files[key][1])} failed: {cause}{self._keep(files[key][1])}"
            for key, cause in shipping.stage(files, self.tmpdir).items()
        ]

    def _files(self, kind: str) -> dict[str, tuple[str, bytes]]:
        known = (self._named, self._task.variables, self._variables)
        return {
            key: (
                host,
                os.path.join(self._start_dir, output_paths.expand_path(path, b"\0", *known)),
            )
            for key, (host, path) in self._task.staged_files.items()
            if key.startswith(kind)
        }

    def _keep(self, pattern: bytes) -> str:
        """Rescues what would go with TMPDIR, and says where the files are."""
        found = [path for path in transfer_protocol.matching(pattern) if os.path.lexists(path)]
        node = os.uname().nodename
        if not found or not f"{os.fsdecode(pattern)}/".startswith(f"{os.fsdecode(self.tmpdir)}/"):
            return f"; it is still on {node}" if found else ""
        folder = self._task.spool_stem + b".staged"
        try:
            for path in found:
                relative = os.path.relpath(path, self.tmpdir)
                kept = os.path.normpath(os.path.join(folder, relative))
                os.makedirs(os.path.dirname(kept), 0o700, exist_ok=True)
                _copy(os.fsdecode(path), os.fsdecode(kept))
        except OSError:
            self._holds_results = True
            remove_tree(folder)
            return f"; on {node}, it is still in {one_line(self.tmpdir)}"
        return f"; on {node}, it is kept in {one_line(folder)}"


def _copy(source: str, target: str) -> None:
    """Links are followed, for what they lead to may go with TMPDIR."""
    if os.path.isdir(source):
        shutil.copytree(source, target, dirs_exist_ok=True)
    else:
        shutil.copy2(source, target)

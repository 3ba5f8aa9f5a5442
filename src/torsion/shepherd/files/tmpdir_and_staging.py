"""A run's private TMPDIR, and the files that are staged in and out. All is done as the user."""

import fcntl
import os
import shutil
from contextlib import suppress

from torsion.pbs import output_paths
from torsion.pbs.escaping import describe_error, one_line
from torsion.shepherd.files import transfer_protocol
from torsion.shepherd.files.inode_cache import SpareDirectory
from torsion.shepherd.files.transfer_client import TransferClient
from torsion.shepherd.run_order import RunOrder
from torsion.system.files import remove_tree

_NO_WORK_DIR = b"\0"  # No path starts with this, so variables are expanded in the whole path.


class StageInFailed(Exception):
    """A file could not be staged in. The text says why."""


class TmpdirNotRemoved(Exception):
    """A run's TMPDIR could not be removed. The text says why."""


class Workspace:
    """The TMPDIR and the staged files of one run."""

    def __init__(
        self,
        order: RunOrder,
        variables: dict[bytes, bytes],
        named_variables: dict[bytes, bytes],
        start_directory: bytes,
        spare: SpareDirectory | None,
    ) -> None:
        """A staged file's path may use `named_variables`, then the run's, and then `variables`."""
        self._order = order
        self._variables = variables
        self._named_variables = named_variables
        self._start_directory = start_directory
        self._spare = spare
        self._lock: int | None = None
        # Whether TMPDIR has results that could be neither staged out nor copied to the spool.
        self._holds_results = False

    def create(self) -> None:
        """Makes TMPDIR. It has the same path on all the run's nodes, unless they share a disk."""
        if self._spare and self._spare.take(self._order.tmpdir):
            return
        os.umask(0o077)
        try:
            os.mkdir(self._order.tmpdir, 0o700)
        except FileExistsError:
            self._order.variables[b"TMPDIR"] += b"." + os.urandom(3).hex().encode()
            os.mkdir(self._order.tmpdir, 0o700)

    def recreate(self) -> None:
        """Makes an empty TMPDIR at exactly the path that restored processes know."""
        remove_tree(self._order.tmpdir)
        os.umask(0o077)
        os.mkdir(self._order.tmpdir, 0o700)

    def lock(self) -> None:
        """Locks TMPDIR, which keeps systemd-tmpfiles from removing old files in it."""
        with suppress(OSError):
            self._lock = os.open(self._order.tmpdir, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(self._lock, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def remove(self) -> None:
        """Removes TMPDIR, unless it has the only copy of some results. Raises TmpdirNotRemoved."""
        if self._holds_results:
            return
        if self._spare and self._spare.keep(self._order.tmpdir):
            return
        try:
            remove_tree(self._order.tmpdir)
        except OSError as error:
            raise TmpdirNotRemoved(describe_error(error)) from None
        except RecursionError:
            raise TmpdirNotRemoved("it is too deep") from None

    def stage_in(self, transfers: TransferClient) -> None:
        """Fetches the files that the job needs. Raises StageInFailed."""
        tmpdir = self._order.tmpdir
        known_directories = (tmpdir, self._start_directory, self._variables[b"HOME"])
        files = self._staged_files(output_paths.STAGE_IN)
        for key, (host, path) in files.items():
            if os.path.normpath(path) in known_directories:
                files[key] = (host, path + b"/")  # The file can only be meant to go inside.
        causes = list(transfers.stage(files, tmpdir).values())
        if causes:
            raise StageInFailed(causes[0])

    def stage_out(self, transfers: TransferClient) -> list[str]:
        """Sends the job's results, and returns a note for each file that could not be sent."""
        files = self._staged_files(output_paths.STAGE_OUT)
        notes = []
        for key, cause in transfers.stage(files, self._order.tmpdir).items():
            _, pattern = files[key]
            note = f"stageout of {one_line(pattern)} failed: {cause}"
            whereabouts = self._rescue(pattern)
            notes.append(f"{note}; {whereabouts}" if whereabouts else note)
        return notes

    def _staged_files(self, key_prefix: str) -> dict[str, tuple[str, bytes]]:
        """Returns the host and the full local path of each file to stage in one direction."""
        variables = (self._named_variables, self._order.variables, self._variables)
        files = {}
        for key, (host, path) in self._order.staged_files.items():
            if key.startswith(key_prefix):
                expanded = output_paths.expand_path(path, _NO_WORK_DIR, *variables)
                files[key] = (host, os.path.join(self._start_directory, expanded))
        return files

    def _rescue(self, pattern: bytes) -> str:
        """Copies files that were not staged out to the spool, if they would go with TMPDIR.

        Returns a note on where the files now are, which is empty if there are no such files.
        """
        found = [path for path in transfer_protocol.expand_glob(pattern) if os.path.lexists(path)]
        if not found:
            return ""
        node, tmpdir = os.uname().nodename, self._order.tmpdir
        if not transfer_protocol.is_within(pattern, tmpdir):
            return f"it is still on {node}"
        directory = self._order.spool_stem + b".staged"
        try:
            for path in found:
                copy = os.path.normpath(os.path.join(directory, os.path.relpath(path, tmpdir)))
                os.makedirs(os.path.dirname(copy), 0o700, exist_ok=True)
                _copy_following_links(os.fsdecode(path), os.fsdecode(copy))
        except OSError:
            self._holds_results = True
            remove_tree(directory)
            return f"on {node}, it is still in {one_line(tmpdir)}"
        return f"on {node}, it is kept in {one_line(directory)}"


def _copy_following_links(source: str, target: str) -> None:
    """Copies what links lead to, because that may be removed with TMPDIR."""
    if os.path.isdir(source):
        shutil.copytree(source, target, dirs_exist_ok=True)
    else:
        shutil.copy2(source, target)

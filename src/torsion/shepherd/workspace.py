"""A run's private TMPDIR, and the files that are staged in and out, all as the user."""

import os
import shutil

from torsion.pbs import streams
from torsion.pbs.text import describe_error, one_line
from torsion.shepherd import trees
from torsion.shepherd.orders import Task
from torsion.shepherd.removal import remove_tree
from torsion.shepherd.shipping import Shipping
from torsion.shepherd.spares import SpareFolder


class Workspace:
    def __init__(
        self, task: Task, variables: dict[bytes, bytes], start_dir: bytes, spare: SpareFolder | None
    ) -> None:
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

    def remove(self) -> str:
        """Returns what the user must be told."""
        if self._spare and self._spare.park(self.tmpdir):
            return ""
        try:
            remove_tree(self.tmpdir)
        except (OSError, RecursionError) as error:
            cause = describe_error(error) if isinstance(error, OSError) else "it is too deep"
            return f"cannot remove its TMPDIR: {cause}"
        return ""

    def stage_in(self, shipping: Shipping) -> str:
        """Returns why it failed."""
        files = self._files(streams.STAGE_IN)
        for key, (host, path) in files.items():
            if os.path.normpath(path) in (self.tmpdir, self._start_dir, self._variables[b"HOME"]):
                files[key] = (host, path + b"/")  # These can only mean "into".
        failures = shipping.move(files)
        return next((f"stagein failed: {cause}" for cause in failures.values()), "")

    def stage_out(self, shipping: Shipping) -> list[str]:
        files = self._files(streams.STAGE_OUT)
        return [
            f"stageout of {one_line(files[key][1])} failed: {cause}{self._keep(files[key][1])}"
            for key, cause in shipping.move(files).items()
        ]

    def _files(self, kind: str) -> dict[str, tuple[str, bytes]]:
        known = (self._task.variables, self._variables)
        return {
            key: (host, os.path.join(self._start_dir, streams.expand_path(path, b"\0", *known)))
            for key, (host, path) in self._task.staged.items()
            if key.startswith(kind)
        }

    def _keep(self, pattern: bytes) -> str:
        """Rescues what would go with TMPDIR, and says where the files are."""
        found = [path for path in trees.matching(pattern) if os.path.lexists(path)]
        node = os.uname().nodename
        if not found or not f"{os.fsdecode(pattern)}/".startswith(f"{os.fsdecode(self.tmpdir)}/"):
            return f"; it is still on {node}" if found else ""
        folder = self._task.spool_stem + b".staged"
        try:
            os.makedirs(folder, 0o700, exist_ok=True)
            for path in found:
                shutil.move(os.fsdecode(path), os.fsdecode(folder))
        except OSError as error:
            return f"; it could not be kept either: {describe_error(error)}"
        return f"; on {node}, it is kept in {one_line(folder)}"

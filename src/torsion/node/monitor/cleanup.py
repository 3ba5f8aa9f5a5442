"""Removing the files of a run whose shepherd was killed, or went down with the machine."""

import os
import subprocess
from contextlib import suppress

from torsion.node.monitor.journals import JournalContents

_NOGROUP_GID = 65534
# These shell commands get a path as $0. The first also removes what only begins with that path.
_REMOVE_TMPDIR = 'chmod -R u+rwX -- "$0"*; rm -rf -- "$0"*'
_REMOVE_IF_OWNED = '[ -O "$0" ] && rm -rf -- "$0"'


class RunCleaner:
    """Removes directories in child processes, because a directory may be large or may hang."""

    def __init__(self) -> None:
        self._removals: list[subprocess.Popen[bytes]] = []

    def clean_up(self, journal: JournalContents) -> None:
        """Removes a run's script and node files, and starts to remove its directories."""
        claim = journal.claim
        for path in claim.files:
            with suppress(OSError):
                os.unlink(path)
        if claim.scratch:
            self._start_removal(_REMOVE_IF_OWNED, claim.scratch, os.geteuid())
        holds_restart_state = journal.image and journal.image.in_place
        holds_unstaged_results = journal.concluded and journal.concluded.output_loss
        if claim.tmpdir and not holds_restart_state and not holds_unstaged_results:
            self._start_removal(_REMOVE_TMPDIR, claim.tmpdir, claim.uid)

    def is_busy(self) -> bool:
        self.reap()
        return bool(self._removals)

    def reap(self) -> None:
        """Forgets the removals that have finished."""
        self._removals = [removal for removal in self._removals if removal.poll() is None]

    def _start_removal(self, command: str, path: bytes, uid: int) -> None:
        is_other_user = uid != os.geteuid()
        with suppress(OSError):
            removal = subprocess.Popen(
                [b"/bin/sh", b"-c", command.encode(), path],
                env={"PATH": os.defpath},
                stderr=subprocess.DEVNULL,
                user=uid if is_other_user else None,
                group=_NOGROUP_GID if is_other_user else None,
                extra_groups=[] if is_other_user else None,
            )
            self._removals.append(removal)

"""Cleaning up after a run whose shepherd was killed, or went down with the machine."""

import os
import subprocess
from contextlib import suppress

from torsion.node.monitor.journals import JournalContents

_NO_GROUP = 65534
_REMOVE = 'chmod -R u+rwX -- "$0"*; rm -rf -- "$0"*'
_REMOVE_OWN = '[ -O "$0" ] && rm -rf -- "$0"'


class RunCleaner:
    def __init__(self) -> None:
        self._removals: list[subprocess.Popen[bytes]] = []

    @property
    def busy(self) -> bool:
        self.reap()
        return bool(self._removals)

    def remove(self, progress: JournalContents) -> None:
        claim, image, concluded = progress.claim, progress.image, progress.concluded
        for path in claim.files:
            with suppress(OSError):
                os.unlink(path)
        if claim.scratch:
            self._remove(claim.scratch, os.geteuid(), _REMOVE_OWN)
        # It may hold the state to restart from, or results that were not staged out.
        is_needed = (image and image.in_place) or (concluded and concluded.output_loss)
        if claim.tmpdir and not is_needed:
            self._remove(claim.tmpdir, claim.uid, _REMOVE)

    def _remove(self, path: bytes, uid: int, command: str) -> None:
        """In a process of its own, since the folder may be large or hung."""
        other = uid != os.geteuid()
        with suppress(OSError):
            removal = subprocess.Popen(
                [b"/bin/sh", b"-c", command.encode(), path],
                env={"PATH": os.defpath},
                stderr=subprocess.DEVNULL,
                user=uid if other else None,
                group=_NO_GROUP if other else None,
                extra_groups=[] if other else None,
            )
            self._removals.append(removal)

    def reap(self) -> None:
        self._removals = [removal for removal in self._removals if removal.poll() is None]

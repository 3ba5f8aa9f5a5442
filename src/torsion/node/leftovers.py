"""Cleaning up after a run whose shepherd was killed, or went down with the machine."""

import os
import subprocess
from contextlib import suppress

from msgspec.structs import replace

from torsion.home import host_name
from torsion.model.run import Image, RunEnd
from torsion.node.claims import Claim
from torsion.pbs.streams import SPOOL_SUFFIXES
from torsion.pbs.text import one_line

_NO_GROUP = 65534
_REMOVE = 'chmod -R u+rwX -- "$0"*; rm -rf -- "$0"*'
_REMOVE_OWN = '[ -O "$0" ] && rm -rf -- "$0"'


class Leftovers:
    def __init__(self) -> None:
        self._removals: list[subprocess.Popen[bytes]] = []

    @property
    def busy(self) -> bool:
        self.reap()
        return bool(self._removals)

    def remove(self, claim: Claim, image: Image | None) -> None:
        for path in claim.files:
            with suppress(OSError):
                os.unlink(path)
        if claim.scratch:
            self._remove(claim.scratch, os.geteuid(), _REMOVE_OWN)
        if claim.tmpdir and not (image and image.in_place):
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


def noting_output(end: RunEnd, claim: Claim) -> RunEnd:
    """Says where output is that now will not be delivered."""
    paths = (claim.spool_stem + suffix for suffix in SPOOL_SUFFIXES.values())
    kept = [one_line(path) for path in paths if claim.spool_stem and os.path.lexists(path)]
    if not kept:
        return end
    note = f"on {host_name()}, the output is in {' and '.join(kept)}"
    return replace(end, note="; ".join(filter(None, (end.note, note))))

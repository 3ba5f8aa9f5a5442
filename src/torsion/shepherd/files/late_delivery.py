"""Delivering, as its owner, output that runs have left in the spool.

It reads a packed list of errands, and writes a frame with the result of each.
"""

import os
import signal
import sys
import time
from functools import partial
from typing import NamedTuple

from torsion.pbs.output_paths import SPOOL_SUFFIXES
from torsion.pbs.spool import run_suffix
from torsion.protocol.framing import frame
from torsion.protocol.msgpack_lite import pack, unpack
from torsion.shepherd import untyped_messages as messages
from torsion.shepherd.files.inode_cache import remove_file
from torsion.shepherd.files.transfer_client import OutputTransfer, TransferClient, TransferSource
from torsion.system import switch_user
from torsion.system.descriptors import write_all

# Longer than one attempt to reach a courier can take.
_REACH_MARGIN_S = 45


class LateDelivery(NamedTuple):
    job_id: str
    attempt: int
    start_count: int
    spool_stem: bytes
    streams: dict[str, tuple[str, bytes]]  # By key: the host, and the path there.
    suffix: bytes
    drops_partial: bool


def main(home: str, node: str, user: str, uid: str, limit_s: str) -> None:
    # The alarm is not caught, so it ends even a call that a file system has hung.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    progress = partial(signal.alarm, int(limit_s) + _REACH_MARGIN_S)
    progress()
    errands = [LateDelivery(*fields) for fields in unpack(sys.stdin.buffer.read())]
    try:
        if int(uid) != os.geteuid():
            switch_user.become(*switch_user.look_up(user, int(uid)))
    except (switch_user.UserNotValid, OSError) as error:
        sys.exit(str(error))
    for errand in errands:
        sender = TransferSource(home, node, errand.job_id, errand.attempt, int(limit_s))
        shipping = TransferClient(sender, time.sleep, progress, patient=False)
        state, note, suffixes = _deliver(errand, node, shipping)
        write_all(sys.stdout.fileno(), frame(pack((state, note, suffixes))))
        if state == messages.PENDING:
            break  # The server knows better than this process when a host is back.


def _deliver(
    errand: LateDelivery, node: str, shipping: TransferClient
) -> tuple[int, str, dict[str, bytes]]:
    """Returns the fields of torsion.protocol.node_messages.Delivered."""
    parcels = {}
    for key, (host, _) in errand.streams.items():
        path = errand.spool_stem + SPOOL_SUFFIXES[key]
        # A restart from an image takes the same name in the spool, and sets this run's file aside.
        for candidate in (path + run_suffix(errand.start_count), path):
            if os.path.isfile(candidate):
                parcels[key] = OutputTransfer(host, candidate, errand.suffix, errand.drops_partial)
                break
    state, notes, suffixes = messages.OUTPUT_UNKNOWN, [], {}
    for key, result in shipping.deliver(parcels).items():
        if not result.failure:
            remove_file(parcels[key].path)
        if result.suffix:
            suffixes[key] = result.suffix
        own_state, note = result.describe(errand.streams[key][1], node, parcels[key])
        state = max(state, own_state)
        notes.append(note)
    return state, "; ".join(filter(None, notes)), suffixes

"""A helper process that delivers, as their owner, the output that ended runs left in the spool.

It reads a packed list of `LateDelivery` records, and writes one frame with the result of each.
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
from torsion.shepherd.files.transfer_client import (
    MAX_CONNECT_S,
    OutputTransfer,
    TransferClient,
    TransferSource,
)
from torsion.shepherd.records import OutputState
from torsion.system import switch_user
from torsion.system.descriptors import write_all
from torsion.system.files import remove_file


class LateDelivery(NamedTuple):
    """The spooled output of one run, and where it must go."""

    job_id: str
    attempt: int
    start_count: int
    spool_stem: bytes
    streams: dict[str, tuple[str, bytes]]  # For each stream: the host, and the path there.
    suffix: bytes  # To add to the final names.
    drops_partial: bool  # It replaces what an earlier run delivered at a checkpoint.
    collected: bool  # The paths are directories, in which a sweep's output is collected.
    in_doubt: bool  # A stream that is not in the spool may have been collected already.


def main(state_directory: str, node: str, user: str, uid: str, limit_s: str) -> None:
    # The alarm is not caught, so it ends this process even in a call that a file system has hung.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    restart_alarm = partial(signal.alarm, int(limit_s) + MAX_CONNECT_S)
    restart_alarm()
    deliveries = [LateDelivery(*fields) for fields in unpack(sys.stdin.buffer.read())]
    try:
        if int(uid) != os.geteuid():
            account, gid = switch_user.look_up(user, int(uid))
            switch_user.become(account, gid)
    except (switch_user.UserNotValid, OSError) as error:
        sys.exit(str(error))
    for delivery in deliveries:
        source = TransferSource(
            state_directory, node, delivery.job_id, delivery.attempt, int(limit_s)
        )
        transfers = TransferClient(source, time.sleep, restart_alarm, retries=False)
        state, note, suffixes = _deliver(delivery, transfers)
        write_all(sys.stdout.fileno(), frame(pack((state, note, suffixes))))
        if state is OutputState.PENDING:
            break  # The server knows when the host is back, and will then ask again.


def _deliver(
    delivery: LateDelivery, transfers: TransferClient
) -> tuple[OutputState, str, dict[str, bytes]]:
    """Returns the output's state, a note for its owner, and what was added to each name."""
    outputs = _find_spooled_output(delivery, transfers.source.label if delivery.collected else b"")
    worst_state = OutputState.UNKNOWN
    notes = []
    suffixes = {}
    for key, result in transfers.deliver(outputs).items():
        if not result.failure:
            remove_file(outputs[key].spool_path)
        if result.suffix:
            suffixes[key] = result.suffix
        _, final_path = delivery.streams[key]
        state, note = result.describe(final_path, transfers.source.node, outputs[key])
        worst_state = max(worst_state, state)
        notes.append(note)
    if delivery.collected and delivery.in_doubt:
        hosts = {key: host for key, (host, _) in delivery.streams.items() if key not in outputs}
        for key, result in transfers.search(hosts).items():
            if result.suffix:
                suffixes[key] = result.suffix
                worst_state = max(worst_state, OutputState.DELIVERED)
            elif result.is_temporary:
                worst_state = OutputState.PENDING
    return worst_state, "; ".join(filter(None, notes)), suffixes


def _find_spooled_output(delivery: LateDelivery, label: bytes) -> dict[str, OutputTransfer]:
    outputs = {}
    for key, (host, _) in delivery.streams.items():
        usual_path = delivery.spool_stem + SPOOL_SUFFIXES[key]
        # A restart from an image takes the same name in the spool, and sets this run's file aside.
        for path in (usual_path + run_suffix(delivery.start_count), usual_path):
            if os.path.isfile(path):
                outputs[key] = OutputTransfer(
                    host, path, delivery.suffix, delivery.drops_partial, label=label
                )
                break
    return outputs

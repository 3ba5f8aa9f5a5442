"""Starting couriers: the child processes that read and write users' files on this host."""

import logging
import os
import subprocess

from torsion.daemon.command_wrappers import helper_line
from torsion.protocol.node_messages import StartTransferServer
from torsion.state_directory import StateDirectory

log = logging.getLogger(__name__)

# So that one user's hung file system leaves room for the others.
_MOST, _MOST_FOR_A_USER = 128, 16


class TransferLauncher:
    def __init__(self, home: StateDirectory) -> None:
        self._home = home
        self._working: dict[bytes, tuple[StartTransferServer, subprocess.Popen[bytes]]] = {}

    def call(self, call: StartTransferServer) -> None:
        """A call that finds no room is dropped. The server repeats it."""
        self.reap()
        # Readers are counted apart, or those who follow output would hold up its delivery.
        alike = [it.uid for it, _ in self._working.values() if it.reads == call.reads]
        if (
            call.ticket in self._working
            or alike.count(call.uid) >= _MOST_FOR_A_USER
            or len(alike) >= _MOST
        ):
            return
        arguments = (self._home.client_socket, call.user, str(call.uid), str(call.limit_s))
        errand = {"TORSION_TICKET": call.ticket.hex(), "TORSION_READS": "1" if call.reads else ""}
        try:
            courier = subprocess.Popen(
                helper_line("shepherd.files.transfer_server", *arguments),
                env=os.environ | errand,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
            )
        except OSError as error:
            log.warning("cannot start a courier: %s", error)
        else:
            self._working[call.ticket] = (call, courier)

    def reap(self) -> None:
        for ticket, (_, courier) in list(self._working.items()):
            if courier.poll() is not None:
                del self._working[ticket]

    def close(self) -> None:
        for _, courier in self._working.values():
            courier.kill()

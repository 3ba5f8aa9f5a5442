"""Starting transfer servers: the child processes that read and write users' files on this host."""

import logging
import os
import subprocess
from typing import NamedTuple

from torsion.daemon.command_wrappers import helper_command
from torsion.protocol.node_messages import StartTransferServer
from torsion.state_directory import StateDirectory

log = logging.getLogger(__name__)

_MAX_SERVERS = 128
# One user's hung file system must not use up the transfer servers of all the others.
_MAX_SERVERS_PER_USER = 16


class _TransferServer(NamedTuple):
    request: StartTransferServer
    process: subprocess.Popen[bytes]


class TransferLauncher:
    """Starts a transfer server for each request from pbs_server, up to a limit."""

    def __init__(self, state_dir: StateDirectory) -> None:
        self._state_dir = state_dir
        self._running: dict[bytes, _TransferServer] = {}  # By ticket.

    def start(self, request: StartTransferServer) -> None:
        """Starts a transfer server. A request over the limit is dropped; pbs_server repeats it."""
        self.reap()
        if request.ticket in self._running or self._is_at_limit(request):
            return
        command = helper_command(
            "shepherd.files.transfer_server",
            self._state_dir.client_socket,
            request.user,
            str(request.uid),
            str(request.limit_s),
        )
        variables = {
            "TORSION_TICKET": request.ticket.hex(),
            "TORSION_READS": "1" if request.reads else "",
        }
        try:
            process = subprocess.Popen(
                command,
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
            )
        except OSError as error:
            log.warning("cannot start a transfer server: %s", error)
        else:
            self._running[request.ticket] = _TransferServer(request, process)

    def reap(self) -> None:
        """Forgets the transfer servers that have exited."""
        for ticket, server in list(self._running.items()):
            if server.process.poll() is not None:
                del self._running[ticket]

    def close(self) -> None:
        for server in self._running.values():
            server.process.kill()

    def _is_at_limit(self, request: StartTransferServer) -> bool:
        # Readers and writers are counted apart, or users who follow output would delay deliveries.
        uids = [
            server.request.uid
            for server in self._running.values()
            if server.request.reads == request.reads
        ]
        return len(uids) >= _MAX_SERVERS or uids.count(request.uid) >= _MAX_SERVERS_PER_USER

"""Running Torsion's commands in forks of a process that has imported them already.

`command_server.py` is that process. A test that is about how a command or a daemon starts is
marked `cold_start`, and then runs the installed programs. TORSION_TEST_COLD_START=1 does the same
for every test.
"""

import marshal
import os
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

from torsion.daemon.command_wrappers import FOR_JOBS

LOCALE = "C.UTF-8"
# A fork writes its variables over the server's own, so this much room is kept for them.
MAX_REQUEST_BYTES = 16_000
# Python or the C library reads these before any of Torsion's code runs.
READ_AT_START = ("PYTHON", "LC_", "LD_")


class ForkedCommands:
    def __init__(self, timeout_s):
        self._servers = {kind: CommandServer(kind, timeout_s) for kind in ("torsion", "others")}

    def run(self, words, stdin, variables, directory, host_pid=None, user=None):
        """Returns the command's result, or None if only the installed program would behave right.

        `host_pid` is a process whose namespaces the command enters, and `user` is whom it becomes.
        """
        if words[0] not in FOR_JOBS or variables.get("LANG") != LOCALE:
            return None
        if any(name.startswith(READ_AT_START) for name in variables):
            return None
        request = {
            "words": [os.fsdecode(word) for word in words],
            "variables": {name: os.fsdecode(value) for name, value in variables.items()},
            "directory": str(directory),
            "host_pid": host_pid,
            "user": user,
        }
        message = marshal.dumps(request)
        if len(message) > MAX_REQUEST_BYTES:
            return None
        server = self._servers["torsion" if words[0] == "torsion" else "others"]
        result = server.run(message, stdin)
        return subprocess.CompletedProcess(words, *result) if result else None

    def close(self):
        for server in self._servers.values():
            server.close()


class CommandServer:
    """A running `command_server.py`, which is started when it is first needed."""

    def __init__(self, kind, timeout_s):
        self._kind, self._timeout_s = kind, timeout_s
        self._in_use = threading.Lock()
        self._process = self._connection = None

    def run(self, message, stdin):
        """Returns the exit code, the output and the errors, or None if the server is busy."""
        # The server runs one command at a time, and a test's other threads must not wait for it.
        if not self._in_use.acquire(blocking=False):
            return None
        try:
            return self._exchange(message, stdin)
        except BaseException:
            self.close()  # The server may still be waiting for that command.
            raise
        finally:
            self._in_use.release()

    def close(self):
        if self._process:
            self._connection.close()
            self._process.kill()
            self._process.wait()
            self._process = None

    def _exchange(self, message, stdin):
        if not self._process:
            self._start()
        with ExitStack() as files:
            streams = [files.enter_context(memory_file(text)) for text in (stdin, "", "")]
            socket.send_fds(self._connection, [message], [file.fileno() for file in streams])
            reply = self._connection.recv(16)
            assert reply, "the command server has ended; see its traceback"
            return int(reply), read_from_start(streams[1]), read_from_start(streams[2])

    def _start(self):
        self._connection, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._connection.settimeout(self._timeout_s)
        program = Path(__file__).with_name("command_server.py")
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", program, str(theirs.fileno()), self._kind],
                env={"LANG": LOCALE, "ROOM": " " * MAX_REQUEST_BYTES},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                umask=0o022,
            )


def memory_file(text=""):
    """Returns a file that holds the text, to be one of a command's standard streams."""
    file = open(os.memfd_create("stream"), "w+", encoding="utf-8", errors="surrogateescape")  # noqa: SIM115
    file.write(text)
    file.seek(0)
    return file


def read_from_start(file):
    file.seek(0)
    return file.read()

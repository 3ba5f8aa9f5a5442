"""A process that has imported Torsion, and forks to run each command that a test asks for.

Importing Torsion takes most of the processor time of a command, and of a daemon's start. A fork
of this process runs the same code in a process of its own, as the same user and on the same test
host, without that cost. `tests.support.forked_commands` starts this program and talks to it.

The arguments are the descriptor of the socket on which the requests come, and which commands to
serve: `torsion` with the daemons, or `others`. The others have a server of their own, because
they need few modules and a small process is quicker to fork.
"""

import ctypes
import gc
import importlib
import marshal
import os
import pwd
import shutil
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path

import torsion
from torsion.daemon.command_wrappers import FOR_JOBS, command_line

MAX_REQUEST_BYTES = 1 << 16
# These are slow to import, and few tests need them. A fork imports them itself.
NOT_PRELOADED = ("torsion.web", "torsion.shepherd", "torsion.commands.torsion.top")
DAEMONS = ("pbs_server", "pbs_mom")
PR_SET_DUMPABLE = 4
# In /proc/PID/stat, the place of `env_start` among the fields that follow the process's name.
ENVIRONMENT_START = 47

libc = ctypes.CDLL(None, use_errno=True)
real_popen = subprocess.Popen


def main():
    connection = socket.socket(fileno=int(sys.argv[1]))
    if sys.argv[2] == "torsion":
        preload_everything()
        subprocess.Popen = ForkingPopen
    else:
        preload_small_commands()
    gc.freeze()
    while True:
        message, streams, _, _ = socket.recv_fds(connection, MAX_REQUEST_BYTES, 3)
        if not message:
            return
        pid = fork(streams, run_request, marshal.loads(message))
        for stream in streams:
            os.close(stream)
        _, status = os.waitpid(pid, 0)
        connection.send(b"%d" % os.waitstatus_to_exitcode(status))


def preload_small_commands():
    for command in FOR_JOBS:
        if command != "torsion":
            importlib.import_module(f"torsion.commands.{command}")


def preload_everything():
    package = Path(torsion.__file__).parent
    for path in sorted(package.rglob("[a-z]*.py")):
        name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
        if not name.startswith(NOT_PRELOADED):
            importlib.import_module(name)
    for daemon in DAEMONS:
        importlib.import_module(f"torsion.commands.{daemon}")
    # Building the parser would be half the work of most of the subcommands.
    from torsion.commands.torsion import subcommands

    parser = subcommands.build_parser()
    subcommands.build_parser = lambda: parser


def fork(streams, function, *arguments):
    """Calls the function in a child that has only these three streams, and returns the pid."""
    if pid := os.fork():
        return pid
    code = 1
    try:
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        open_standard_streams()
        function(*arguments)
    except SystemExit as system_exit:
        code = system_exit.code or 0
        sys.stdout.flush()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def open_standard_streams():
    """Opens the streams as Python does at its start, which drops what the parent had buffered."""
    sys.stdin = open(0, errors="surrogateescape", closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", errors="surrogateescape", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115


def run_request(request):
    if request["host_pid"]:
        enter_host(request["host_pid"])
    if request["user"]:
        switch_user(request["user"])
    os.chdir(request["directory"])
    os.umask(0o022)
    words, variables = request["words"], request["variables"]
    program = shutil.which(words[0], path=variables["PATH"])
    if program != str(Path(sys.executable).with_name(words[0])):
        os.execvpe(words[0], words, variables)  # The test has put another installation first.
    run_command(words, variables)


def enter_host(pid):
    namespaces = [os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in ("net", "uts", "mnt")]
    for namespace in namespaces:
        if libc.setns(namespace, 0):
            raise OSError(ctypes.get_errno(), "cannot enter the test host")
        os.close(namespace)


def switch_user(user):
    account = pwd.getpwnam(user)
    os.initgroups(user, account.pw_gid)
    os.setgid(account.pw_gid)
    os.setuid(account.pw_uid)
    # An exec would do this. Without it, the process may not open its own files in /proc.
    libc.prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)


def run_command(words, variables):
    set_environment(variables)
    sys.argv = list(words)
    importlib.import_module(f"torsion.commands.{words[0]}").run()


def set_environment(variables):
    """Also rewrites /proc/PID/environ, by which the tests find a cluster's processes."""
    os.environ.clear()
    os.environ.update(variables)
    time.tzset()
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    start, end = map(int, fields[ENVIRONMENT_START : ENVIRONMENT_START + 2])
    text = b"".join(name + b"=" + value + b"\0" for name, value in os.environb.items())
    ctypes.memmove(start, text.ljust(end - start, b"\0"), end - start)


class ForkingPopen(real_popen):
    """Forks the daemons that commands such as `torsion up` start. Other programs start as usual."""

    def __new__(cls, words, *arguments, **options):
        for name in DAEMONS:
            if words == command_line(name):
                return ForkedDaemon(name, options["env"], options["stderr"])
        return super().__new__(cls)


class ForkedDaemon:
    def __init__(self, name, variables, errors):
        self.returncode = None
        with open(os.devnull, "r+") as null:
            streams = (null.fileno(), null.fileno(), errors.fileno())
            self.pid = fork(streams, self._run, name, dict(variables))

    def poll(self):
        if self.returncode is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                self.returncode = os.waitstatus_to_exitcode(status)
        return self.returncode

    @staticmethod
    def _run(name, variables):
        os.setsid()
        subprocess.Popen = real_popen
        run_command([name], variables)


if __name__ == "__main__":
    main()

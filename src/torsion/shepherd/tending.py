"""One run, from its order to its journalled end."""

import errno
import math
import os
import resource
import signal
import time
from contextlib import ExitStack, suppress

from torsion.pbs import exit_status
from torsion.pbs.text import one_line
from torsion.shepherd import journal, login, orders
from torsion.shepherd.channel import Channel
from torsion.shepherd.flock import Flock
from torsion.shepherd.journal import boot_clock
from torsion.shepherd.launchers import Launch, launcher_for
from torsion.shepherd.orders import End, Task, Template, Verdict
from torsion.shepherd.streams import Stream

# A run that is over sooner costs pbs_mom and the server one message, not two.
_ANNOUNCE_AFTER_S = 0.05
_LOGIN_WITHIN_S = 300.0
_NODE_TROUBLE = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class _Failed(Exception):
    """The script cannot be started, through the job's own fault."""

    def __init__(self, status: int, note: str) -> None:
        self.status, self.note = status, note


class Tending:
    def __init__(
        self, channel: Channel, template: Template, task: Task, cached: login.Changes | None
    ) -> None:
        self._channel = channel
        self._template = template
        self._task = task
        self._cached = cached
        self.flock = Flock(self._pause)
        self._verdict: Verdict | None = None
        self._stop_order: Verdict | None = None
        self._script_began = False
        self._notes: list[str] = []
        self._began_at = self._deadline = self._announce_at = math.inf

    def run(self) -> End:
        try:
            self._journal = journal.Writer(self._task.journal)
        except OSError as error:
            return End(orders.NEVER_BEGAN, _describe(error))
        try:
            end = self._attempt()
        except OSError as error:
            if self._script_began:
                raise
            self.flock.clear(0)
            end = End(orders.NEVER_BEGAN, _describe(error))
        # If this fails pbs_mom is still told. Only if it misses that too is the run lost.
        with suppress(OSError):
            self._journal.add(journal.ENDED, end)
        self._journal.close()
        return end

    def _attempt(self) -> End:
        task, template = self._task, self._template
        with ExitStack() as cleanup:
            cleanup.callback(os.chdir, "/")
            os.umask(0o077)
            _write_file(cleanup, task.script_path, template.script, 0o700)
            _write_file(cleanup, task.node_file, task.node_lines, 0o644)
            os.umask(template.umask)
            self._began_at = boot_clock()
            if self._began_at > task.expires_at:
                return End(orders.NEVER_BEGAN, "the order to start it came too late")
            self._journal.add(journal.BEGAN, self._began_at)
            self._deadline = self._began_at + (task.walltime_s or math.inf)
            self._open_streams(cleanup)
            status = self._run_job()
            ended_at, walltime_s = time.time(), boot_clock() - self._began_at
            if self._verdict and self._verdict.note:
                self._tell_user(self._verdict.note, "=>> PBS: ")
            self.flock.clear((self._verdict or task).kill_delay_s)
            if self._verdict:
                ended_at, walltime_s = time.time(), boot_clock() - self._began_at
            if not self.flock.empty:
                self._notes.append("some of its processes could not be killed")
        usage = (walltime_s, self.flock.cpu_s, self._largest_process_kb(), 0)
        note = "; ".join(filter(None, self._notes))
        return End(orders.FINISHED, note, status, ended_at, self.flock.leader, usage)

    def _open_streams(self, cleanup: ExitStack) -> None:
        task = self._task
        name = os.path.basename(task.node_file)

        def opened(path: bytes, suffix: bytes) -> Stream:
            spare_path = b"%s/%s.%s" % (self._template.undelivered_folder, name, suffix)
            stream = Stream(path, spare_path, task.start_count)
            cleanup.callback(lambda: self._notes.append(stream.close()))
            return stream

        self._output = opened(task.output_path, b"OU")
        joined = task.error_path == task.output_path
        self._error = self._output if joined else opened(task.error_path, b"ER")

    def _run_job(self) -> int:
        try:
            self._check_shell()
            variables = self._template.variables | {b"PWD": self._enter_start_dir()}
            changes = self._log_in(variables)
            self._verdict = self._verdict or self._stop_order
            if not self._verdict:
                self._start_script(variables, changes)
                self._watch(math.inf)
        except _Failed as failure:
            self._tell_user(failure.note, "PBS: ")
            return failure.status
        if self._verdict:
            return self._verdict.exit_status
        code = os.waitstatus_to_exitcode(self.flock.leader_status or 0)
        if code >= 0:
            return code
        self._tell_user(
            f"the script was ended by signal {-code} ({signal.strsignal(-code)})", "PBS: "
        )
        return exit_status.SIGNAL_BASE - code

    def _check_shell(self) -> None:
        shell = self._template.named_shell
        if shell and not (os.path.isfile(shell) and os.access(shell, os.X_OK)):
            raise _Failed(exit_status.NO_SHELL, f"exec of shell '{one_line(shell)}' failed")

    def _enter_start_dir(self) -> bytes:
        folder = self._template.start_dir or self._template.variables[b"HOME"]
        try:
            os.chdir(folder)
        except OSError as error:
            problem = f"cannot enter {one_line(folder)}: {error.strerror}"
            if self._template.start_dir:
                raise _Failed(exit_status.SETUP_FAILED, problem) from None
            self._tell_user(f"{problem}; starting in /", "PBS: ")
            return b"/"
        return folder

    def _log_in(self, variables: dict[bytes, bytes]) -> login.Changes:
        task, shell = self._task, self._template.login_shell
        if task.login == orders.NO_LOGIN:
            return login.NO_CHANGES
        stamp = login.profile_stamp(shell, variables[b"HOME"])
        if task.login == orders.CACHED_LOGIN and self._cached and self._cached.stamp == stamp:
            return self._cached
        given = variables | self._template.final_variables | task.variables
        changes = login.parse_dump(self._run_login(given), stamp, given, self._template.umask)
        self._channel.send(orders.LOGIN, changes and changes.encode())
        if changes is None and not self._verdict:
            self._tell_user("the login shell ended early, so its profile has no effect", "PBS: ")
        return changes or login.NO_CHANGES

    def _run_login(self, variables: dict[bytes, bytes]) -> bytes:
        shell = self._template.login_shell
        dump_path = self._task.script_path + login.DUMP_SUFFIX
        with ExitStack() as cleanup:
            _write_file(cleanup, dump_path, b"", 0o600)
            # The command is on stdin too, for the shell that a profile may `exec` in its place.
            reading, writing = os.pipe()
            cleanup.callback(os.close, reading)
            os.write(writing, login.DUMP_COMMAND)
            os.close(writing)
            variables = variables | {login.DUMP_VARIABLE: dump_path}
            streams = (reading, self._output.descriptor, self._error.descriptor)
            self._launch(
                Launch(shell, login.shell_arguments(shell), variables, streams), is_login=True
            )
            self._watch(boot_clock() + _LOGIN_WITHIN_S)
            if self.flock.leader_status is None and not self._verdict:
                note = f"the login shell did not finish within {_LOGIN_WITHIN_S:.0f} s"
                raise _Failed(exit_status.SETUP_FAILED, note)
            with open(dump_path, "rb") as dump:
                return dump.read()

    def _start_script(self, variables: dict[bytes, bytes], changes: login.Changes) -> None:
        template, task = self._template, self._task
        start_dir = variables[b"PWD"]
        variables.update(changes.variables)
        for name in changes.unset:
            variables.pop(name, None)
        variables[b"PWD"] = self._follow_cd(start_dir, variables.get(b"PWD", start_dir))
        folders = (template.submitted_path, variables.get(b"PATH"), template.commands_folder)
        path = b":".join(filter(None, folders))
        variables[b"PATH"] = b":".join(dict.fromkeys(path.split(b":")))
        variables.update(template.final_variables)
        variables.update(task.variables)
        arguments = [*template.interpreter, task.script_path, *template.arguments]
        streams = (0, self._output.descriptor, self._error.descriptor)
        if changes.umask is not None:
            os.umask(changes.umask)
        self._launch(Launch(arguments[0], arguments, variables, streams, changes.limits))
        os.umask(template.umask)

    def _follow_cd(self, start_dir: bytes, after_login: bytes) -> bytes:
        """A profile's `cd` holds, unless the job said where to start."""
        if after_login != start_dir and not self._template.start_dir:
            with suppress(OSError):
                os.chdir(after_login)
                return after_login
        return start_dir

    def _launch(self, launch: Launch, *, is_login: bool = False) -> None:
        try:
            pid = launcher_for(launch)(launch)
        except OSError as error:
            if error.errno in _NODE_TROUBLE:
                raise
            program = one_line(launch.program)
            if is_login:
                raise _Failed(exit_status.NO_SHELL, f"exec of shell '{program}' failed") from None
            missing = error.errno == errno.ENOENT
            status = exit_status.NO_INTERPRETER if missing else exit_status.CANNOT_EXECUTE
            raise _Failed(
                status, f"cannot run the script with '{program}': {error.strerror}"
            ) from None
        self._script_began = not is_login
        self.flock.follow(pid)
        now = boot_clock()
        self._announce_at = now + _ANNOUNCE_AFTER_S
        with suppress(OSError):
            self._journal.add(journal.SPAWNED, (pid, now))

    def _watch(self, until: float) -> None:
        """Returns when the leader has exited, there is a verdict, or the time is up."""
        now = boot_clock()
        while self.flock.leader_status is None and not self._verdict and now < until:
            self._pause(min(until, self._deadline, self._announce_at) - now)
            self.flock.reap()
            now = boot_clock()
            if self.flock.leader_status is not None:
                break
            # Only now, so that a script which ended by itself keeps its own exit status.
            self._verdict = self._stop_order
            if now >= self._announce_at:
                self._announce_at = math.inf
                self._channel.send(orders.BEGAN, self.flock.leader, self._began_at)
            if now >= self._deadline and not self._verdict:
                used_s, limit_s = int(now - self._began_at), self._task.walltime_s
                note = f"job killed: walltime {used_s} exceeded limit {limit_s}"
                self._verdict = Verdict(exit_status.OVER_WALLTIME, note, self._task.kill_delay_s)

    def _pause(self, seconds: float) -> None:
        self._channel.reattach(self._task.journal)
        self._channel.wait(seconds)
        while self._channel.inbox:
            kind, *fields = self._channel.inbox.pop(0)
            if kind == orders.STOP:
                self._stop_order = self._stop_order or Verdict(*fields)

    def _tell_user(self, note: str, prefix: str) -> None:
        self._notes.append(note)
        self._error.say(prefix + note)

    def _largest_process_kb(self) -> int:
        """The kernel counts the shepherd's own peak as that of each process it starts."""
        own_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return self.flock.largest_kb if self.flock.largest_kb > own_kb + 1024 else 0


def _write_file(cleanup: ExitStack, path: bytes, content: bytes, mode: int) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
    cleanup.callback(_remove, path)
    try:
        journal.write_all(descriptor, content)
    finally:
        os.close(descriptor)


def _remove(path: bytes) -> None:
    with suppress(OSError):
        os.unlink(path)


def _describe(error: OSError) -> str:
    cause = error.strerror or str(error)
    return f"{one_line(error.filename)}: {cause}" if error.filename else cause

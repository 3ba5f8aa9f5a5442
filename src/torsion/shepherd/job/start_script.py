"""Starting a job's script, with its working directory, its login, its variables and its limits."""

import errno
import os
from contextlib import ExitStack, suppress
from functools import cache

from torsion.model.user import UserAccount
from torsion.pbs import exit_status
from torsion.pbs.escaping import one_line
from torsion.shepherd.files.job_output import JobOutput
from torsion.shepherd.job import login_shell
from torsion.shepherd.job.active_environment import ActiveEnvironment
from torsion.shepherd.job.login_shell import LoginChanges
from torsion.shepherd.job.wait_loop import WaitLoop
from torsion.shepherd.records import Mechanism
from torsion.shepherd.run_order import LaunchSpec, RunOrder
from torsion.shepherd.tasks.task_server import JobContext
from torsion.state_directory import StateDirectory
from torsion.system.clock import boot_clock
from torsion.system.files import remove_file
from torsion.system.launch_process import ProcessSpec, find_program, launch, tightened

# These errors are the node's fault, unless the job has limits of its own that could cause them.
_SHORTAGE_ERRORS = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)
_SH = b"/bin/sh"


class ScriptNotStarted(Exception):
    """The script cannot be started, through the job's own fault."""

    def __init__(self, status: int, note: str) -> None:
        self.status = status
        self.note = note


def starting_variables(spec: LaunchSpec, account: UserAccount) -> dict[bytes, bytes]:
    """Returns the job's variables, with those that any login starts with."""
    user = os.fsencode(account.user)
    shell = spec.named_shell or account.shell
    return spec.variables | {
        b"HOME": account.home,
        b"LOGNAME": user,
        b"USER": user,
        b"SHELL": shell,
    }


def checkpoint_script_arguments(
    session: int, job_id: str, account: UserAccount, directory: bytes, image_name: str
) -> list[bytes]:
    """Returns the arguments that TORQUE gives both its checkpoint script and its restart script."""
    user, group = os.fsencode(account.user), os.fsencode(account.group)
    return [b"%d" % session, job_id.encode(), user, group, directory, image_name.encode()]


class Script:
    """A run's script, until it has been started."""

    def __init__(
        self,
        spec: LaunchSpec,
        order: RunOrder,
        account: UserAccount,
        loop: WaitLoop,
        output: JobOutput,
    ) -> None:
        self._spec = spec
        self._order = order
        self._account = account
        self._loop = loop
        self._output = output
        self._variables = starting_variables(spec, account)
        shell = self._variables[b"SHELL"]
        # `-S /usr/bin/python3` names an interpreter, which has no profile to read.
        is_real_shell = os.path.basename(shell) in login_shell.SHELLS
        self._login_shell = shell if is_real_shell else account.shell
        self._login_changes: LoginChanges | None = None  # Set when the script is started here.
        self.began = False
        self.login_s = 0.0

    def start(self) -> None:
        """Logs in and starts the script, unless the run is stopped first.

        Raises ScriptNotStarted, or OSError if the node is short of some resource.
        """
        shell = self._spec.named_shell
        if shell and not (os.path.isfile(shell) and os.access(shell, os.X_OK)):
            raise _shell_failure(shell)
        self._variables[b"PWD"] = self._enter_start_directory()
        changes = self._log_in() if self._spec.logs_in else login_shell.NO_CHANGES
        loop = self._loop
        loop.kill_reason = loop.kill_reason or loop.stop_reason
        if not loop.kill_reason:
            self._start_script(changes)

    def adopt(self, pid: int) -> None:
        """Follows a script that CRIU has restored."""
        self.began = True
        self._loop.follow(pid, is_script=True)

    def job_context(self) -> JobContext:
        """Returns what the script got. A sister or a restored run has no login's changes."""
        spec, changes = self._spec, self._login_changes or login_shell.NO_CHANGES
        if self._login_changes is None:
            self._variables[b"PWD"] = spec.start_dir or self._account.home
            self._apply_to_variables(changes)
        umask = spec.umask if changes.umask is None else changes.umask
        limits = tightened(changes.limits, spec.limits)
        return JobContext(self._variables, umask, limits, self._login_shell)

    def _enter_start_directory(self) -> bytes:
        directory = self._spec.start_dir or self._variables[b"HOME"]
        try:
            os.chdir(directory)
        except OSError as error:
            note = f"cannot enter {one_line(directory)}: {error.strerror}"
            raise ScriptNotStarted(exit_status.SETUP_FAILED, note) from None
        return directory

    def _log_in(self) -> LoginChanges:
        submitted = self._variables | self._spec.final_variables | self._order.variables
        environment = ActiveEnvironment(submitted)
        given = environment.login_variables()
        began_at = boot_clock()
        dump = self._run_login_shell(given)
        self.login_s = boot_clock() - began_at
        if changes := login_shell.parse_dump(dump, given, self._spec.umask):
            return environment.filter_changes(changes)
        if self._loop.kill_reason:
            return login_shell.NO_CHANGES
        note = (
            f"the login shell {one_line(self._login_shell)} ended before the script could start;"
            " fix your profile, or submit with -l login_shell=never"
        )
        raise ScriptNotStarted(exit_status.SETUP_FAILED, note)

    def _run_login_shell(self, variables: dict[bytes, bytes]) -> bytes:
        """Runs the login shell to its end, and returns what it has dumped."""
        shell, limit_s = self._login_shell, self._spec.setup_limit_s
        dump_path = self._order.tmpdir + b"/.login"
        with ExitStack() as cleanup:
            dump = cleanup.enter_context(open(dump_path, "w+b"))
            cleanup.callback(remove_file, dump_path)
            # The command is on stdin too, for another shell that a profile may start with `exec`.
            reading, writing = os.pipe()
            cleanup.callback(os.close, reading)
            os.write(writing, login_shell.DUMP_COMMAND)
            os.close(writing)
            process = ProcessSpec(
                shell,
                login_shell.shell_arguments(shell),
                variables | {login_shell.DUMP_VARIABLE: dump_path},
                (reading, self._output.output.descriptor, self._output.error.descriptor),
                niceness=self._spec.niceness,
            )
            self._launch(process, is_script=False)
            self._loop.wait_for_leader(boot_clock() + limit_s)
            if self._loop.process_tree.leader_status is None and not self._loop.kill_reason:
                note = f"the login shell did not finish within {limit_s} s"
                raise ScriptNotStarted(exit_status.SETUP_FAILED, note)
            return dump.read()

    def _start_script(self, changes: LoginChanges) -> None:
        spec = self._spec
        arguments = self._command_line()  # Before the login's changes, which may include SHELL.
        self._apply_to_variables(changes)
        self._login_changes = changes
        output, error = self._output.output.descriptor, self._output.error.descriptor
        terminal_or_null = output if spec.interactive else 0
        if changes.umask is not None:
            os.umask(changes.umask)
        program = arguments[0]
        if arguments is self._order.command:
            program = self._find_command(program)
        process = ProcessSpec(
            program,
            arguments,
            self._variables,
            (terminal_or_null, output, error),
            tightened(changes.limits, spec.limits),
            has_terminal=spec.interactive,
            niceness=spec.niceness,
            is_subreaper=spec.needs_namespaces,
        )
        self._launch(process, is_script=True)
        os.umask(spec.umask)

    def _command_line(self) -> list[bytes]:
        spec, order, image = self._spec, self._order, self._order.restart_image
        if image and spec.checkpoint_method and image.mechanism is Mechanism.SCRIPTS:
            restart_script = spec.checkpoint_method.programs[1]
            arguments = checkpoint_script_arguments(
                image.session, order.job_id, self._account, image.directory, image.name
            )
            return [restart_script, *arguments]
        if order.command:
            return order.command
        shell = self._variables[b"SHELL"]
        if not order.script_path:
            return [shell]
        interpreter = spec.interpreter or [shell]
        return [*interpreter, order.script_path, *spec.arguments]

    def _find_command(self, name: bytes) -> bytes:
        try:
            return find_program(name, self._variables[b"PATH"])
        except FileNotFoundError:
            note = f"command not found: {one_line(name)}"
            raise ScriptNotStarted(exit_status.NO_INTERPRETER, note) from None

    def _apply_to_variables(self, changes: LoginChanges) -> None:
        """Applies the login's changes, and then the variables that no login may change."""
        spec, variables = self._spec, self._variables
        start_directory = variables[b"PWD"]
        variables.update(changes.variables)
        for name in changes.unset:
            variables.pop(name, None)
        variables[b"PWD"] = self._follow_cd(start_directory, variables.get(b"PWD", start_directory))
        commands = _commands_directory(spec.state_directory)
        path_parts = (changes.path_start, spec.submitted_path, variables.get(b"PATH"), commands)
        path_entries = b":".join(filter(None, path_parts)).split(b":")
        variables[b"PATH"] = b":".join(dict.fromkeys(path_entries))
        variables.update(spec.final_variables)
        variables.update(self._order.variables)
        variables.update(spec.named_variables)

    def _follow_cd(self, start_directory: bytes, after_login: bytes) -> bytes:
        """Follows a profile's `cd`, unless the job said where to start. Returns the directory."""
        if after_login != start_directory and not self._spec.start_dir:
            with suppress(OSError):
                os.chdir(after_login)
                return after_login
        return start_directory

    def _launch(self, process: ProcessSpec, *, is_script: bool) -> None:
        try:
            pid = launch(process)
        except OSError as error:
            if error.errno in _SHORTAGE_ERRORS and not self._spec.limits:
                raise
            if not is_script:
                raise _shell_failure(process.program) from None
            if error.errno == errno.ENOEXEC and self._order.command and process.program != _SH:
                # Shells and `execvp` take a file that has no `#!` line for a shell script.
                arguments = [_SH, process.program, *process.arguments[1:]]
                self._launch(process._replace(program=_SH, arguments=arguments), is_script=True)
                return
            is_missing = error.errno == errno.ENOENT
            status = exit_status.NO_INTERPRETER if is_missing else exit_status.CANNOT_EXECUTE
            verb = "run" if self._order.command else "run the script with"
            note = f"cannot {verb} '{one_line(process.program)}': {error.strerror}"
            raise ScriptNotStarted(status, note) from None
        self.began = is_script
        self._loop.follow(pid, is_script=is_script)


@cache
def _commands_directory(state_directory: str) -> bytes:
    return os.fsencode(StateDirectory(state_directory).commands)


def _shell_failure(shell: bytes) -> ScriptNotStarted:
    return ScriptNotStarted(exit_status.NO_SHELL, f"exec of shell '{one_line(shell)}' failed")

"""Starting a job's script: its directory, its login, its variables and its limits."""

import errno
import os
from contextlib import ExitStack, suppress
from functools import cache

from torsion.model.user import UserAccount
from torsion.pbs import exit_status
from torsion.pbs.escaping import one_line
from torsion.shepherd import untyped_messages as messages
from torsion.shepherd.files.inode_cache import remove_file
from torsion.shepherd.files.job_output import JobOutput
from torsion.shepherd.job import active_environment, login_shell
from torsion.shepherd.job.wait_loop import WaitLoop
from torsion.shepherd.run_order import (
    LaunchSpec,
    RunOrder,
)
from torsion.state_directory import StateDirectory
from torsion.system.clock import boot_clock
from torsion.system.launch_process import ProcessSpec, launcher_for, tightened

_NODE_TROUBLE = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


class ScriptNotStarted(Exception):
    """The script cannot be started, through the job's own fault."""

    def __init__(self, status: int, note: str) -> None:
        self.status, self.note = status, note


@cache
def _commands_in(home: str) -> bytes:
    return os.fsencode(StateDirectory(home).commands)


def starting_variables(template: LaunchSpec, account: UserAccount) -> dict[bytes, bytes]:
    user, shell = os.fsencode(account.user), template.named_shell or account.shell
    own = {b"HOME": account.home, b"LOGNAME": user, b"USER": user, b"SHELL": shell}
    return template.variables | own


def site_arguments(
    session: int, task: RunOrder, account: UserAccount, folder: bytes, name: str
) -> list[bytes]:
    """Those that TORQUE gives both its checkpoint script and its restart script."""
    names = map(os.fsencode, (account.user, account.group))
    return [b"%d" % session, task.variables[b"PBS_JOBID"], *names, folder, name.encode()]


class Script:
    def __init__(
        self,
        template: LaunchSpec,
        task: RunOrder,
        account: UserAccount,
        watch: WaitLoop,
        outputs: JobOutput,
    ) -> None:
        self._template = template
        self._task = task
        self._account = account
        self._watch = watch
        self._outputs = outputs
        self._variables = starting_variables(template, account)
        shell = self._variables[b"SHELL"]
        # `-S /usr/bin/python3` names an interpreter, which has no profile to read.
        self._login_shell = (
            shell if os.path.basename(shell) in login_shell.SHELLS else account.shell
        )
        self.began = False
        self.login_s = 0.0

    def start(self) -> None:
        """Unless the run is stopped during its login."""
        shell = self._template.named_shell
        if shell and not (os.path.isfile(shell) and os.access(shell, os.X_OK)):
            raise ScriptNotStarted(
                exit_status.NO_SHELL, f"exec of shell '{one_line(shell)}' failed"
            )
        self._variables[b"PWD"] = self._enter_start_dir()
        changes = self._log_in() if self._template.logs_in else login_shell.NO_CHANGES
        self._watch.verdict = self._watch.verdict or self._watch.stop_order
        if not self._watch.verdict:
            self._start(changes)

    def adopt(self, pid: int) -> None:
        """One that has been restored."""
        self.began = True
        self._watch.follow(pid, is_script=True)

    def _enter_start_dir(self) -> bytes:
        folder = self._template.start_dir or self._variables[b"HOME"]
        try:
            os.chdir(folder)
        except OSError as error:
            problem = f"cannot enter {one_line(folder)}: {error.strerror}"
            raise ScriptNotStarted(exit_status.SETUP_FAILED, problem) from None
        return folder

    def _log_in(self) -> login_shell.LoginChanges:
        given = self._variables | self._template.final_variables | self._task.variables
        active = active_environment.ActiveEnvironment(given)
        began_at = boot_clock()
        dump = self._run_login(active.hidden())
        self.login_s = boot_clock() - began_at
        if changes := login_shell.parse_dump(dump, active.hidden(), self._template.umask):
            return active.kept_in(changes)
        if self._watch.verdict:
            return login_shell.NO_CHANGES
        note = (
            f"the login shell {one_line(self._login_shell)} ended before the script could start;"
            " mend your profile, or submit with -l login_shell=never"
        )
        raise ScriptNotStarted(exit_status.SETUP_FAILED, note)

    def _run_login(self, variables: dict[bytes, bytes]) -> bytes:
        shell, limit_s = self._login_shell, self._template.setup_limit_s
        dump_path = variables[b"TMPDIR"] + b"/.login"
        with ExitStack() as cleanup:
            dump = cleanup.enter_context(open(dump_path, "w+b"))
            cleanup.callback(remove_file, dump_path)
            # The command is on stdin too, for the shell that a profile may `exec` in its place.
            reading, writing = os.pipe()
            cleanup.callback(os.close, reading)
            os.write(writing, login_shell.DUMP_COMMAND)
            os.close(writing)
            variables = variables | {login_shell.DUMP_VARIABLE: dump_path}
            streams = (reading, self._outputs.output.descriptor, self._outputs.error.descriptor)
            arguments, niceness = login_shell.shell_arguments(shell), self._template.niceness
            launch = ProcessSpec(shell, arguments, variables, streams, niceness=niceness)
            self._launch(launch, is_login=True)
            self._watch.until_leader_exits(boot_clock() + limit_s)
            if self._watch.flock.leader_status is None and not self._watch.verdict:
                note = f"the login shell did not finish within {limit_s} s"
                raise ScriptNotStarted(exit_status.SETUP_FAILED, note)
            return dump.read()

    def _start(self, changes: login_shell.LoginChanges) -> None:
        template, task, variables = self._template, self._task, self._variables
        start_dir, shell = variables[b"PWD"], variables[b"SHELL"]
        variables.update(changes.variables)
        for name in changes.unset:
            variables.pop(name, None)
        variables[b"PWD"] = self._follow_cd(start_dir, variables.get(b"PWD", start_dir))
        commands = _commands_in(template.state_directory)
        parts = (changes.path_start, template.submitted_path, variables.get(b"PATH"), commands)
        path = b":".join(filter(None, parts))
        variables[b"PATH"] = b":".join(dict.fromkeys(path.split(b":")))
        variables.update(template.final_variables)
        variables.update(task.variables)
        variables.update(template.named_variables)
        arguments = [*(template.interpreter or [shell]), task.script_path, *template.arguments]
        output, error = self._outputs.output.descriptor, self._outputs.error.descriptor
        streams = (output if template.interactive else 0, output, error)
        if not task.script_path:
            arguments = [shell]
        if (
            (image := task.restart_image)
            and template.checkpoint_method
            and image.mechanism == messages.SCRIPTS
        ):
            facts = site_arguments(image.session, task, self._account, image.folder, image.name)
            arguments = [template.checkpoint_method.programs[1], *facts]
        if changes.umask is not None:
            os.umask(changes.umask)
        limits = tightened(changes.limits, template.limits)
        terminal, niceness = template.interactive, template.niceness
        launch = ProcessSpec(
            arguments[0], arguments, variables, streams, limits, terminal, niceness
        )
        self._launch(launch._replace(adopts=True) if template.needs_namespaces else launch)
        os.umask(template.umask)

    def _follow_cd(self, start_dir: bytes, after_login: bytes) -> bytes:
        """A profile's `cd` holds, unless the job said where to start."""
        if after_login != start_dir and not self._template.start_dir:
            with suppress(OSError):
                os.chdir(after_login)
                return after_login
        return start_dir

    def _launch(self, launch: ProcessSpec, *, is_login: bool = False) -> None:
        try:
            pid = launcher_for(launch)(launch)
        except OSError as error:
            if error.errno in _NODE_TROUBLE and not self._template.limits:
                raise
            program = one_line(launch.program)
            if is_login:
                raise ScriptNotStarted(
                    exit_status.NO_SHELL, f"exec of shell '{program}' failed"
                ) from None
            missing = error.errno == errno.ENOENT
            status = exit_status.NO_INTERPRETER if missing else exit_status.CANNOT_EXECUTE
            note = f"cannot run the script with '{program}': {error.strerror}"
            raise ScriptNotStarted(status, note) from None
        self.began = not is_login
        self._watch.follow(pid, is_script=self.began)

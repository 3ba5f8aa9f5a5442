"""What relative paths, `~` and bare variable names in a job's options refer to."""

import os

from torsion.pbs import errors


class UserContext:
    """The current directory, environment and umask of the user who runs this command."""

    may_check_files = True

    def __init__(self) -> None:
        self.directory = _current_directory()

    def variable(self, name: str) -> str | None:
        return os.environ.get(name)

    def environment(self) -> dict[bytes, bytes]:
        """Returns the environment that this process started with.

        In the C locale, Python adds LC_CTYPE to `os.environ`, which the job must not get.
        """
        from torsion.pbs.environment import split_variables

        with open("/proc/self/environ", "rb") as file:
            return split_variables(file.read())

    def expand_home(self, path: str) -> str:
        return os.path.expanduser(path)

    def umask(self) -> int:
        # `os.umask` reads the mask only by setting it, which would race with other threads.
        with open("/proc/self/status", "rb") as file:
            if words := file.read(1024).partition(b"\nUmask:")[2].split():
                return int(words[0], 8)
        mask = os.umask(0o077)  # Before Linux 4.7 there is no other way.
        os.umask(mask)
        return mask


class ProgramContext(UserContext):
    """The context of a program that uses the Python API, and may have changed its environment."""

    def environment(self) -> dict[bytes, bytes]:
        variables = dict(os.environb)
        if variables.get(b"LC_CTYPE") == b"C.UTF-8" and b"LC_CTYPE" not in super().environment():
            del variables[b"LC_CTYPE"]  # Python has added it, and not the program.
        return variables


class TokenContext(UserContext):
    """The context of an API token's user, for whom another user's process submits a job.

    Nothing of this process may pass into the job, and no message may reveal which files exist.
    """

    may_check_files = False

    def __init__(self, user: str) -> None:
        import pwd

        try:
            self.directory = pwd.getpwnam(user).pw_dir
        except KeyError:
            raise errors.refusal(errors.BAD_USER, f"this host knows no user {user!r}") from None
        self._variables = {"HOME": self.directory, "LOGNAME": user}

    def variable(self, name: str) -> str | None:
        return self._variables.get(name)

    def environment(self) -> dict[bytes, bytes]:
        return {}

    def expand_home(self, path: str) -> str:
        return self.directory + path[1:] if path.partition("/")[0] == "~" else path

    def umask(self) -> int:
        return 0o077


def _current_directory() -> str:
    """Returns the path as the user's shell spells it, with its symbolic links unresolved."""
    spelled = os.environ.get("PWD", "")
    if spelled.startswith("/") and os.path.isdir(spelled) and os.path.samefile(spelled, "."):
        return spelled
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise errors.PbsError(1, "the current directory has been deleted") from None

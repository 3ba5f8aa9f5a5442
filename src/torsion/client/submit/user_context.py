"""Whose options these are: what relative paths, `~` and bare variables in them mean."""

import os

from torsion.pbs import errors


class Submitter:
    """The user of this process."""

    sees_files = True

    def __init__(self) -> None:
        self.folder = _current_folder()

    def variable(self, name: str) -> str | None:
        return os.environ.get(name)

    def environment(self) -> dict[bytes, bytes]:
        """As this process was given it: Python adds LC_CTYPE to its own copy in the C locale."""
        from torsion.pbs.environment import split_variables

        with open("/proc/self/environ", "rb") as file:
            return split_variables(file.read())

    def expand_home(self, path: str) -> str:
        return os.path.expanduser(path)

    def umask(self) -> int:
        """Setting it, to learn it, would race with a program's other threads."""
        with open("/proc/self/status", "rb") as file:
            if found := file.read(1024).partition(b"\nUmask:")[2].split():
                return int(found[0], 8)
        os.umask(mask := os.umask(0o077))  # Before Linux 4.7.
        return mask


class ApiSubmitter(Submitter):
    """One that may have changed its environment since it began."""

    def environment(self) -> dict[bytes, bytes]:
        return dict(os.environb)


class TokenSubmitter(Submitter):
    """Nothing of this process may pass into their job, and no message may tell of its files."""

    sees_files = False

    def __init__(self, user: str) -> None:
        import pwd

        try:
            self.folder = pwd.getpwnam(user).pw_dir
        except KeyError:
            raise errors.refusal(errors.BAD_USER, f"this host knows no user {user!r}") from None
        self._variables = {"HOME": self.folder, "LOGNAME": user}

    def variable(self, name: str) -> str | None:
        return self._variables.get(name)

    def environment(self) -> dict[bytes, bytes]:
        return {}

    def expand_home(self, path: str) -> str:
        return self.folder + path[1:] if path.partition("/")[0] == "~" else path

    def umask(self) -> int:
        return 0o077


def _current_folder() -> str:
    """As the user's shell spells it, through symbolic links."""
    spelled = os.environ.get("PWD", "")
    if spelled.startswith("/") and os.path.isdir(spelled) and os.path.samefile(spelled, "."):
        return spelled
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise errors.PbsError(1, "the current directory has been deleted") from None

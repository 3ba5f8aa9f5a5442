"""A user's account on one host, and the shell in which that user's jobs run."""

from typing import NamedTuple


class UserAccount(NamedTuple):
    """A user's entry in a host's user database."""

    user: str
    uid: int
    group: str
    home: bytes
    shell: bytes


def job_shell(login_shell: str) -> str:
    """Returns the shell for the jobs of a user who has this login shell.

    Sites give users a shell such as nologin to keep them off the nodes, and still mean jobs to run.
    """
    refuses_logins = login_shell.rpartition("/")[2] in ("", "nologin", "false")
    return "/bin/sh" if refuses_logins else login_shell

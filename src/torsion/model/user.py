"""A user, as a host's user database has them."""

from typing import NamedTuple


class UserAccount(NamedTuple):
    user: str
    uid: int
    group: str
    home: bytes
    shell: bytes


def job_shell(login_shell: str) -> str:
    """Sites close their nodes to logins with these shells, and still mean jobs to run."""
    closed = login_shell.rpartition("/")[2] in ("", "nologin", "false")
    return "/bin/sh" if closed else login_shell

"""pbs_pam_check: let pam_exec admit a user to a node only if the user has a job there."""

import os

from torsion.commands.common.command import Command
from torsion.node.monitor.journals import JournalDirectory
from torsion.pbs.errors import PbsError
from torsion.state_directory import SYSTEM_STATE_DIRECTORY, StateDirectory, host_name
from torsion.system import processes

COMMAND = Command(
    "pbs_pam_check",
    "[DIRECTORY]",
    "Exits 0 if PAM_USER is root or has a job on this node. It works while the daemons are down.\n"
    "DIRECTORY is the node's state directory. Put these lines at the top of /etc/pam.d/sshd.\n"
    "They let root in even if this program is broken or missing:\n"
    "  account [success=1 default=ignore] pam_succeed_if.so quiet uid eq 0\n"
    "  account required pam_exec.so stdout quiet /opt/torsion/bin/pbs_pam_check\n"
    "  account optional pam_permit.so",
    {},
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    _, operands = COMMAND.parse(words)
    user = os.environ.get("PAM_USER")
    if len(operands) > 1 or not user:
        raise COMMAND.usage_error("it takes one directory at most, and needs PAM_USER")
    if user == "root":
        return 0
    # TORSION_HOME is not used, because the user who logs in may be able to set the environment.
    state_dir = StateDirectory(operands[0] if operands else SYSTEM_STATE_DIRECTORY)
    if not os.path.isdir(state_dir.journal):
        raise PbsError(1, f"{state_dir.path} holds no node")
    if _has_running_job(user, JournalDirectory(state_dir.journal)):
        return 0
    print(f"Access denied: {user} has no job on {host_name()}.")
    return 1


def _has_running_job(user: str, journal: JournalDirectory) -> bool:
    for _, boot, contents in journal.recover():
        claim = contents.claim
        is_unfinished = journal.is_since_reboot(boot) and contents.end is None
        if (
            is_unfinished
            and claim.user == user
            and processes.find(claim.shepherd_pid, claim.shepherd_start_ticks)
        ):
            return True
    return False

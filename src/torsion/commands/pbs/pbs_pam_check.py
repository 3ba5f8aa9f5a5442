"""pbs_pam_check: for pam_exec, to admit to a node only users who have a job there."""

import os

from torsion.commands.common.command import Command
from torsion.node.monitor.journals import JournalReader
from torsion.pbs.errors import PbsError
from torsion.state_directory import SYSTEM_HOME, StateDirectory, host_name
from torsion.system import processes

COMMAND = Command(
    "pbs_pam_check",
    "[HOME]",
    "Exits 0 if PAM_USER is root or has a job on this node. It works with the daemons down.\n"
    "HOME is the node's TORSION_HOME. At the top of /etc/pam.d/sshd, so that root gets in even\n"
    "if this program is broken or missing:\n"
    "  account [success=1 default=ignore] pam_succeed_if.so quiet uid eq 0\n"
    "  account required pam_exec.so stdout quiet /opt/torsion/bin/pbs_pam_check\n"
    "  account optional pam_permit.so",
    {},
)


def run() -> None:
    COMMAND.run(main)


def main(words: list[str]) -> int:
    operands = COMMAND.parse(words)[1]
    if len(operands) > 1 or not (user := os.environ.get("PAM_USER")):
        raise COMMAND.usage_error("it takes one folder at most, and needs PAM_USER")
    if user == "root":
        return 0
    # Not from the environment, which whoever logs in may have a say in.
    home = StateDirectory(operands[0] if operands else SYSTEM_HOME)
    if not os.path.isdir(home.journal):
        raise PbsError(1, f"{home.path} holds no node")
    claims = JournalReader(home.journal)
    for _, boot, (claim, _, _, end, *_) in claims.recover():
        running = claims.is_since_reboot(boot) and end is None and claim.user == user
        if running and processes.find(claim.shepherd_pid, claim.shepherd_start_ticks):
            return 0
    print(f"Access denied: {user} has no job on {host_name()}.")
    return 1

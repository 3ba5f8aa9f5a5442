"""Each command that talks to the server does its work once, as the installed program.

Other tests run the commands in forks or in their own process, where every module is imported
already. This one would notice a command that forgets an import.
"""

import shlex

import pytest

from tests.support.shell import HOST
from tests.support.torque_site import NODES
from torsion.commands.common.command_index import NAMES

pytestmark = pytest.mark.cold_start

# Jobs 0 and 1 are held, and job 2 is running.
COMMAND_LINES = f"""\
qmgr -c 'create queue other enabled=true'
qstop other
qstart other
qdisable batch
qenable batch
qstat -a
qselect -s H
qalter -N renamed 0
qorder 0 1
qmove other 0
qhold -h o 0
qrls -h o 0
sethold -b 0
releasehold -b 0
setspri 1 0
checkjob 0
tracejob 0
msub -h job.sh
qdel 0
canceljob 1
qsig -s 0 2
showstart 2
qrerun 2
pbsnodes -a
checknode {HOST}
momctl -d 1
changeparam FSDEPTH 3
showconfig
setres -s +1:00:00 -n later ALL
showres
releaseres later.0
showq
showbf
diagnose -f
qstop batch
qsub -l walltime=60 job.sh
qrun 4
torsion wait 4
torsion why 4
torsion logs 4
torsion history
torsion usage
torsion top
torsion policy reset
torsion import --dry-run nodes
torsion backup
qterm"""
# These are the daemons, and commands that need a special job. They have tests of their own.
NOT_HERE = {"pbs_server", "pbs_mom", "pbs_pam_check", "pbsdsh", "pbs_tmrsh", "qchkpt"}


def test_each_command_works_when_it_starts_from_its_file(cluster):
    (cluster.work / "job.sh").write_text("true\n")
    (cluster.work / "nodes").write_text(NODES)
    cluster.qsub("true", "-h")
    cluster.qsub("true", "-h")
    cluster.start_gated()
    for line in COMMAND_LINES.splitlines():
        cluster.ok(*shlex.split(line))
    used = {line.split()[0] for line in COMMAND_LINES.splitlines()}
    assert used | NOT_HERE == {*NAMES, "torsion"}

"""Lists the cases that are measured, in the order in which they run.

Every command and REST route has a case, or else a reason in `EXCUSED`.

Placeholders such as `{waiting}` and `{many}` come from `Site.placeholders`. Three more belong to a
single case: `{new}` is a new waiting job, `{started}` is a new running job, and `{made}` is what
the case's `before` has printed.
"""

from typing import NamedTuple


class Case(NamedTuple):
    """One command or REST request whose cost is measured."""

    line: str  # A command line, or an HTTP method and a path.
    # Shell commands that prepare for the case and undo it. They are not measured.
    before: str = ""
    after: str = ""
    statuses: tuple[int, ...] = (0,)  # The exit statuses that count as success.
    body: str = ""  # The body of a REST request.
    stops_server: bool = False  # The server is down for part of the case, so no stall is measured.

    @property
    def is_request(self) -> bool:
        return self.line.startswith(("GET ", "POST ", "DELETE "))


IDLE = Case("sleep 2")
_JOB_VARIABLES = "PBS_JOBID={running} PBS_NODEFILE=node_file"
_RESERVE = "setres -n extra -s +900:00:00 -d 60 {node}"

_QUERIES = """
qstat
qstat {waiting}
qstat {many}
qstat -f {waiting}
qstat -f
qstat -a -n
qstat -t
qstat -x
qstat -u nobody
qstat -q
qstat -Q
qstat -Q -f {queues}
qstat -B
qselect -s Q
showq
showq -i
showq -c
showq --xml
showres
showres -n
showres -v
showbf
showconfig -v
checkjob -v {waiting}
checkjob {running}
checknode {node}
diagnose -p
diagnose -f
diagnose -n
diagnose -q
pbsnodes -a
pbsnodes -l
pbsnodes -x {nodes}
qmgr -c 'print server'
qmgr -c 'list queue {queue}'
momctl -d 1 -h real
tracejob {waiting}
tracejob {array}
torsion status
torsion why {waiting}
torsion why {array}
torsion wait {finished}
torsion logs {finished}
torsion logs --failed {array}
torsion show {array}
torsion show last
torsion history {array}
torsion history
torsion history --failed --json
torsion usage
torsion top --once
torsion policy show
torsion token --list
torsion api-token --list
GET /api/v1/jobs
GET /api/v1/jobs?text=nothing
GET /api/v1/jobs?elements=true&outcome=failed&node={node}
GET /api/v1/jobs?elements=true&state=queued
GET /api/v1/jobs/{array}/map
GET /api/v1/jobs/{waiting}
GET /api/v1/jobs/{waiting}/why
GET /api/v1/jobs/{array}/details
GET /api/v1/jobs/{waiting}/script
GET /api/v1/jobs/{array}/elements
GET /api/v1/jobs/{array}/logs?failed=true
GET /api/v1/jobs/{finished}/output
GET /api/v1/history
GET /api/v1/history?name=nothing
GET /api/v1/events?after=0
GET /api/v1/usage?by=month&by=user
GET /api/v1/usage.csv
GET /api/v1/nodes
GET /api/v1/nodes/{node}
GET /api/v1/counts
GET /api/v1/me
GET /api/v1/summary
GET /api/v1/findings
GET /api/v1/trend
GET /api/v1/schedule
GET /metrics
"""

CASES = (
    IDLE,
    *map(Case, _QUERIES.strip().splitlines()),
    Case("torsion doctor", statuses=(0, 1)),
    Case("showstart {waiting}", statuses=(0, 1)),  # A job that waits for others has no estimate.
    Case(f"{_JOB_VARIABLES} pbsdsh true"),
    Case(f"{_JOB_VARIABLES} pbs_tmrsh real true"),
    Case("torsion attach {running} -- true"),
    # Changes to one job.
    Case("qsub long.sh"),
    Case("qsub -W block=true short.sh"),
    Case("qsub -W depend=afterany:{waiting} long.sh"),
    Case("msub long.sh"),
    Case("POST /api/v1/jobs", body='{"script": "1", "resources": {"walltime": 36000}}'),
    Case("torsion run --time 10h --resume --param n=1,2,3 -- sleep {{n}}h"),
    Case("POST /api/v1/commands", body='{"command": ["true"], "hold": true}'),
    Case("torsion rerun --hold {finished}"),
    Case("POST /api/v1/jobs/{finished}/rerun", body='{"hold": true}'),
    Case("qhold {waiting}", after="qrls {waiting}"),
    Case("qrls {waiting}", before="qhold {waiting}"),
    Case("sethold -u {waiting}", after="qrls {waiting}"),
    Case("releasehold -u {waiting}", before="qhold {waiting}"),
    Case("POST /api/v1/jobs/{waiting}/hold", after="qrls {waiting}"),
    Case("POST /api/v1/jobs/{waiting}/release", before="qhold {waiting}"),
    Case("qalter -l walltime=11:00:00 {new}"),
    Case("qmove other {new}"),
    Case("qorder {new} {probed}"),
    Case("setspri 1 {new}"),
    Case("qrun {made}", before="qstop other; qsub -q other short.sh", after="qstart other"),
    Case("qsig -s CONT {running}"),
    Case("qchkpt {started}", after="qdel {started}"),
    Case("qrerun {started}", after="qdel {started}"),
    Case("qdel {started}"),
    Case("qdel {new}"),
    Case("canceljob {new}"),
    Case("DELETE /api/v1/jobs/{new}"),
    # Changes to the cluster.
    Case("qmgr -c 'set server kill_delay = 3'"),
    Case("qmgr -c 'set server max_user_run = 99999'", after="qmgr -c 'unset server max_user_run'"),
    Case("qmgr -c 'set node {node} np = 33'", after="qmgr -c 'unset node {node} np'"),
    Case("qmgr -c 'delete queue extra'", before="qmgr -c 'create queue extra'"),
    Case("qstop {queues}", after="qstart @"),
    Case("qstart @", before="qstop @"),
    Case("qdisable {queue}", after="qenable {queue}"),
    Case("qenable {queue}", before="qdisable {queue}"),
    Case("pbsnodes -o {nodes}", after="pbsnodes -c {nodes}"),
    Case("POST /api/v1/nodes/{node}/drain", after="pbsnodes -c {node}"),
    Case("POST /api/v1/nodes/{node}/undrain", before="pbsnodes -o {node}"),
    Case("POST /api/v1/drain", body='{"nodes": ["{node}"]}', after="pbsnodes -c {node}"),
    Case("POST /api/v1/undrain", body='{"nodes": ["{node}"]}', before="pbsnodes -o {node}"),
    Case(_RESERVE, after="releaseres extra"),
    Case("releaseres extra", before=_RESERVE),
    Case("changeparam BACKFILLDEPTH 99999", after="torsion policy unset BACKFILLDEPTH"),
    Case(
        "torsion policy set 'GROUPCFG[DEFAULT]' MAXIJOB=50",
        after="torsion policy unset 'GROUPCFG[DEFAULT]'",
    ),
    Case("torsion policy unset FSDEPTH", before="torsion policy set FSDEPTH 7"),
    Case("torsion policy reset"),
    Case("torsion policy load maui.cfg"),
    Case("torsion import site.qmgr"),
    Case("torsion token"),
    Case("torsion api-token"),
    Case(
        "TORSION_HOME=login torsion join {made} --name login --submit-only --no-start",
        before="torsion token",
    ),
    Case("torsion backup backup.db"),
    # Changes to all the jobs that the dimension has made, and to the server.
    Case("qhold {many}", statuses=(0, 1), after="qrls {many}"),
    Case("qrls {many}", before="qhold {many}"),
    Case("qalter -h o {many}", after="qrls -h o {many}"),
    Case("qterm", after="torsion up", stops_server=True),
    Case("torsion down", after="torsion up", stops_server=True),
    Case("torsion up", before="torsion down", stops_server=True),
    Case("qdel {many}"),
    Case("qdel everyone"),
    Case("torsion history --failed"),
    Case(
        "torsion restore --no-start last.db",
        before="torsion backup last.db; torsion down",
        after="torsion up",
        stops_server=True,
    ),
)

# The commands and routes that have no case, each with the reason.
EXCUSED = {
    "torsion": "it does nothing without a subcommand",
    "torsion policy": "it does nothing without a subcommand",
    "torsion completion": "it asks no server",
    "torsion simulate": "it asks no server, and the benchmark `trace` measures it",
    "torsion init": "it makes an empty cluster, which has no size",
    "torsion migrate-store": "it needs PostgreSQL, and runs while the server is stopped",
    "torsion repair": "it runs while the server is stopped, and copies each row once",
    "torsion web": "it is the client of every route",
    "pbs_server": "`torsion up` starts it, and every case measures it",
    "pbs_mom": "one node does not grow with the cluster, and the benchmark `burst` measures it",
    "pbs_pam_check": "it reads one node's journal, and asks no server",
    "GET /openapi.json": "it asks no server",
    "POST /session": "it checks one token, as `GET /api/v1/me` does",
    "torsion retire-standby": "it needs PostgreSQL, and changes one record",
    "torsion replace-authority": "it runs while the server is stopped, and shuts every host out",
    "GET /": "it is a file of the dashboard",
    "GET /{}": "it is a file of the dashboard",
}

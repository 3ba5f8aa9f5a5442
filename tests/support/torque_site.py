"""The files of a small TORQUE site, for `torsion import`."""

DUMP = """#
# Create queues and set their attributes.
#
create queue long
set queue long queue_type = Execution
set queue long max_user_queuable = 50
set queue long resources_max.walltime = 72:00:00
set queue long resources_max.colour = blue
set queue long acl_users = ann
set queue long acl_users += ben
set queue long enabled = True
set queue long started = True
set server scheduling = False
set server default_queue = long
set server mom_job_sync = True
set server next_job_number = 4711
"""
NODES = "# rack one\nc[08-10] np=16 ib big\ng1 np = 8 gpus=2 mom_service_port=30001\nold1:ts\n"
MOM_CONFIG = """$pbsserver head
$usecp *:/home /home
$usecp *:/data /mnt/data
$node_check_interval 2,jobstart
$prologalarm 600
arch x86
"""
MAUI = """SERVERHOST head
FSPOLICY DEDICATEDPS
FSWEIGHT 1
FSUSERWEIGHT 1
USERCFG[DEFAULT] FSTARGET=10
CLASSCFG[long] MAXJOB=4
NODECFG[g1] MAXJOB=2
"""


def end_record(number, user, hours, cores, days_ago=0, *, now):
    """Returns the accounting record of a job that ended a minute, and some days, before `now`."""
    end = int(now) - 60 - days_ago * 86400
    return (
        f"01/02/2026 03:04:05;E;{number}.head;user={user} group=lab queue=long ctime=1 qtime=1"
        f" start={end - hours * 3600} exec_host=c08/0-{cores - 1} end={end} Exit_status=0\n"
    )

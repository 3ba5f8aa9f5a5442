"""Maui's settings that have no effect here, and what to do instead."""

from fnmatch import fnmatchcase

_ONE_SERVER = "the scheduler is part of pbs_server"
_REASONS = {
    "ADMIN[123]": "rights come from qmgr's managers and operators, and everyone may look",
    "ADMINHOST*": "rights come from qmgr's managers and operators, which name hosts",
    "RMPOLLINTERVAL|NODEPOLLFREQUENCY|JOBAGGREGATIONTIME": "every change is acted on at once",
    "SERVERMODE|SIM*|COMINT*": "jobs are always really started; `torsion simulate` replays a log",
    "SERVER?*|SCHEDCFG|RM*|*SYNCTIME|*PURGETIME|CLIENT*|LOCKFILE|TOOLSDIR": _ONE_SERVER,
    "CHECKPOINT*": f"{_ONE_SERVER}, and commits its state with the jobs",
    "LOG*|TRAP*": "the scheduler writes to server_logs",
    "STATDIR|PLOT*": "the record of jobs is server_priv/accounting",
    "AMCFG|BANK*": "there is no allocation manager",
    "DEFER*": "a failed start is retried at once, and a job that keeps failing returns by itself",
    "RESDEPTH": "a node can have any number of reservations",
    "ENABLEMULTI*JOBS": "jobs may always span nodes, and join requests with +",
    "RESOURCELIMITPOLICY|ENFORCERESOURCELIMITS|JOBMAXOVERRUN|WCVIOLATIONACTION": (
        "nodes enforce jobs' limits themselves"
    ),
    "NODEAVAILABILITYPOLICY|NODELOADPOLICY|NODEUNTRACKED*": (
        "requests are what is counted; see MAXLOAD"
    ),
    "NODESET*": "there are no node sets; jobs can ask for a feature",
    "PREEMPT*": "the victims are those that lose the least work; see PREEMPTMINTIME",
    "USAGE*|CONSUMED*|REMAINING*|PERCENT*|ATTR*|SPVIOLATION*|U[PJ]*WEIGHT": (
        "that part of the priority is always 0"
    ),
    "DISK*": "jobs do not ask for disk space",
    "SR*": "standing reservations have no such attribute",
    "MAX*PER*": "write limits as USERCFG[DEFAULT] MAXJOB=N and the like",
    "SYSTEMMAX*|SYSTEMDEFAULT*": "set the server's resources_max and resources_default with qmgr",
    "QOSPRIORITY|QOS??WEIGHT|QOSTARGET*|QOSFLAGS": "write it as QOSCFG[NAME] ATTRIBUTE=VALUE",
    "USEMACHINESPEED*": "walltimes and usage are not scaled by a node's speed",
    "FEATURE*HEADER|DEFAULTCLASSLIST|DEFAULTDOMAIN": "nodes are what qmgr says they are",
    "USESYSTEMQUEUETIME|USELOCALMACHINEPRIORITY|JOBMAXSTARTTIME|METAMAXTASKS|MINADMINSTIME"
    "|TASKDISTRIBUTIONPOLICY|RESERVATIONRETRYTIME|RESERVATIONTHRESHOLD*|ALLOCLOCALITYPOLICY"
    "|DISPLAYFLAGS|APIFAILURE*|NOTIFICATION*": "Torsion has nothing like it",
    "BF*|BACKFILL*": "backfill takes jobs by priority or, with BESTFIT, by slots",
}
_ATTRIBUTE_REASONS = {
    "PLIST|PDEF|PARTITION": "there are no partitions; give nodes properties and queues acl_hosts",
    "FEATURES|DEFAULT.*|MAX.*|MIN.*": "set that on the node or queue with qmgr",
    "OWNER|OWNERPREEMPT": "reservations preempt nothing; a QOS or queue can be a PREEMPTOR",
    "ACCESS": "a reservation never takes slots from jobs that already run",
}


def why_inert(name: str) -> str:
    """No name of Maui's has an underscore, and most of TORQUE's do."""
    return "" if "_" in name else _look_up(_REASONS, name)


def why_attribute_inert(name: str) -> str:
    return _look_up(_ATTRIBUTE_REASONS, name)


def _look_up(reasons: dict[str, str], name: str) -> str:
    for patterns, reason in reasons.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split("|")):
            return reason
    return ""

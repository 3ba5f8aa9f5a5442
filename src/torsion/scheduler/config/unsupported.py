"""Maui's settings that have no effect in Torsion, each with the reason or what to do instead.

The keys of the tables are shell patterns, separated by |. The first key that matches decides.
"""

from fnmatch import fnmatchcase

_ONE_SERVER = "the scheduler is part of pbs_server"
_SETTING_REASONS = {
    "ADMIN[1234S]|ADMINCFG": "rights come from qmgr's managers and operators, and all may look",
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
    "RES*LIMITPOLICY|ENFORCERESOURCELIMITS|JOBMAXOVERRUN|WCVIOLATIONACTION": (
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
    "FSCONFIGFILE": "put its settings into this file, as USERCFG lines and the like",
    "FSENFORCEMENT|FSSECONDARYGROUPS|IGNPBSGROUPLIST": "usage counts for the job's own group",
    "JOBPRIOF": "that part of the priority is always 0",
    "NODEALLOCMAXPS|USECPUTIME": "usage and limits count slots; see FSPOLICY",
    "NODE*OVERCOMMITFACTOR": "give a node more slots with qmgr's np",
    "PARCFG|PARIGNQUEUELIST": "partitions have no settings of their own",
    "QUEUECFG": "write it as CLASSCFG",
    "QOSNAME": "a QOS's name is its index",
    "DEFAULTACCOUNT": "jobs have the account that they name",
    "RESCTLPOLICY": "reservations are for operators",
    "SR*": "standing reservations have no such attribute",
    "MAX*PER*": "write limits as USERCFG[DEFAULT] MAXJOB=N and the like",
    "COMPUTEHOSTS|DEFAULTQMHOST|DIRECTORYSERVER|EVENTSERVER|MACHINECONFIGFILE|MCSOCKETPROTOCOL"
    "|MAXSLEEPITERATION|MINDISPATCHTIME|REMOTESTARTCOMMAND|STEPCOUNT|USESYSLOG|RESOURCEPORT"
    "|RESOURCECOLLECTIONPOLICY|RESOURCEDAEMON|RESOURCE*FILE|RESOURCEREPORTWAIT"
    "|RESOURCESAMPLEINTERVAL|NODEDOWNSTATEDELAYTIME": _ONE_SERVER,
    "USEMACHINESPEED*": "walltimes and usage are not scaled by a node's speed",
    "FEATURE*HEADER|DEFAULTCLASSLIST|DEFAULTDOMAIN": "nodes are what qmgr says they are",
    "USESYSTEMQUEUETIME|USELOCALMACHINEPRIORITY|JOBMAXSTARTTIME|METAMAXTASKS|MINADMINSTIME"
    "|TASKDISTRIBUTIONPOLICY|RESERVATIONRETRYTIME|RESERVATIONTHRESHOLD*|ALLOCLOCALITYPOLICY"
    "|FEEDBACKPROGRAM|MAILPROGRAM|JOBSIZEPOLICY|USEJOBREGEX"
    "|DISPLAYFLAGS|APIFAILURE*|NOTIFICATION*": "Torsion has nothing like it",
    "BF*|BACKFILL*": "backfill takes jobs by priority or, with BESTFIT, by slots",
}
_ATTRIBUTE_REASONS = {
    "ADEF|ALIST|CHARGEACCOUNT": "jobs have the account that they name, and nothing is charged",
    "OVERRUN|WCOVERRUN": "nodes enforce jobs' walltimes themselves",
    "MAXPROC|MAXPROCPERUSER|MAXPROCPERNODE*|MAXPEPERJOB": "a node's slots are its np in qmgr",
    "FRAME|SLOT|SIZE|NODETYPE|PROCSPEED|NETWORK": "give the node a property with qmgr",
    "MINPROC": "set the queue's resources_min with qmgr",
    "FEATURES|DEFAULT.*|MAX.*|MIN.*": "set that on the node or queue with qmgr",
    "OWNER": "reservations preempt nothing; a QOS or queue can be a PREEMPTOR",
    "ACCESS": "a reservation never takes slots from jobs that already run",
}
_FLAG_REASONS = {
    "OWNERPREEMPT": _ATTRIBUTE_REASONS["OWNER"],
    "SPACEFLEX|TIMEFLEX": "a reservation keeps its nodes and its times",
    "DEDICATED*": _ATTRIBUTE_REASONS["ACCESS"],
    "RESTARTABLE": "a job may be run again unless it was submitted with -r n",
    "RESTARTPREEMPT|PREEMPTSPV": "only a PREEMPTEE is preempted",
    "NTR|RUNNOW": "give it a high PRIORITY, and RESERVEALWAYS",
}


def about_setting(name: str) -> str:
    """Says why a setting of Maui's has no effect. It returns "" for any other name."""
    # No name of Maui's has an underscore, and most of TORQUE's do.
    return "" if "_" in name else _look_up(_SETTING_REASONS, name)


def about_attribute(name: str) -> str:
    return _look_up(_ATTRIBUTE_REASONS, name)


def about_flag(flag: str) -> str:
    return _look_up(_FLAG_REASONS, flag)


def _look_up(reasons: dict[str, str], name: str) -> str:
    for patterns, reason in reasons.items():
        if any(fnmatchcase(name, pattern) for pattern in patterns.split("|")):
            return reason
    return ""

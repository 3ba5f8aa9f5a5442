"""Valid input of each kind, for the fuzzers to garble."""

JOB_IDS = ["1", "2", "3[]", "3[2]", "3[1-4,6]", "4.head", "5[].head@head", "all"]
ARRAYS = ["1-10", "0-99:3%4", "1,3,5-9", "[1-4]%2"]
DEPENDS = ["afterok:1:2,afterany:3[]", "afterokarray:3[][2]", "on:2", "beforeok:2", "after:3[1-2]"]
CHECKPOINTS = ["periodic,interval=0.5,depth=2,dir=/tmp", "signal=USR1", "c=10", "none", "shutdown"]
EXTENSIONS = ["NACCESSPOLICY:SINGLEJOB", "GRES:matlab+2;QOS:high", "ADVRES:r.0", "HOSTLIST:n1,n2"]
SIGNALS = ["USR1", "SIGTERM", "9", "suspend", "resume"]
TIMES = ["1:30:00", "90", "1-12:00:00", "2h30m", "10.5"]
SIZES = ["1gb", "1.5mb", "100", "4kw"]
COUNTS = ["1", "2", "4"]
RESOURCES = {
    "nodes": ["1", "2:ppn=2:fast:gpus=1+n1:ppn=1", "n1+n2", "1:ppn=4"],
    "select": ["2:ncpus=2:mpiprocs=2:mem=1gb:ompthreads=1+1:ngpus=1:host=n1"],
    "place": ["scatter:excl", "pack"],
    "feature": ["fast:big|small"],
    "hostlist": ["n1+n2"],
    "software": ["matlab:2+ansys"],
    "gres": ["gpu:1", "matlab+2"],
    "signal": ["USR1@60"],
    "qos": ["high"],
    "naccesspolicy": ["singlejob"],
    **dict.fromkeys(("ncpus", "procs", "gpus", "nice"), COUNTS),
    **dict.fromkeys(("mem", "pmem", "vmem", "file"), SIZES),
    **dict.fromkeys(("walltime", "cput", "pcput"), TIMES),
}
SCRIPTS = [
    "#!/bin/sh\n#PBS -N a -l nodes=1:ppn=2,walltime=1:00 # why\n#PBS -j oe -m abe -M a@b\ntrue\n",
    "#PBS -v 'A=1,B=\"x, y\"' -o h:/tmp/$PBS_JOBID \\\n -t 1-9%2\r\n#PBS -a 202701021530.10\ntrue",
    "#PBS -W depend=afterok:1,umask=022 -W stagein=a@h:b,c@h:d -W x=QOS:high -p -5 -K 9\ntrue",
    "#PBS -L tasks=2:lprocs=4:memory=1gb:gpus=1 -c enabled -k oe -r n -S /bin/sh -u a@h\ntrue",
    "#PBS -F 'one \"two\"' -J 1-9:2 -q batch@head -W group_list=lab -d . -A x -b 5\ntrue",
]
QMGR = [
    "create queue long queue_type=execution, resources_max.walltime = 72:00:00",
    'set server acl_users += "ann@*.org, ben"; s q a,b@head enabled = t # note\nunset node n1 note',
    "print server \\\n keep_completed",
]
NODES_FILES = ["# rack\nc[08-10]a np=16 ib big\ng1 np = 8 gpus=2 mom_service_port=3\nold:ts\n"]
DUMPS = ["create node n1\nset node n1 note = it's #4, bad; see  this\nset server extra_resc = a\n"]
MOM_CONFIGS = ["$pbsserver h\n$usecp *:/home /home\n$node_check_interval 2,jobstart\n$tmpdir /s\n"]
POLICY_LINES = [
    "FSPOLICY DEDICATEDPS",
    "FSDEPTH 7",
    "FSDECAY 0.8",
    "FSINTERVAL 24:00:00",
    "FSWEIGHT 10",
    "FSUSERWEIGHT 2",
    "QUEUETIMEWEIGHT 1",
    "XFACTORWEIGHT 1.5",
    "XFMINWCLIMIT 1:00",
    "PROCWEIGHT 3",
    "SRNAME[1] old",
    "SRHOSTLIST[1] n[[:digit:]] n2",
    "SRDAYS[1] MON TUE",
    "BACKFILLPOLICY BESTFIT",
    "RESERVATIONDEPTH 3",
    "DEFERTIME 1:00:00",
    "DEFERCOUNT 2",
    "NODEALLOCATIONPOLICY PRIORITY",
    "NODECFG[DEFAULT] PRIORITYF='-2 * LOAD + CPROCS'",
    "USERCFG[DEFAULT] FSTARGET=10+ MAXJOB=2,4 MAXPROC=8 MAXPS=1000 MAXMEM=4096 PRIORITY=5",
    "CLASSCFG[batch] QDEF=high MAXIJOB=9 JOBFLAGS=PREEMPTEE",
    "QOSCFG[high] QFLAGS=PREEMPTOR:IGNMAXJOB QTTARGET=1:00:00 XFTARGET=2",
    "NODECFG[GLOBAL] GRES=matlab:4",
    "NODECFG[n1] MAXJOB=2 MAXLOAD=3.5",
    "PREEMPTPOLICY SUSPEND",
    "SRCFG[day] PERIOD=DAY DAYS=MON,TUE STARTTIME=8:00:00 ENDTIME=17:00:00 TASKCOUNT=1 DEPTH=2",
    "SRCFG[own] PERIOD=INFINITY HOSTLIST=n[12] USERLIST=ann,ben RESOURCES=PROCS:1 MAXTIME=30:00",
]
POLICIES = ["\n".join(POLICY_LINES[first::4]) for first in range(4)]
SWF = ["; MaxProcs: 8\n1 0 5 60 2 -1 -1 2 100 -1 1 3 1 1 1 -1 -1 -1\n2 9 0 9 1 -1 -1 1 -1 -1 1 4 1"]
ACCOUNTING = [
    "01/02/2026 03:04:05;E;7[2].head;user=a group=b queue=q ctime=1 qtime=1 start=50 end=90"
    " exec_host=c1/0-3+c2/0,2 Resource_List.walltime=01:00:00 Resource_List.nodes=2:ppn=2\n"
]

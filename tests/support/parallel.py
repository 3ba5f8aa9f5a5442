"""A two-node job, and a hook, that a test can stop at each step."""

SCRIPT = """echo $PBS_JOBID >> runs
pbsdsh -u sh -c 'setsid sleep 999 > /dev/null 2>&1 &'
touch running; until [ -e gate ]; do sleep 0.05; done; exit 7"""
HOOK = "touch /tmp/in-${0##*/}; while [ -e /tmp/hold-${0##*/} ]; do sleep 0.05; done"

"""Maui's commands: their layouts, flags and errors."""

import re
from xml.etree import ElementTree

from tests.support.scheduling import reason, submit
from tests.support.shell import HOST
from torsion.daemon.own_user import own_account

USER, _, GROUP, _, _ = own_account()
DATE = "Www Mmm dd hh:mm:ss"
SHOWQ = f"""\
ACTIVE JOBS--------------------
JOBNAME            USERNAME      STATE  PROC   REMAINING            STARTTIME

0                  {USER:>8}    Running     3     4:mm:ss  {DATE}

     1 Active Job        3 of    4 Processors Active (75.00%)
                         1 of    1 Nodes Active      (100.00%)

IDLE JOBS----------------------
JOBNAME            USERNAME      STATE  PROC     WCLIMIT            QUEUETIME

1                  {USER:>8}       Idle     4  2:00:mm:ss  {DATE}

1 Idle Job\x20

BLOCKED JOBS----------------
JOBNAME            USERNAME      STATE  PROC     WCLIMIT            QUEUETIME

2                  {USER:>8}       Hold     1    00:mm:ss  {DATE}

Total Jobs: 3   Active Jobs: 1   Idle Jobs: 1   Blocked Jobs: 1
"""
CHECKJOB = f"""

checking job 1

State: Idle
Creds:  user:{USER}  group:{GROUP}  class:batch  qos:DEFAULT
WallTime: 00:mm:ss of 2:00:mm:ss
SubmitTime: {DATE}
  (Time Queued  Total: 00:mm:ss  Eligible: 00:mm:ss)

Total Tasks: 4

Req[0]  TaskCount: 4  Partition: ALL
Network: [NONE]  Memory >= 0  Disk >= 0  Swap >= 0
Opsys: [NONE]  Arch: [NONE]  Features: [NONE]


IWD: [NONE]  Executable:  [NONE]
Bypass: 0  StartCount: 0
PartitionMask: [ALL]
Flags:       RESTARTABLE

Reservation '1' (4:mm:ss -> 2:04:mm:ss  Duration: 2:00:mm:ss)
PE:  4.00  StartPriority:  1000000007
job cannot run in partition DEFAULT ({{}})


"""
SHOWSTART = f"""\
job 1 requires 4 procs for 2:00:mm:ss
Earliest start in          4:mm:ss on {DATE}
Earliest completion in  2:04:mm:ss on {DATE}
Best Partition: DEFAULT

"""
SHOWRES = f"""\
Reservations

ReservationID       Type S       Start         End    Duration    N/P    StartTime

1                    Job I     4:mm:ss  2:04:mm:ss  2:00:mm:ss    1/4    {DATE}

1 reservation located

"""
SHOWBF = f"""\
backfill window (user: '{USER}' group: '{GROUP}' partition: ALL) {DATE}

  1 proc available for       4:mm:ss



"""


def without_times(text):
    """Replaces dates, minutes and seconds with placeholders."""
    text = re.sub(r"\w{3} \w{3} [ \d]\d \d\d:\d\d:\d\d", DATE, text)
    return re.sub(r":\d\d:\d\d(?![:\d])", ":mm:ss", text)


def test_the_layouts_are_mauis_and_agree_with_qstat(site):
    submit(site, 3, "4:30:00")
    wide = submit(site, 4, "48:00:00")
    submit(site, 1, "10:00", "-h")
    site.ok("setspri", "7", wide)
    assert site.states("-t") == "RQH"

    def shown(command):
        return without_times(site.ok(*command.split()))

    assert "Starting" not in shown("showq")
    assert shown("showq") == SHOWQ
    why = without_times(reason(site, wide)).removeprefix("Not Running: ")
    assert (
        why == "it waits for 4 slots to be free; its start is reserved, and is due within 04:mm:ss"
    )
    assert shown("checkjob 1") == CHECKJOB.format(why)
    assert (shown("showstart 1"), shown("showres 1"), shown("showbf")) == (
        SHOWSTART,
        SHOWRES,
        SHOWBF,
    )
    for command, part in (
        (
            "showq -i",
            f"\n{'1':>18}* 1000000007      1.0  - {USER:>9} {GROUP:>8}      4  2:00:mm:ss",
        ),
        ("showq -r", "\n  1 Job        3 of     4 Processors Active (75.00%)\n"),
        ("showq -b", f"\n{'2':>18} {USER:>9} 'Hold'\n"),
        ("checkjob 0", f"\nAllocated Nodes:\n[{HOST}:3]\n"),
        ("showres -n", f"\n{HOST:>20}        Job {'1':>18}       Idle    4     4:mm:ss"),
        (f"checknode {HOST}", "\nClasses:    [batch 1:4]\n"),
        ("diagnose -n", f"\n{HOST:20}  Running   1:4 "),
        ("diagnose -p", f"\n{'1':20} 1000000007*  100.0("),
        ("diagnose -q", f"\njob {'2':20} it has a user hold"),
        ("showbf -d 5:00:00", "\nno procs available\n"),
    ):
        assert part in shown(command)
    assert len(shown("showbf -S").splitlines()) == len(shown("showbf -S -r 2").splitlines()) + 1


def test_holds_are_set_and_released_and_jobs_cancelled(site):
    own, other = submit(site, 1, "10:00", "-h"), submit(site, 1, "10:00", "-h")
    assert site.ok("sethold", "-b", own, other) == "\njob holds adjusted\n"
    site.ok("releasehold", "-u", other)
    assert "it has an operator hold" in reason(site, other)
    site.ok("releasehold", "-a", "ALL")
    assert site.states("-t") == "HR"
    site.ok("releasehold", own)
    assert site.ok("canceljob", "1") == "\n\njob '1' cancelled\n\n"
    assert site.states("-t") == "RC"


def test_each_mistake_gets_its_error_and_exit_code(site):
    unknown = site.run("checkjob", "99")
    assert unknown.stderr == "ERROR:    'checkjob' failed\nERROR:  cannot locate job '99'\n\n"
    for command, code, cause in (
        ("showstart 99", 1, "ERROR:    cannot locate job '99'"),
        ("canceljob 99", 1, "cannot locate job '99'"),
        ("setspri 5 99", 1, "cannot locate job '99'"),
        ("checknode far", 1, "cannot locate node 'far'"),
        ("showbf -c far", 1, "cannot locate queue 'far'"),
        ("releaseres far", 1, "cannot locate reservation 'far'"),
        ("setres far", 1, "no node matches 'far'"),
        ("setres TASKS==2", 1, "no room for 2 tasks on 1 node"),
        ("setres -s +100 -e +50 ALL", 1, "it would end before it starts"),
        ("setres -u , ALL", 2, "the list is empty"),
        ("showq -w colour=red", 2, "give user, group, acct, class or qos"),
        ("showq -r -i", 2, "do not go together"),
        ("setres -s 2020-01-01 -d INFINITY ALL", 0, "its start has passed"),
        ("showres SYSTEM far", 1, "cannot locate reservation 'far'"),
    ):
        result = site.run(*command.split())
        assert (result.returncode, cause in result.stderr) == (code, True), result


def test_xml_has_what_moabs_clients_read(site):
    def sections(*words):
        root = ElementTree.fromstring(site.ok("showq", *words))
        assert all(int(queue.get("count")) == len(queue) for queue in root.iter("queue"))
        return {
            queue.get("option"): [(job.get("JobID"), job.get("State")) for job in queue]
            for queue in root.iter("queue")
        }

    site.finished(site.qsub("exit 3"))
    running = submit(site, 3, "10:00", "-N", "a&b", "-A", "lab")
    submit(site, 4)
    submit(site, 1, "10:00", "-h")
    site.ok("qdel", submit(site, 1, "10:00", "-h"))
    assert site.states("-t") == "CRQHC"
    # Nextflow's and TARDIS's command lines.
    everything = {
        "active": [("1", "Running")],
        "eligible": [("2", "Idle")],
        "blocked": [("3", "UserHold")],
    }
    assert sections("--xml", "-w", f"user={USER}") == everything
    assert sections("-c", "--xml") == {"completed": [("0", "Completed"), ("4", "Removed")]}
    assert sections("--format=xml", "--blocking", "-i") == {"eligible": [("2", "Idle")]}
    assert sections("--xml", "-w", "acct=lab,class=batch")["eligible"] == []
    assert not any(sections("--xml", "-u", "nobody").values())

    text = site.ok("showq", "--xml")
    assert len(re.findall(r"<job\s.*?</job>", text)) == 3  # As CBRAIN splits it.
    root = ElementTree.fromstring(text)
    counts = {"LocalAllocProcs": "3", "LocalIdleProcs": "1", "LocalUpProcs": "4"}
    assert root.find("cluster").attrib.items() >= counts.items()
    facts = {"DRMJID": running, "JobName": "a&b", "MasterHost": HOST, "ReqAWDuration": "600"}
    assert root.find("queue/job").attrib.items() >= (facts | {"ReqProcs": "3"}).items()

    checked = site.run("checkjob", "--xml", "0", "1", "99")
    ended, active = ElementTree.fromstring(checked.stdout)
    assert (checked.returncode, ended.get("CompletionCode")) == (1, "3")
    assert active.find("req").get("AllocNodeList") == f"{HOST}:3"
    assert re.search(r"\n0 +\S+ +Completed +3 +1 ", site.ok("showq", "-c"))


def test_mauis_other_flags_mean_what_they_did(site):
    site.ok("changeparam", f"NODECFG[{HOST}]", "PARTITION=fast")
    assert "4 procs available" in site.ok("showbf", "-p", "fast", "-c", "ALL", "-M", "1")
    assert "no procs available" in site.ok("showbf", "-p", "DEFAULT")
    assert "no procs available" in site.ok("showbf", "-M", "99999999")
    assert "cannot locate partition 'slow'" in site.run("showq", "-p", "slow").stderr

    made = site.run("setres", "-q", "batch", "-Q", "hi", "-t", "1", "-p", "fast", "-d", "20:00")
    assert "for hours and minutes write 20:00:00" in made.stderr
    assert "ACL: CLASS==batch QOS==hi\n" in site.ok("showres", "-v", "-r")
    submit(site)
    held = submit(site, 4)
    assert site.states("-t") == "RQ"
    assert "Active Jobs: 1" in site.ok("showq", "-p", "fast")
    assert "Active Jobs: 0" in site.ok("showq", "-p", "DEFAULT")
    site.ok("sethold", "-a", held)
    assert set(re.search(r"Holds:(.*)", site.ok("checkjob", held))[1].split()) == {
        "User",
        "System",
        "Batch",
    }

"""Reading SWF logs and TORQUE's accounting records."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torsion.simulator.workload_logs import WorkloadLog, read_accounting, read_swf


def swf(submit=0, run=50, used=2, asked=4, limit=100):
    return f"1 {submit} 0 {run} {used} -1 -1 {asked} {limit} -1 1 7 8 -1 9 -1 -1 -1\n"


def ended(**changes):
    fields = {"user": "ada", "group": "lab", "queue": "long", "qtime": 900, "etime": 1000}
    fields |= {"start": 1100, "end": 1150, "exec_host": "n1/0-1+n2/2,3"}
    fields |= {"Resource_List.nodes": "2:ppn=2:fast", "Resource_List.walltime": "00:01:40"}
    words = (f"{name}={value}" for name, value in (fields | changes).items() if value)
    return f"01/01/1970 00:19:10;E;1.head;{' '.join(words)}\n"


def summary(log: WorkloadLog):
    return [
        (
            job.submitted_at,
            job.run_s,
            job.request_group.request.slots,
            job.request_group.request.walltime_s,
        )
        for job in log.jobs
    ]


def test_a_workload_log_is_cleaned_as_the_literature_does():
    header = ["; MaxNodes: 4\n", ";MaxProcs: 16\n", "; UnixStartTime: 1000\n", "\n"]
    log = read_swf([*header, swf(), swf(5, 500, asked=-1), swf(run=0), swf(limit=-1)])
    assert summary(log) == [(1000, 50, 4, 100), (1005, 100, 2, 100)]
    request_group = log.jobs[0].request_group
    assert (log.slots, request_group.user, request_group.group, request_group.queue) == (
        16,
        "7",
        "8",
        "9",
    )
    assert sorted(log.dropped.values()) == [1, 1]


def test_in_a_log_with_no_requested_times_jobs_ask_for_their_runtimes():
    log = read_swf([swf(limit=-1)])
    assert (summary(log), log.exact_walltimes) == ([(0, 50, 4, 50)], True)


@pytest.mark.parametrize("line", ["1 2 3", "job,submit", swf(run="nan"), swf(submit="1e30")])
def test_a_line_that_is_not_a_job_is_named(line):
    with pytest.raises(ValueError, match=r"^line 2 "):
        read_swf([swf(), line])


def test_accounting_gives_jobs_and_the_nodes_that_they_ran_on():
    others = ["01/01/1970 00:15:00;Q;1.head;queue=long\n", "ue=long\n", ended(start="")]
    log = read_accounting([*others, ended()])
    assert (summary(log), log.nodes) == ([(1000, 50, 4, 100)], {"n1": 2, "n2": 4})
    assert [
        (chunk.count, chunk.slots, chunk.names)
        for chunk in log.jobs[0].request_group.request.chunks
    ] == [(2, 2, ())]
    assert log.dropped.total() == 2


@pytest.mark.parametrize("hosts", ["n1/0+n1/1+n1/2", "n1/0-2", "n1/0*3", "n1/0,1-2"])
def test_a_job_is_as_large_as_what_it_got(hosts):
    log = read_accounting([ended(exec_host=hosts, **{"Resource_List.walltime": ""})])
    assert (summary(log), log.nodes) == ([(1000, 50, 3, 0)], {"n1": 3})


@given(
    st.sampled_from([swf(), ended()]), st.integers(0, 200), st.integers(0, 9), st.text(max_size=5)
)
def test_damage_anywhere_is_skipped_or_named(line, at, length, text):
    damaged = [line[:at] + text + line[at + length :]]
    read_accounting(damaged)
    with suppress(ValueError):
        read_swf(damaged)

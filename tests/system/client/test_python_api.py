"""The Python API against real daemons."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pytest

import torsion
from tests.support.shell import HOST
from torsion import JobRequest


@pytest.fixture
def client(cluster, monkeypatch):
    monkeypatch.chdir(cluster.work)
    with torsion.Client(cluster.home) as connected:
        yield connected


def test_the_manuals_example_runs(cluster):
    manual = (Path(__file__).parents[3] / "docs/reference/python-api.md").read_text()
    example = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    assert cluster.ok(sys.executable, "-c", example).splitlines() == [
        "hello, world",
        "100 succeeded",
    ]


def test_a_job_is_submitted_held_released_followed_and_deleted(cluster, client, monkeypatch):
    monkeypatch.setenv("LATE", "set late")
    events = client.events()
    script = '#PBS -N ignored -A physics\necho "$WORDS" $LATE $PWD; exit 3'
    fields = {"variables": {"WORDS": "a, 'b'=c"}, "resources": {"walltime": 60}, "work_dir": "."}
    job_id = client.submit(script, name="mine", hold=True, options=["-V"], **fields)
    job = client.job(job_id)
    assert (job.name, job.account, job.state, job.walltime_limit_s) == (
        "mine",
        "physics",
        "held",
        60,
    )
    with pytest.raises(TimeoutError, match="still held"):
        client.wait(job_id, 0.05)
    client.release(job_id)
    assert (client.wait(job_id).exit_status, client.job("0").nodes) == (3, [HOST])
    assert b"".join(client.output(job_id)).decode() == f"a, 'b'=c set late {cluster.work}\n"

    cluster.kill("pbs_server")
    cluster.up()
    later = client.submit("true", options=["-a", "209901010000"])
    client.hold(later)
    assert [job.id for job in client.jobs(states=["held"])] == [later]
    with pytest.raises(torsion.PbsError, match="Unknown Job Id") as refused:
        client.delete("99", later)
    assert refused.value.code == 153 and client.job(later).state == "complete"
    seen = list(islice((event for event in events if event.kind != "noted"), 5))
    assert [event.kind for event in seen] == ["queued", "started", "ended", "queued", "deleted"]
    assert seen[2].exit_status == 3
    assert next(client.events(after=seen[1].sequence, job_id=job_id)) == seen[2]


def test_searches_and_history_step_over_gaps_in_the_numbering(cluster, client):
    ids = []
    for number in (0, 10**9, 10**11):
        cluster.ok("qmgr", "-c", f"set server next_job_number = {number}")
        ids.append(client.wait(client.submit("true")).id)
    cluster.ok("qmgr", "-c", f"set server next_job_number = {10**12}")
    found, cursor = client.search()
    assert ([job.id for job in reversed(found)], cursor) == (ids, None)
    assert [job.id for job in client.history()] == ids


def test_thousands_are_submitted_in_one_call_and_found_again(cluster, client):
    def requests():
        return (
            JobRequest(f"echo {number}", name=f"Part-{number // 100}", hold=True)
            for number in range(3000)
        )

    ids = client.submit_many(requests(), key="sweep")
    assert (
        ids == [f"{number}.{HOST}" for number in range(3000)] == [job.id for job in client.jobs()]
    )
    cluster.kill("pbs_server")
    cluster.up()
    assert client.submit_many(requests(), key="sweep") == ids
    page, cursor = client.search("part-17", limit=60)
    rest, end = client.search("part-17", cursor=cursor)
    assert ([job.id for job in page + rest], end) == (ids[1799:1699:-1], None)
    assert [job.id for job in client.search("12", limit=2)[0]] == [ids[12], ids[1299]]
    assert client.search(user="batch")[0] == client.search(states=["running"])[0] == []
    assert client.summary().queues[0].held == 3000
    with ThreadPoolExecutor(4) as threads:
        assert [job.id for job in threads.map(client.job, ids[:200])] == ids[:200]
    client.release(ids[1234])
    assert b"".join(client.output(ids[1234], follow=True)) == b"1234\n"


def test_refusals_name_their_job_and_lose_no_other(cluster, client):
    bad = (JobRequest("true", queue="nope"), JobRequest(""), JobRequest("true", options=["-I"]))
    with pytest.raises(
        torsion.SubmitError, match="3 of 5 jobs were refused; at index 1"
    ) as refused:
        client.submit_many([JobRequest("true"), *bad, JobRequest("true", array="1-3")])
    first, *errors, array = refused.value.results
    assert [error.code for error in errors] == [172, 1, 2]
    assert [job.succeeded for job in client.wait_all([first, array])] == [True, True]
    assert [element.name for element in client.elements(array, first=2)] == ["STDIN-2", "STDIN-3"]
    assert [job.id for job in client.search(array.replace("[]", "[2]"))[0]] == [array]
    with pytest.raises(torsion.PbsError, match="line 2 of the script"):
        client.submit("#!/bin/sh\n#PBS -l walltime=soon")
    odd = (
        JobRequest("true", options=["-A"], hold=True),
        JobRequest(Path("job.sh")),
        JobRequest("true", array=range(3)),
        "true",
        JobRequest("exit $N", variables={"N": 3}, options=["-p", 5]),
    )
    *refused, taken = (attempt.result for attempt in client.try_to_submit(odd))
    assert [error.code for error in refused] == [2] * 4 and client.wait(taken).exit_status == 3
    with pytest.warns(torsion.SubmitWarning, match="DOS"):
        client.submit("true\r\n")
    assert [job.id for job in client.wait_all(first)] == [first]
    with pytest.raises(torsion.PbsError, match=r"such as \d+\[7\]"):
        client.read(client.submit("true", array="7-8", hold=True))
    for call in (
        lambda: client.job("batch"),
        lambda: client.jobs(states=["R"]),
        lambda: client.history(queue="0"),
    ):
        with pytest.raises(torsion.PbsError):
            call()

    (program := cluster.work / "filter").write_text("#!/bin/sh\necho '#PBS -A site'; cat\n")
    program.chmod(0o755)
    cluster.qmgr(f"set server submit_filter = {program}")
    ids = client.submit_many([JobRequest("true")] * 2)
    assert [client.job(job_id).account for job_id in ids] == ["site"] * 2
    cluster.ok("torsion", "down")
    with pytest.raises(torsion.Unreachable, match="torsion up"):
        torsion.Client(cluster.home, patience_s=0).nodes()


def test_a_sweep_is_run_looked_into_and_rerun(cluster, client):
    command = ["sh", "-c", "echo {word} {n}; test {n} = 1"]
    fields = {"rows": [{"word": "a b"}, {"word": Path("c")}], "params": {"n": range(1, 3)}}
    array = client.run(command, key="once", **fields)
    assert client.run(command, key="once", **fields) == array
    assert client.wait("last").elements.failed == 2
    assert b"".join(client.output(array, failed=True, prefix=True)) == b"[2] a b 2\n[4] c 2\n"
    assert [(group.count, group.indices) for group in client.why(array).failures] == [(2, "2,4")]
    again = client.wait(client.rerun(array, failed=True, resources={"retries": 1})).id
    results = [(job.row, job.retries) for job in client.history(job_id=again)]
    assert results == [({"word": "a b", "n": "2"}, 1), ({"word": "c", "n": "2"}, 1)]
    assert client.show(array).reruns == [again]
    assert client.job(client.run(command, resume=True, **fields)).elements.skipped == 2
    with pytest.raises(torsion.PbsError, match="must be a list"):
        client.run("ls -l")

"""A record that cannot be read harms at most its own job, and doctor reports it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.rig import Rig, submission
from torsion.pbs import exit_status
from torsion.protocol.requests import Alter, Delete, Hold, Reserve
from torsion.rules.events import Caller, ScriptUnreadable, SendOrder
from torsion.rules.explain import damage_findings
from torsion.store.interface import StoreDamaged

ROOT = Caller("root", 0, "root", "head", manager=True, operator=True)


def cut_short(rig, table, where, column="record"):
    """Removes the last three bytes of the records in some rows."""
    shorter = f"substr({column}, 1, length({column}) - 3)"
    rig.store._commit([(f"UPDATE {table} SET {column} = {shorter} WHERE {where}", ())])


def findings(rig):
    found = damage_findings.findings(rig.cluster, ROOT)
    return [f"{finding.subject}: {finding.cause}" for finding in found]


def refusal_of(rig, request):
    rig.send(request)
    (reply,) = rig.commit()
    return reply.problems[0].cause


def test_a_waiting_job_is_set_aside_and_the_others_run():
    rig = Rig([1])
    for depend in (None, None, "afterok:1", None):
        rig.submit("low", depend=depend)
    original = rig.store._rows("SELECT record FROM jobs WHERE number = 1")[0][0]
    cut_short(rig, "jobs", "number = 1")
    for _ in range(2):
        rig.restart()
        assert rig.states() == "RHHQ"
        (finding,) = findings(rig)
        assert finding.startswith("job 1.head: it is set aside because its record in the store")
    assert rig.cluster.damage["job 1"].original == original[:-3]
    assert rig.store.job(1).request_group.user == "ada" and rig.store.job(1).set_aside
    rig.end(0)
    assert rig.states() == "CHHR"
    assert "can only be deleted" in refusal_of(rig, Hold(["1"], "s", release=True))
    assert "can only be deleted" in refusal_of(rig, Alter(["1"], holds="n"))
    rig.ask(Delete(["1"]))
    assert rig.states() == "CCCR"


def test_jobs_whose_rows_are_gone_are_found_by_their_submissions():
    rig = Rig([1])
    for depend in (None, None, None, "afterok:2"):
        rig.submit("low", depend=depend)
    rig.end(0, status=3)
    rig.store._commit([("DELETE FROM jobs WHERE number < 3", ())])
    rig.restart()
    assert rig.states() == "CRHH" and rig.store.job(0).outcome.exit_status == 3
    running, waiting, _ = damage_findings.findings(rig.cluster, ROOT)
    assert running.remedy.startswith("let it finish") and "qdel" in waiting.remedy
    assert rig.store.job(2).request_group.queue == "low"


@pytest.mark.parametrize("table", ["jobs", "runs", "specs"])
def test_no_changed_bit_in_a_jobs_records_goes_unnoticed(table):
    rig = Rig([1])
    rig.submit("low")
    ((record,),) = rig.store._rows(f"SELECT record FROM {table}")
    for bit in range(8 * len(record)):
        changed = (int.from_bytes(record) ^ 1 << bit).to_bytes(len(record))
        rig.store._commit([(f"UPDATE {table} SET record = ?", (changed,))])
        rig.store.jobs([0])
        rig.store.last_run(0, None)
        assert rig.store.take_damage(), bit


def test_a_running_job_keeps_its_true_result():
    rig = Rig([1])
    rig.submit("low")
    cut_short(rig, "jobs", "number = 0")
    rig.restart()
    assert rig.states() == "R" and not rig.stopping
    rig.end(0, status=7)
    assert rig.store.job(0).outcome.exit_status == 7


def test_an_array_keeps_what_has_run_and_starts_no_more():
    rig = Rig([2])
    rig.submit("low", array="1-19:2")
    rig.end(0, 1)
    rig.end(0, 3, status=5)
    cut_short(rig, "jobs", "number = 0")
    rig.restart()
    array = rig.cluster.jobs[0].array
    assert (array.running, array.succeeded, array.failure) == (2, 1, (3, 5))
    rig.end(0, 5)
    rig.end(0, 7)
    assert list(array.indices(0, array.waiting)) == list(range(9, 20, 2)) and not array.running
    rig.ask(Delete(["0[]"]))
    assert not rig.cluster.jobs


def test_an_array_that_has_lost_a_block_of_its_ranges_is_set_aside():
    rig = Rig([])
    rig.submit("low", array=",".join(str(index * index) for index in range(500)))
    kind, name = rig.store.array_block_names()[0]
    rig.store._commit([("DELETE FROM objects WHERE kind = ? AND name = ?", (kind, name))])
    rig.restart()
    assert "ranges of its elements are missing" in findings(rig)[0]
    assert len(rig.store.job(0).array.every) == 500


@pytest.mark.parametrize("array", [None, "1-2"])
@pytest.mark.parametrize("is_missing", [False, True])
def test_a_run_that_cannot_be_read_ends_as_lost_and_is_killed(array, is_missing):
    rig = Rig([3])
    rig.submit("low", array=array, rerunnable=False)
    rig.submit("low")
    if is_missing:
        rig.store._commit([("DELETE FROM runs WHERE number = 0 AND attempt = 1", ())])
    else:
        cut_short(rig, "runs", "number = 0 AND attempt = 1")
    rig.restart()
    assert [(run.number, run.attempt) for run in rig.stopping] == [(0, 1)]
    if array:
        rig.end(0, 2)
    assert rig.states() == "CR"
    assert rig.store.job(0).outcome.exit_status == exit_status.LOST


@pytest.mark.parametrize("tables", [["runs"], ["runs", "history"]])
def test_a_missing_run_costs_its_own_element_and_no_other(tables):
    rig = Rig([2])
    rig.submit("low", array="1-3")
    rig.store._commit([(f"DELETE FROM {table} WHERE element = 2", ()) for table in tables])
    rig.restart()
    assert rig.cluster.jobs[0].array.failure == (2, exit_status.LOST)
    assert rig.cluster.live_run(0, 1)


def test_an_element_whose_run_is_missing_is_not_confused_with_a_finished_one():
    rig = Rig([2])
    rig.submit("low", array="1-4")
    rig.end(0, 1)
    rig.store._commit([("DELETE FROM runs WHERE element < 3", ())])
    rig.restart()
    assert rig.cluster.jobs[0].array.failure == (2, exit_status.LOST)
    assert rig.store.last_run(0, 2).outcome.exit_status == exit_status.LOST


def test_a_finished_job_is_still_listed_with_its_result():
    rig = Rig([1])
    rig.submit("low")
    rig.end(0, status=3)
    cut_short(rig, "jobs", "number = 0")
    (listed,) = rig.store.listed_jobs(0, 0, 9)
    assert (listed.name, listed.job.state, listed.job.outcome.exit_status) == ("job", "C", 3)
    rig.wait(1)
    assert "the stored record of job 0 cannot be read" in findings(rig)[0]


def test_a_job_whose_submission_is_lost_is_held_and_cannot_be_altered():
    rig = Rig([])
    rig.submit("low")
    cut_short(rig, "specs", "number = 0")
    rig.restart()
    assert "submission is damaged" in refusal_of(rig, Alter(["0"], "renamed"))
    rig.wait(1)
    assert rig.states() == "H" and "submission is damaged" in findings(rig)[0]


def test_a_script_with_changed_bytes_is_never_run_and_submitting_it_again_repairs_it():
    rig = Rig([1])
    rig.send(submission("low"))
    rig.engine.close_batch(rig.now)()
    (start,) = (
        effect.order for effect in rig.engine.finish_commit() if isinstance(effect, SendOrder)
    )
    rig.store._commit([("UPDATE contents SET content = ? WHERE content = ?", (b"tru\0", b"true"))])
    with pytest.raises(StoreDamaged, match="does not match its checksum") as damage:
        rig.engine.body(0)
    rig.engine.apply(ScriptUnreadable("n1", start.run, str(damage.value)), rig.now)
    rig.submit("low")
    assert rig.states() == "HR" and rig.cluster.jobs[0].starts == 0
    rig.ask(Hold(["0"], "s", release=True))
    rig.end(1)
    assert rig.states() == "RC" and rig.engine.body(0).script == b"true"


def test_damaged_settings_are_replaced_by_ones_that_let_no_job_start():
    rig = Rig([1, 1], "BACKFILLPOLICY NONE")
    rig.ask(Reserve(["n2"], "later", start=int(rig.now.wall) + 10**5, duration_s=60))
    rig.submit("low")
    cut_short(rig, "objects", "name IN ('n1', 'mid') OR kind IN ('reservation', 'configuration')")
    for _ in range(2):
        rig.restart()
        cluster = rig.cluster
        assert len(findings(rig)) == 4 and not cluster.scheduler.settings.reservations
        assert cluster.nodes["n1"].record.offline and not cluster.server.scheduling
        assert not cluster.queues["mid"].enabled and not cluster.queues["mid"].started
    assert not rig.store.load().unreadable
    rig.end(0)
    assert rig.store.job(0).outcome.exit_status == 0


def test_the_server_does_not_start_without_its_own_record():
    rig = Rig([])
    cut_short(rig, "objects", "kind = 'server'")
    with pytest.raises(StoreDamaged, match="the server's own record cannot be read"):
        rig.restart()


@settings(max_examples=60, deadline=None)
@given(
    st.sampled_from(["jobs", "runs", "specs"]), st.integers(0, 3), st.binary(max_size=8), st.data()
)
def test_whatever_garbles_one_jobs_record_the_next_job_runs(table, number, noise, data):
    rig = Rig([3])
    for fields in ({}, {"array": "1-3"}, {"depend": "afterany:0"}, {"held": True}):
        rig.submit("low", **fields)
    for (record,) in rig.store._rows(f"SELECT record FROM {table} WHERE number = ?", number)[:1]:
        kept = data.draw(st.integers(0, len(record) - 9))
        query = f"UPDATE {table} SET record = ? WHERE record = ?"
        rig.store._commit([(query, (record[:kept] + noise, record))])
    rig.restart()
    assert len(rig.store.listed_jobs(0, 0, 9)) == 4
    rig.ask(Delete([], everything=True, all_users=True))
    for run_id in rig.stopping.keys() - rig.cluster.runs.stopping.keys():
        del rig.stopping[run_id]
        del rig.node_runs["n1"][run_id]
    rig.settle()
    assert rig.states(rig.submit("low")) == "R" and len(rig.cluster.jobs) == 1

"""Tests of the engine with a real store, on both SQLite and PostgreSQL."""

import asyncio
import sqlite3
from contextlib import closing
from itertools import count

import pytest

from torsion.model.job import JobState
from torsion.model.states import InvalidTransition, set_state
from torsion.protocol.requests import Alter, Delete, Manage, Submit, SubmitMany
from torsion.rules.events import Caller, Now, SendReply
from torsion.server.commit.engine import Engine, create_cluster
from torsion.server.commit.pipeline import Pipeline
from torsion.state_directory import StateDirectory
from torsion.store.interface import SearchFilter, StoreError
from torsion.store.location import PostgresLocation, opened
from torsion.store.sqlite import IN_MEMORY, SqliteStore

NOW = Now(1_800_000_000, 0)
ALICE = Caller("alice", 1000, "alice", "head", manager=True)
request_ids = (b"%d" % number for number in count())


@pytest.fixture(params=["sqlite", "postgresql"])
def engine(request, tmp_path):
    (tmp_path / "server_priv").mkdir()
    location = None
    if request.param == "postgresql":
        location = PostgresLocation(request.getfixturevalue("postgres").new_database())
    with opened(StateDirectory(str(tmp_path)), location, to_change=True) as store:
        create_cluster(store, "head", "0")
        yield Engine(store, store.load(), NOW)


def commit(engine, *requests):
    """Makes the requests, commits until no work is left, and returns the replies."""
    for request in requests:
        engine.take_request(0, ALICE, next(request_ids), request, NOW)
    effects = []
    while True:
        if write := engine.close_batch(NOW):
            write()
        effects += engine.finish_commit()
        if not engine.has_work_left:
            return [effect.reply for effect in effects if isinstance(effect, SendReply)]


def submission(**fields):
    return Submit(b"true", "job", b"/work", **fields)


@pytest.mark.parametrize("size", [1, 16, 17, 345])
def test_a_batch_of_any_size_is_stored_whole(engine, size):
    commit(engine, *[submission()] * size)
    assert [job.number for job in engine.store.load().jobs] == list(range(size))
    assert len(engine.store.history(0, 1000)) == size


@pytest.mark.parametrize(
    "fields", [{}, {"output_path": b"/logs/", "error_path": b"/e"}, {"held": True, "join": "eo"}]
)
def test_jobs_in_one_request_are_stored_as_if_each_were_submitted_alone(engine, fields):
    requests = [
        Manage("set", "queue", ["batch"], [("max_queuable", "=", "3")]),
        *(
            Submit(
                b"echo %d" % number,
                name,
                b"/work",
                variables={b"N": b"%d" % (number // 2)},
                **fields,
            )
            for number, name in enumerate(["a", "a", "not valid", "b", "surplus"])
        ),
    ]
    with closing(SqliteStore(":memory:")) as store:
        create_cluster(store, "head", "0")
        alone = Engine(store, store.load(), NOW)
        assert (
            commit(engine, requests[0], SubmitMany(requests[1:]))[1].jobs
            == commit(alone, *requests)[1:]
        )
        assert (
            engine.store.jobs(range(9)) == store.jobs(range(9)) and len(store.jobs(range(9))) == 3
        )
        assert list(map(engine.body, range(3))) == list(map(alone.body, range(3)))


def test_a_failure_runs_down_a_chain_of_thousands(engine):
    commit(
        engine, submission(), *(submission(depend=f"afterok:{number}") for number in range(3000))
    )
    commit(engine, Delete(["0"]))
    assert not engine.cluster.jobs
    assert "dependency on job 2999" in engine.store.job(3000).outcome.comment


def test_a_complete_job_stays_complete(engine):
    commit(engine, submission(), Delete(["0"]))
    with pytest.raises(InvalidTransition):
        set_state(engine.store.job(0), JobState.QUEUED)


def test_a_store_from_a_newer_version_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "new.db")) as database:
        database.execute("PRAGMA user_version = 999")
    with pytest.raises(StoreError, match="format 999, from a newer Torsion"):
        SqliteStore(str(tmp_path / "new.db"))


def row_counts(engine):
    tables = ("jobs", "specs", "contents", "runs", "history")
    return [engine.store._rows(f"SELECT count(*) FROM {table}")[0][0] for table in tables]


def prune(engine, accounted_through):
    later = Now(NOW.wall + 91 * 24 * 3600, 0)
    while True:
        engine.prune(later, accounted_through)
        pruning = engine.cluster.changes.pruning
        engine.close_batch(later)()
        engine.finish_commit()
        if not engine.store.has_more_to_prune(pruning):
            return


def test_old_jobs_are_pruned_once_accounted_and_shared_contents_stay(engine):
    scripts = [Submit(b"echo %d" % number, "job", b"/work") for number in range(1200)]
    commit(engine, *scripts, scripts[0], Delete([str(number) for number in range(1200)]))
    before = row_counts(engine)
    last = engine.store.history(0, 10_000)[-1][0]
    prune(engine, 0)
    assert row_counts(engine) == before
    prune(engine, last)
    assert row_counts(engine) == [1, 1, 2, 0, 1]
    assert engine.store.first_totals_key(0) is None
    assert engine.body(1200).script == b"echo 0"
    commit(engine, submission())
    assert engine.store.history(last, 10)


def test_an_altered_job_is_never_served_from_a_stale_cache(engine):
    commit(engine, submission())
    assert engine.spec(0).name == "job"
    commit(engine, Alter(["0"], "first"), Alter(["0"], priority=1))
    assert (engine.spec(0).name, engine.store.job(0).request_group.priority) == ("first", 1)


def test_every_query_gives_the_same_on_a_copy_in_sqlite(engine, tmp_path):
    named = Submit(b"true", "\u00c9tude-X", b"/work", mail_points="a", held=True)
    commit(engine, submission(), submission(array="1-3"), named, Delete(["0"]))

    def answers(store):
        with store.one_moment():
            return [
                store.listed_jobs(0, 0, 9),
                store.remembered_jobs(1, 0, 9),
                store.ended_jobs(0, 9, 0, 9),
                sorted(store.count_states(0, 9), key=lambda row: row.highest_number),
                store.totals_from((0, 0), 2**33, 9),
                store.totals_by_period(0),
                store.first_totals_key(0),
                store.search(SearchFilter(outcomes=["deleted"], ended_after=1), 0, 9, 9),
                store.history_of(0, None, 0, 9),
                store.history_of(1, 2, 0, 9),
                store.jobs([0, 2]),
                store.specs([1]),
                store.last_sequence(),
                store.server(),
                store.number_from(1),
                store.number_up_to(1),
                store.search(
                    SearchFilter("\u00e9tude-x", "x", "n1", "HQ", "alice", "batch"), 0, 9, 9
                ),
            ]

    with closing(SqliteStore(str(tmp_path / "copy.db"))) as copy:
        copy.fill(engine.store)
        assert answers(copy) == answers(engine.store) and all(answers(copy))


def test_a_request_that_comes_as_the_server_stops_is_not_taken():
    async def stop_and_run_step(store):
        pipeline = Pipeline(store)
        running = asyncio.create_task(pipeline.run(list, list))
        await asyncio.sleep(0)
        running.cancel()
        await asyncio.wait([running])
        return pipeline.run_step(lambda engine, now: None)

    with closing(SqliteStore(IN_MEMORY)) as store:
        create_cluster(store, "head", "0")
        assert not asyncio.run(stop_and_run_step(store))

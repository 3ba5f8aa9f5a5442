import sqlite3
from contextlib import closing
from itertools import count

import pytest

from torsion.cluster.events import Answer, Caller, Now
from torsion.model.job import JobState
from torsion.model.transitions import InvalidTransition, set_state
from torsion.server.engine import Engine, found_cluster
from torsion.store.interface import StoreError
from torsion.store.sqlite import SqliteStore
from torsion.wire.requests import Delete, Submit

NOW = Now(1_800_000_000, 0)
ALICE = Caller("alice", 1000, "alice", "head", manager=True)
request_ids = (b"%d" % number for number in count())


@pytest.fixture
def engine(tmp_path):
    with closing(SqliteStore(str(tmp_path / "store.db"))) as store:
        found_cluster(store, "head", "0")
        yield Engine(store, store.load(), NOW)


def commit(engine, *requests):
    for request in requests:
        engine.ask(0, ALICE, next(request_ids), request, NOW)
    engine.close_batch(NOW)()
    return [effect.reply for effect in engine.committed() if isinstance(effect, Answer)]


def submission(**fields):
    return Submit(b"true", "job", b"/work", **fields)


@pytest.mark.parametrize("size", [1, 16, 17, 345])
def test_a_batch_of_any_size_is_stored_whole(engine, size):
    commit(engine, *[submission()] * size)
    assert [job.number for job in engine.store.load().jobs] == list(range(size))
    assert len(engine.store.history(0, 1000)) == size


def test_a_failure_runs_down_a_chain_of_thousands(engine):
    commit(engine, submission(), *(submission(depend=f"afterok:{it}") for it in range(3000)))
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

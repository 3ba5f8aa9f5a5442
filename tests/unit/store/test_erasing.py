"""What a purge, a pruning or a qalter takes out of a store must leave its files too."""

import random
import re
import time
from contextlib import closing
from hashlib import sha256

import pytest

from torsion.model.changes import Changes, Pruning
from torsion.model.job import Job, JobSpec, JobState, Outcome
from torsion.model.resource_request import RequestGroup, ResourceRequest
from torsion.state_directory import StateDirectory
from torsion.store import replaced_stores
from torsion.store.erasing import erase_purged
from torsion.store.location import PostgresLocation, opened
from torsion.store.sqlite import SqliteStore


@pytest.fixture(autouse=True)
def rewriting_without_rest(monkeypatch):
    monkeypatch.setattr("torsion.store.sqlite._REST_PER_REWRITE", 0)


def submit(changes, number, variables, output=b"/out"):
    script = b"echo script-%d-" % number
    digests = [sha256(content).digest() for content in (script, variables)]
    changes.contents.update(zip(digests, (script, variables), strict=True))
    typed = f"-v TYPED=typed-{number}-"
    changes.specs[number] = JobSpec(
        "job", "ann", 1, "head", b"/", output, b"/err", {}, *digests, 0o77, submit_args=typed
    )
    changes.jobs[number] = Job(
        number, RequestGroup("ann", "ann", "", "batch", ResourceRequest()), 0, 0
    )
    return changes


def end(changes, number, *, purged, at=0.0):
    shape, outcome = RequestGroup("ann", "ann", "", "batch", ResourceRequest()), Outcome(at, 0)
    job = Job(number, shape, 0, at, JobState.COMPLETE, outcome=outcome, purged=purged)
    changes.jobs[number] = job
    return changes


def commit(store, changes):
    erase_purged(store, changes)
    store.prepare(changes)()


def contents(store):
    return {content for rows in store.dump("contents") for _, content in rows}


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request, tmp_path):
    (tmp_path / "server_priv").mkdir()
    on_postgres = request.param == "postgresql"
    location = (
        PostgresLocation(request.getfixturevalue("postgres").new_database())
        if on_postgres
        else None
    )
    with opened(StateDirectory(str(tmp_path)), location, to_change=True) as made:
        yield made


def test_shared_variables_go_with_the_last_job_that_uses_them(store):
    for number in range(3):
        commit(store, submit(Changes(), number, b"KEY=shared\0"))
    commit(store, end(end(Changes(), 0, purged=True), 1, purged=True))
    assert contents(store) == {b"", b"echo script-2-", b"KEY=shared\0"}
    commit(store, submit(end(Changes(), 2, purged=True), 3, b"KEY=shared\0"))
    assert contents(store) == {b"", b"echo script-3-", b"KEY=shared\0"}
    commit(store, end(Changes(), 3, purged=True))
    assert contents(store) == {b""} and store.spec(3).submit_args == ""


def test_replaced_variables_go_and_so_do_those_of_a_job_purged_as_it_came(store):
    commit(store, submit(Changes(), 0, b"KEY=first\0"))
    commit(store, submit(Changes(), 0, b"KEY=second\0"))
    commit(store, end(submit(Changes(), 1, b"KEY=brief\0"), 1, purged=True))
    assert contents(store) == {b"", b"echo script-0-", b"KEY=second\0"}


def test_a_purged_job_keeps_the_variables_that_name_its_output(store):
    commit(store, submit(Changes(), 0, b"KEY=secret\0RUN=7\0", output=b"/runs/${RUN}/out"))
    commit(store, end(Changes(), 0, purged=True))
    assert store.content(store.spec(0).variables_digest) == b"RUN=7\0"


def test_postgresql_keeps_no_samples_for_its_planner(postgres):
    with opened(
        StateDirectory("/"), PostgresLocation(url := postgres.new_database()), to_change=True
    ) as store:
        for number in range(3):
            commit(store, submit(Changes(), number, b"KEY=%d\0" % number))
    postgres.sql("ANALYZE torsion.contents, torsion.specs", url)
    sampled = postgres.sql("SELECT attname FROM pg_stats WHERE schemaname = 'torsion'", url)
    assert ("digest",) in sampled and not {("content",), ("record",)} & {*sampled}


def numbers_in(folder):
    held = b"".join(path.read_bytes() for path in folder.iterdir())
    return {int(number) for number in re.findall(rb"(?:secret|script|typed)-(\d+)-", held)}


@pytest.mark.parametrize("seed", range(3))
def test_sqlites_files_hold_nothing_of_purged_and_pruned_jobs(tmp_path, seed):
    """Rows of every size come and go, so that pages are split, merged and freed."""
    chance, kept = random.Random(seed), set()
    with closing(SqliteStore(str(tmp_path / "store.db"))) as store:
        for first in range(0, 720, 60):
            changes = Changes()
            for number in range(first, first + 60):
                repeats = chance.choice((1, 3, 20, 100, 300, 1000))
                submit(changes, number, b"KEY=" + b"secret-%d-" % number * repeats + b"\0")
                kept.add(number)
            commit(store, changes)
            changes = Changes(tidying=Pruning(1, 1, 1, 0))
            for gone in chance.sample(sorted(kept), 45):
                purged = chance.random() < 0.5
                end(changes, gone, purged=purged, at=9.0 if purged else 0.0)
                kept.remove(gone)
            commit(store, changes)
            assert numbers_in(tmp_path) == kept


def test_a_store_too_large_to_rewrite_is_erased_once_its_reader_is_done(tmp_path, monkeypatch):
    monkeypatch.setattr("torsion.store.sqlite._REWRITE_UP_TO_BYTES", 0)
    with closing(SqliteStore(str(tmp_path / "store.db"))) as store:
        commit(store, submit(Changes(), 1, b"KEY=secret-1-\0"))
        with store.one_moment():
            assert store.job(1)
            commit(store, end(Changes(), 1, purged=True))
        assert numbers_in(tmp_path) == {1}
        commit(store, Changes(cursors={"any": b""}))
        assert numbers_in(tmp_path) == set()


def test_stores_that_were_set_aside_go_with_their_jobs_history(tmp_path):
    (folder := tmp_path / "server_priv").mkdir()
    for name in ("store.db", "mine.db", "migrated.db", "replaced-1.db", "replaced-1.db-wal"):
        (folder / name).touch()
    assert replaced_stores.remove_old(StateDirectory(str(tmp_path)), time.time() - 3600) == []
    assert len(replaced_stores.remove_old(StateDirectory(str(tmp_path)), time.time() + 3600)) == 2
    assert sorted(path.name for path in folder.iterdir()) == ["mine.db", "store.db"]

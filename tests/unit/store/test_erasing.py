"""What a purge, a pruning or a qalter takes out of a store must leave its files too."""

import random
import re
import time
from contextlib import closing
from hashlib import sha256

import pytest
from msgspec.structs import replace

from torsion.model.changes import Changes, Pruning
from torsion.model.job import Job, JobSpec, JobState, Outcome
from torsion.model.resource_request import RequestGroup, ResourceRequest
from torsion.model.sweep import FOR_EVER, NO_JOB, RowBlock, Sweep, TableClaim
from torsion.state_directory import StateDirectory
from torsion.store import replaced_stores
from torsion.store.erasing import erase_purged
from torsion.store.location import PostgresLocation, opened
from torsion.store.sqlite import SqliteStore


@pytest.fixture(autouse=True)
def vacuum_without_pauses(monkeypatch):
    monkeypatch.setattr("torsion.store.sqlite._VACUUM_PAUSE_FACTOR", 0)


def submit(changes, number, variables, output=b"/out"):
    """Adds a job to the batch. Its script and its arguments contain its number."""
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
    """Adds the end of a job to the batch."""
    group = RequestGroup("ann", "ann", "", "batch", ResourceRequest())
    job = Job(number, group, 0, at, JobState.COMPLETE, outcome=Outcome(at, 0), purged=purged)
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
    location = None
    if request.param == "postgresql":
        location = PostgresLocation(request.getfixturevalue("postgres").new_database())
    with opened(StateDirectory(str(tmp_path)), location, to_change=True) as store:
        yield store


def test_shared_variables_go_with_the_last_job_that_uses_them(store):
    for number in range(3):
        commit(store, submit(Changes(), number, b"KEY=shared\0"))
    commit(store, end(end(Changes(), 0, purged=True), 1, purged=True))
    assert contents(store) == {b"", b"echo script-2-", b"KEY=shared\0"}
    commit(store, submit(end(Changes(), 2, purged=True), 3, b"KEY=shared\0"))
    assert contents(store) == {b"", b"echo script-3-", b"KEY=shared\0"}
    commit(store, end(Changes(), 3, purged=True))
    assert contents(store) == {b""} and store.spec(3).submit_args == ""


def test_variables_go_when_they_are_replaced_or_their_job_is_purged_in_its_first_batch(store):
    commit(store, submit(Changes(), 0, b"KEY=first\0"))
    commit(store, submit(Changes(), 0, b"KEY=second\0"))
    commit(store, end(submit(Changes(), 1, b"KEY=brief\0"), 1, purged=True))
    assert contents(store) == {b"", b"echo script-0-", b"KEY=second\0"}


def test_a_purged_job_keeps_the_variables_that_name_its_output(store):
    commit(store, submit(Changes(), 0, b"KEY=secret\0RUN=7\0", output=b"/runs/${RUN}/out"))
    commit(store, end(Changes(), 0, purged=True))
    assert store.content(store.spec(0).variables_digest) == b"RUN=7\0"


def upload(changes, table, at=0.0):
    changes.row_blocks[table, 1] = RowBlock(table, 1, b"secret\0")
    changes.claim(TableClaim(table, NO_JOB, needed_until=at))
    return changes


def submit_sweep(changes, number, table):
    spec = submit(changes, number, b"").specs[number]
    changes.specs[number] = replace(spec, sweep=Sweep(table, ("",), 1, ((0,),)))
    changes.claim(TableClaim(table, number, FOR_EVER))
    return changes


def tables(store):
    return {row[0] for rows in store.dump("sweep_rows") for row in rows}


def prune(store, before):
    for _ in range(3):  # A job goes in several steps.
        commit(store, Changes(pruning=Pruning(before, before, before, accounted_through=10**9)))


def test_a_sweeps_rows_go_with_the_last_job_that_uses_them(store):
    for number, table in enumerate((b"purged", b"shared", b"shared")):
        commit(store, submit_sweep(upload(Changes(), table), number, table))
    commit(store, end(end(Changes(), 0, purged=True), 1, purged=True))
    assert tables(store) == {b"shared"}
    commit(store, end(Changes(), 2, purged=False, at=100))
    prune(store, before=50)
    assert tables(store) == {b"shared"}
    prune(store, before=200)
    assert tables(store) == set() and not any(store.dump("sweep_claims"))


def test_an_upload_that_no_job_has_taken_is_kept_only_for_a_while(store):
    commit(store, upload(Changes(), b"abandoned", at=100))
    prune(store, before=50)
    assert tables(store) == {b"abandoned"}
    prune(store, before=200)
    assert tables(store) == set()


def test_postgresql_keeps_no_samples_for_its_planner(postgres):
    url = postgres.new_database()
    with opened(StateDirectory("/"), PostgresLocation(url), to_change=True) as store:
        for number in range(3):
            commit(store, submit(Changes(), number, b"KEY=%d\0" % number))
    postgres.sql("ANALYZE torsion.contents, torsion.specs", url)
    sampled = postgres.sql("SELECT attname FROM pg_stats WHERE schemaname = 'torsion'", url)
    assert ("digest",) in sampled and not {("content",), ("record",)} & {*sampled}


def numbers_in(directory):
    """Returns the numbers of the jobs that have private data anywhere in the directory's files."""
    file_bytes = b"".join(path.read_bytes() for path in directory.iterdir())
    return {int(number) for number in re.findall(rb"(?:secret|script|typed)-(\d+)-", file_bytes)}


@pytest.mark.parametrize("seed", range(3))
def test_sqlites_files_hold_nothing_of_purged_and_pruned_jobs(tmp_path, seed):
    """Rows of every size come and go, so that pages are split, merged and freed."""
    rng = random.Random(seed)
    kept = set()
    with closing(SqliteStore(str(tmp_path / "store.db"))) as store:
        for first in range(0, 720, 60):
            changes = Changes()
            for number in range(first, first + 60):
                repeats = rng.choice((1, 3, 20, 100, 300, 1000))
                submit(changes, number, b"KEY=" + b"secret-%d-" % number * repeats + b"\0")
                kept.add(number)
            commit(store, changes)
            changes = Changes(pruning=Pruning(1, 1, 1, 0))
            for gone in rng.sample(sorted(kept), 45):
                purged = rng.random() < 0.5
                end(changes, gone, purged=purged, at=9.0 if purged else 0.0)
                kept.remove(gone)
            commit(store, changes)
            assert numbers_in(tmp_path) == kept


def test_a_store_too_large_to_vacuum_is_erased_once_its_reader_is_done(tmp_path, monkeypatch):
    monkeypatch.setattr("torsion.store.sqlite._MAX_VACUUM_BYTES", 0)
    with closing(SqliteStore(str(tmp_path / "store.db"))) as store:
        commit(store, submit(Changes(), 1, b"KEY=secret-1-\0"))
        with store.one_moment():
            assert store.job(1)
            commit(store, end(Changes(), 1, purged=True))
        assert numbers_in(tmp_path) == {1}
        commit(store, Changes(cursors={"any": b""}))
        assert numbers_in(tmp_path) == set()


def test_stores_that_were_set_aside_go_with_their_jobs_history(tmp_path):
    directory = tmp_path / "server_priv"
    directory.mkdir()
    for name in ("store.db", "mine.db", "migrated.db", "replaced-1.db", "replaced-1.db-wal"):
        (directory / name).touch()
    assert replaced_stores.remove_old(StateDirectory(str(tmp_path)), time.time() - 3600) == []
    assert len(replaced_stores.remove_old(StateDirectory(str(tmp_path)), time.time() + 3600)) == 2
    assert sorted(path.name for path in directory.iterdir()) == ["mine.db", "store.db"]

"""Migrating, backing up and restoring a store that release 0.1.0 wrote, in either database."""

import sqlite3
import tarfile
from contextlib import closing
from hashlib import sha256

import pytest
from msgspec import msgpack

from tests.homes.stored import STATE_ARCHIVES
from torsion.commands.torsion.backup import back_up
from torsion.commands.torsion.restore import restore
from torsion.commands.torsion.support.store_admin import choose_store
from torsion.daemon import durable_files, state_directory_setup
from torsion.model.settings import LoginShell
from torsion.state_directory import StateDirectory
from torsion.store.location import PostgresLocation, opened
from torsion.store.schema import FORMAT_VERSION
from torsion.store.sqlite import SqliteStore

PURGED = b"KEY=of a purged job\0"
REPLACED = b"KEY=replaced by qalter\0"


@pytest.fixture
def old_store(tmp_path):
    """A store from release 0.1.0, with the remnants that a purge, qalter and pruning left there."""
    with tarfile.open(STATE_ARCHIVES[0]) as archive:
        for name in ("store.db", "store.db-wal"):
            member = archive.extractfile(f"var/spool/torsion/server_priv/{name}")
            (tmp_path / name).write_bytes(member.read())
    with closing(sqlite3.connect(tmp_path / "store.db", isolation_level=None)) as database:
        execute = database.execute
        assert execute("PRAGMA user_version").fetchall() == [(3,)]
        execute("PRAGMA secure_delete = OFF")
        for content in (PURGED, REPLACED, b"pruned" * 5000):
            execute("INSERT INTO contents VALUES (?, ?)", (sha256(content).digest(), content))
        execute("DELETE FROM contents WHERE length(content) = 30000")

        query = "SELECT jobs.record, specs.record FROM jobs JOIN specs USING (number)"
        job, spec = map(msgpack.decode, execute(f"{query} WHERE number = 1").fetchone())
        spec["variables_digest"] = digest = sha256(PURGED).digest()
        purged = msgpack.encode([*job[:-1], True])
        execute("UPDATE jobs SET presence = 0, record = ? WHERE number = 1", (purged,))
        query = "UPDATE specs SET record = ?, variables = ? WHERE number = 1"
        execute(query, (msgpack.encode(spec), digest))

        (queue,) = execute("SELECT record FROM objects WHERE name = 'long'").fetchone()
        cached = msgpack.encode(msgpack.decode(queue) | {"login_shell": "cached"})
        execute("UPDATE objects SET record = ? WHERE name = 'long'", (cached,))

        (policy,) = execute("SELECT record FROM objects WHERE kind = 'configuration'").fetchone()
        policy = msgpack.decode(policy)
        policy["settings"]["SRCFG[odd] DAYS"] = ["MON=[%", "maui.cfg:1"]
        execute(
            "UPDATE objects SET record = ? WHERE kind = 'configuration'", (msgpack.encode(policy),)
        )
    return tmp_path / "store.db"


@pytest.fixture(params=["sqlite", "postgresql"])
def state_directory(request, old_store, tmp_path):
    """A server's state directory, whose store is still in format 3."""
    state_directory = StateDirectory(str(tmp_path / "home"))
    state_directory_setup.claim(state_directory)
    state_directory_setup.add_role(state_directory, "server")
    if request.param == "sqlite":
        durable_files.write_whole(state_directory.store, old_store.read_bytes())
        return state_directory
    postgres = request.getfixturevalue("postgres")
    location = copy_to_postgres(old_store, postgres, state_directory)
    durable_files.write_whole(state_directory.store_location, location.text())
    return state_directory


def copy_to_postgres(old_store, postgres, state_directory):
    """Copies the old store into a new database without migrating it, and returns the location."""
    location = PostgresLocation(postgres.new_database())
    with (
        opened(state_directory, location, to_change=True) as store,
        closing(SqliteStore(str(old_store), migrates=False)) as source,
    ):
        store.fill(source)
    postgres.sql("UPDATE torsion.lease SET format = 3", location.url)
    return location


def assert_converted(state_directory):
    """Opens the store, checks that the migration has done its work, and returns the server."""
    with opened(state_directory, PostgresLocation.of(state_directory), to_change=True) as store:
        snapshot = store.load()
        assert store.format() == FORMAT_VERSION
        assert set(snapshot.configuration.settings) == {
            f"USERCFG[alice] {name}" for name in ("MAXJOB", "FSTARGET")
        }
        assert snapshot.server.login_shell is LoginShell.ALWAYS
        assert [queue.login_shell for queue in snapshot.queues] == [None, LoginShell.ALWAYS]
        assert [job.number for job in snapshot.jobs] == [2, 3, 4, 5, 6, 7]
        assert "GREETING=grüß dich".encode() in store.content(store.spec(2).variables_digest)
        assert store.content(store.spec(0).script_digest) == b"echo done"
        assert store.job(1).purged and store.content(store.spec(1).variables_digest) == b""
        contents = [content for rows in store.dump("contents") for _, content in rows]
        assert PURGED not in contents and REPLACED not in contents
        return snapshot.server


def test_a_store_is_converted_whole_and_loses_only_what_should_have_been_erased(state_directory):
    assert assert_converted(state_directory).next_job_number == 8


def test_converting_leaves_nothing_deleted_in_sqlites_files(old_store):
    assert b"pruned" in old_store.read_bytes()
    with closing(SqliteStore(str(old_store))):
        file_bytes = b"".join(path.read_bytes() for path in old_store.parent.glob("store.db*"))
    assert [secret for secret in (PURGED, REPLACED, b"pruned") if secret in file_bytes] == []


def test_a_backup_converts_nothing_and_is_converted_when_it_is_restored(state_directory, tmp_path):
    backup = str(tmp_path / "backup.db")
    back_up(state_directory, backup)
    with opened(state_directory, PostgresLocation.of(state_directory), to_change=False) as store:
        assert store.format() == 3
    restore(state_directory, backup, start=False)
    assert assert_converted(state_directory).next_job_number == 2_000_000
    with closing(SqliteStore(backup, migrates=False)) as kept:
        assert kept.format() == 3


def test_a_restore_reuses_no_number_of_the_unconverted_store_that_it_replaces(
    state_directory, old_store, request
):
    query = "SELECT record FROM objects WHERE kind = 'server'"
    with closing(sqlite3.connect(old_store)) as database:
        server = msgpack.decode(database.execute(query).fetchone()[0])
    later = msgpack.encode(server | {"next_job_number": 5_000_000}).hex()
    if location := PostgresLocation.of(state_directory):
        change = f"UPDATE torsion.objects SET record = '\\x{later}' WHERE kind = 'server'"
        request.getfixturevalue("postgres").sql(change, location.url)
    else:
        with closing(sqlite3.connect(state_directory.store, isolation_level=None)) as database:
            database.execute(f"UPDATE objects SET record = x'{later}' WHERE kind = 'server'")
    restore(state_directory, str(old_store), start=False)
    assert assert_converted(state_directory).next_job_number == 6_000_000


def test_a_server_can_be_given_the_url_of_an_unconverted_store(old_store, postgres, tmp_path):
    """Otherwise, after a change of password, the server could never lead and migrate the store."""
    state_directory = StateDirectory(str(tmp_path / "home"))
    state_directory_setup.claim(state_directory)
    location = copy_to_postgres(old_store, postgres, state_directory)
    choose_store(state_directory, location.url, may_be_empty=False)
    assert PostgresLocation.of(state_directory).url == location.url

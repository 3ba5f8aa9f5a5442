"""A store that release 0.1.0 wrote, in either database: converted, backed up and restored."""

import sqlite3
import tarfile
from contextlib import closing
from hashlib import sha256

import pytest
from msgspec import msgpack

from tests.homes.stored import HOMES
from torsion.commands.torsion.backup import back_up
from torsion.commands.torsion.restore import restore
from torsion.commands.torsion.support.store_admin import choose_store
from torsion.daemon import state_directory_setup
from torsion.model.settings import LoginShell
from torsion.state_directory import StateDirectory
from torsion.store.location import PostgresLocation, opened
from torsion.store.schema import FORMAT_VERSION
from torsion.store.sqlite import SqliteStore

PURGED, REPLACED = b"KEY=of a purged job\0", b"KEY=replaced by qalter\0"


@pytest.fixture
def old_store(tmp_path):
    """The stored home's, with what a purge, a qalter and a pruning leave in format 3."""
    with tarfile.open(HOMES[0]) as archive:
        for name in ("store.db", "store.db-wal"):
            member = archive.extractfile(f"var/spool/torsion/server_priv/{name}")
            (tmp_path / name).write_bytes(member.read())
    with closing(sqlite3.connect(tmp_path / "store.db", isolation_level=None)) as database:
        run = database.execute
        assert run("PRAGMA user_version").fetchall() == [(3,)]
        run("PRAGMA secure_delete = OFF")
        for content in (PURGED, REPLACED, b"pruned" * 5000):
            run("INSERT INTO contents VALUES (?, ?)", (sha256(content).digest(), content))
        run("DELETE FROM contents WHERE length(content) = 30000")
        query = "SELECT jobs.record, specs.record FROM jobs JOIN specs USING (number)"
        job, spec = map(msgpack.decode, run(f"{query} WHERE number = 1").fetchone())
        spec["variables_digest"] = digest = sha256(PURGED).digest()
        purged = msgpack.encode([*job[:-1], True])
        run("UPDATE jobs SET presence = 0, record = ? WHERE number = 1", (purged,))
        query = "UPDATE specs SET record = ?, variables = ? WHERE number = 1"
        run(query, (msgpack.encode(spec), digest))
        (queue,) = run("SELECT record FROM objects WHERE name = 'long'").fetchone()
        cached = msgpack.encode(msgpack.decode(queue) | {"login_shell": "cached"})
        run("UPDATE objects SET record = ? WHERE name = 'long'", (cached,))
        (policy,) = run("SELECT record FROM objects WHERE kind = 'configuration'").fetchone()
        policy = msgpack.decode(policy)
        policy["settings"]["SRCFG[odd] DAYS"] = ["MON=[%", "maui.cfg:1"]
        run("UPDATE objects SET record = ? WHERE kind = 'configuration'", (msgpack.encode(policy),))
    return tmp_path / "store.db"


@pytest.fixture(params=["sqlite", "postgresql"])
def home(request, old_store, tmp_path):
    """A server's, whose store is still in format 3."""
    state_directory_setup.claim(home := StateDirectory(str(tmp_path / "home")))
    state_directory_setup.add_role(home, "server")
    if request.param == "sqlite":
        state_directory_setup.write_whole(home.store, old_store.read_bytes())
        return home
    postgres = request.getfixturevalue("postgres")
    location = PostgresLocation(postgres.new_database())
    state_directory_setup.write_whole(home.store_location, location.text())
    with (
        opened(home, location, to_change=True) as store,
        closing(SqliteStore(str(old_store), migrates=False)) as source,
    ):
        store.fill(source)
    postgres.sql("UPDATE torsion.lease SET format = 3", location.url)
    return home


def assert_converted(home):
    with opened(home, PostgresLocation.of(home), to_change=True) as store:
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


def test_it_is_converted_whole_and_loses_only_what_should_have_been_erased(home):
    assert assert_converted(home).next_job_number == 8


def test_converting_leaves_nothing_deleted_in_sqlites_files(old_store):
    assert b"pruned" in old_store.read_bytes()
    with closing(SqliteStore(str(old_store))):
        held = b"".join(path.read_bytes() for path in old_store.parent.glob("store.db*"))
    assert [secret for secret in (PURGED, REPLACED, b"pruned") if secret in held] == []


def test_a_backup_converts_nothing_and_is_converted_when_it_is_restored(home, tmp_path):
    backup = str(tmp_path / "backup.db")
    back_up(home, backup)
    with opened(home, PostgresLocation.of(home), to_change=False) as store:
        assert store.format() == 3
    restore(home, backup, start=False)
    assert assert_converted(home).next_job_number == 2_000_000
    with closing(SqliteStore(backup, migrates=False)) as kept:
        assert kept.format() == 3


def test_a_restore_reuses_no_number_of_the_unconverted_store_that_it_replaces(
    home, old_store, request
):
    query = "SELECT record FROM objects WHERE kind = 'server'"
    with closing(sqlite3.connect(old_store)) as database:
        server = msgpack.decode(database.execute(query).fetchone()[0])
    later = msgpack.encode(server | {"next_job_number": 5_000_000}).hex()
    if location := PostgresLocation.of(home):
        change = f"UPDATE torsion.objects SET record = '\\x{later}' WHERE kind = 'server'"
        request.getfixturevalue("postgres").sql(change, location.url)
    else:
        with closing(sqlite3.connect(home.store, isolation_level=None)) as database:
            database.execute(f"UPDATE objects SET record = x'{later}' WHERE kind = 'server'")
    restore(home, str(old_store), start=False)
    assert assert_converted(home).next_job_number == 6_000_000


def test_a_server_can_be_given_the_url_of_an_unconverted_store(old_store, postgres, tmp_path):
    """Or one whose password has changed could never lead, and so never convert it."""
    state_directory_setup.claim(home := StateDirectory(str(tmp_path / "home")))
    location = PostgresLocation(postgres.new_database())
    with (
        opened(home, location, to_change=True) as store,
        closing(SqliteStore(str(old_store), migrates=False)) as source,
    ):
        store.fill(source)
    postgres.sql("UPDATE torsion.lease SET format = 3", location.url)
    choose_store(home, location.url, may_be_empty=False)
    assert PostgresLocation.of(home).url == location.url

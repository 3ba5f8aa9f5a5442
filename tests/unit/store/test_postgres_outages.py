"""The store while a real PostgreSQL and its streaming standby restart, freeze and change places."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support.postgres import Postgres
from tests.support.shell import wait_until
from tests.unit.store.test_postgres import leading, note, notes
from torsion.model.changes import Changes
from torsion.state_directory import StateDirectory
from torsion.store import leader_lease, postgres_watch
from torsion.store.interface import StoreAway, StoreError
from torsion.store.location import PostgresLocation, opened
from torsion.store.postgres_connection import PostgresConnection

SOCKET_DIRECTORY = "SELECT current_setting('unix_socket_directories')"


@pytest.fixture
def pair(monkeypatch):
    """A primary and its standby.

    The lease is long, so that it cannot expire on a slow machine while a database restarts.
    """
    monkeypatch.setattr(leader_lease, "LEASE_S", 60)
    with closing(Postgres()) as primary, closing(Postgres(standby_of=primary)) as standby:
        yield primary, standby


@pytest.fixture
def probes_early(monkeypatch):
    monkeypatch.setattr(postgres_watch, "_PROBE_AFTER_S", 0.1)


def eventually(action):
    """Repeats the action until the database can be reached, and returns the action's result."""

    def succeeds():
        try:
            return [action()]
        except StoreAway:
            return None

    return wait_until(succeeds, "the database to be found")[0]


def test_every_connection_follows_the_writable_primary(pair):
    first, second = pair
    url = first.new_database(second)
    first.replicate_synchronously()
    with leading(url) as store, closing(PostgresConnection(url)) as connection:
        store.prepare(note("before"))()
        first.stop(cleanly=True)
        with pytest.raises(StoreAway, match=f"{second.directory}:5432: it is read-only"):
            connection.rows(SOCKET_DIRECTORY)
        first.start()
        store.prepare(note("restarted"))()
        assert connection.rows(SOCKET_DIRECTORY) == [(str(first.directory),)]

        # The former primary keeps its connections, and would go on answering reads.
        first.configure("default_transaction_read_only", "on")
        second.promote()
        store.prepare(note("promoted"))()
        texts = [text for _, text in eventually(lambda: notes(store))]
        assert texts == ["before", "restarted", "promoted"]
        assert connection.rows(SOCKET_DIRECTORY) == [(str(second.directory),)]

        first.stop()
        first.follow(second)
        second.stop(cleanly=True)
        first.promote()
        store.prepare(note("back"))()
        assert eventually(lambda: notes(store))[-1] == (4, "back")


def test_a_frozen_primary_is_left_for_a_standby_and_its_lost_commits_are_named(pair):
    first, second = pair
    url = first.new_database(second)
    first.replicate_synchronously()
    with leading(url) as store:
        store.prepare(note("replicated"))()
        first.configure("synchronous_standby_names", "")
        second.promote()
        store.prepare(note("on the primary alone"))()
        with first.frozen():
            with pytest.raises(StoreAway, match="has lost its last commits"):
                store.prepare(note("in doubt"))()
            assert eventually(lambda: notes(store)) == [(1, "replicated")]
            with pytest.raises(StoreAway, match="has lost its last commits"):
                store.load()
            assert not store.leads()


def test_a_frozen_database_ends_every_wait(postgres, probes_early):
    url = postgres.new_database()
    with leading(url) as store:
        store.prepare(Changes(history=note("long" * 250).history * 5000))()
    with (
        opened(StateDirectory("/"), PostgresLocation(url), to_change=False) as store,
        closing(PostgresConnection(url)) as reader,
        closing(PostgresConnection(url)) as sender,
        ThreadPoolExecutor(4) as threads,
    ):
        pages = store.dump("history")
        next(pages)
        assert reader.rows("SELECT 1") == sender.rows("SELECT 1")
        with postgres.frozen():
            waits = [
                threads.submit(reader.rows, "SELECT 1"),
                threads.submit(sender.rows, "SELECT length(%s)", [os.urandom(8 << 20)]),
                threads.submit(PostgresConnection(url).rows, "SELECT 1"),
                threads.submit(list, pages),
            ]
            for wait in waits:
                with pytest.raises(StoreAway, match=r"cannot use .*: it does not answer$"):
                    wait.result(timeout=60)
            assert reader.outage
        assert reader.rows("SELECT 1") == [(1,)] and not sender.outage


def test_a_slow_statement_is_waited_for_up_to_a_limit(postgres, probes_early):
    with closing(PostgresConnection(postgres.new_database(), max_silence_s=2.5)) as connection:
        assert connection.rows("SELECT 1 FROM pg_sleep(0.6)") == [(1,)]
        with pytest.raises(StoreAway, match=r"has not answered for .* waits for Timeout PgSleep"):
            connection.rows("SELECT 1 FROM pg_sleep(60)")


def test_what_a_frozen_backend_does_when_it_wakes_costs_no_commit(postgres, probes_early):
    url = postgres.new_database()
    with leading(url) as store:
        writer = store._writer
        rows = writer.rows
        ((backend,),) = rows("SELECT pg_backend_pid()")

        def freezes_at_the_update(query, parameters=None):
            if not query.startswith("UPDATE"):
                return rows(query, parameters)
            writer.rows = rows
            with postgres.frozen(backend):
                with pytest.raises(StoreAway, match="does not answer"):
                    rows(query, parameters)
                eventually(store.load)
                store.prepare(note("first"))()
            raise StoreError("given up")

        writer.rows = freezes_at_the_update
        with pytest.raises(StoreError, match="given up"):
            store.load()
        alive = f"SELECT FROM pg_stat_activity WHERE pid = {backend}"
        wait_until(lambda: not postgres.sql(alive, url), "the backend to do what it was sent")
        store.prepare(note("second"))()
        assert notes(store) == [(1, "first"), (2, "second")]


def test_a_missing_synchronous_standby_is_named(probes_early):
    with closing(Postgres()) as alone:
        url = alone.new_database()
        with leading(url):
            pass
        alone.configure("synchronous_standby_names", "*")
        with closing(PostgresConnection(url, max_silence_s=2.1)) as connection:

            def error_text():
                try:
                    connection.rows("SET lock_timeout = 50")
                    connection.rows("UPDATE lease SET batch = batch + 1")
                except StoreAway as error:
                    return str(error)
                return ""

            # The first commit that no standby confirms keeps the row locked.
            assert "has not answered" in wait_until(error_text)
            assert "its commits wait for a synchronous standby" in error_text()

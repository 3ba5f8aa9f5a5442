"""What is particular to PostgreSQL: the lease, fenced writes, and a network that can fail."""

import socket
import threading
from contextlib import closing, suppress

import pytest

from torsion.model.changes import Changes, HistoryEvent, HistoryKind
from torsion.server.commit.engine import create_cluster
from torsion.state_directory import StateDirectory
from torsion.store.interface import StoreAway, StoreDamaged, StoreError
from torsion.store.leader_lease import LeaderLease, ServerEntry
from torsion.store.location import PostgresLocation, opened
from torsion.store.postgres import PostgresStore
from torsion.store.postgres_connection import PostgresConnection, StoreRefused
from torsion.store.sqlite import IN_MEMORY, SqliteStore


def note(text):
    """Returns a batch that adds one event with this text to the history."""
    return Changes(history=[HistoryEvent(0.0, HistoryKind.NOTED, 0, detail=text)])


def notes(store):
    return [(sequence, entry.detail) for sequence, entry, _ in store.history(0, 100)]


def leading(url):
    """Opens the store and takes its lease."""
    return opened(StateDirectory("/"), PostgresLocation(url), to_change=True)


def test_a_leader_that_still_believes_in_its_lease_can_change_nothing(postgres):
    url = postgres.new_database()
    with leading(url) as old:
        old.prepare(note("first\0"))()
        rival = LeaderLease(url, ServerEntry("rival", "other", []))
        assert not rival.try_to_take()
        while not rival.try_to_take():  # As if the database's clock had jumped.
            postgres.sql("UPDATE torsion.lease SET expires_at = '-infinity'", url)
        with closing(rival.connection), closing(PostgresStore(url, rival)) as new:
            for attempt in (
                old.prepare(note("late")),
                old.load,
                lambda: old.fill(SqliteStore(IN_MEMORY)),
            ):
                with pytest.raises(StoreAway, match="has taken over"):
                    attempt()
            new.prepare(note("second"))()
            assert notes(new) == [(1, "first\\x00"), (2, "second")] and new.epoch > old.epoch
            rival.release()


class LossyProxy:
    """A proxy that hangs up instead of forwarding the answer to the first "marked" request."""

    def __init__(self, target):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.target = target
        self.cuts = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                database = socket.socket(socket.AF_UNIX)
                database.connect(self.target)
                marked = threading.Event()
                for ends in ((client, database, marked, False), (database, client, marked, True)):
                    threading.Thread(target=self._forward, args=ends, daemon=True).start()

    def _forward(self, source, sink, marked, carries_answers):
        with source, suppress(OSError):
            while data := source.recv(65536):
                if carries_answers and marked.is_set():
                    break
                if b"marked" in data and not self.cuts:
                    self.cuts += 1
                    marked.set()
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


def test_a_commit_whose_answer_is_lost_counts_once(postgres):
    name = postgres.new_database().split("?")[0].rpartition("/")[2]
    proxy = LossyProxy(f"{postgres.directory}/.s.PGSQL.5432")
    _, port = proxy.listener.getsockname()
    url = f"postgresql://torsion@127.0.0.1:{port}/{name}?sslmode=disable"
    with proxy.listener, leading(url) as store:
        for text in ("before", "marked", "after"):
            store.prepare(note(text))()
        assert proxy.cuts == 1 and notes(store) == [(1, "before"), (2, "marked"), (3, "after")]


def test_a_copy_can_be_given_up_midway(postgres):
    with leading(postgres.new_database()) as store:
        store.prepare(Changes(history=note("many").history * 600))()
        with pytest.raises(OSError, match="full"), store.one_moment():
            pages = store.dump("history")
            next(pages)
            raise OSError("the backup's disk is full")
        pages.close()
        assert store.last_sequence() == 600


def test_a_full_disk_is_a_refusal_and_not_a_fatal_error(postgres):
    with (
        closing(PostgresConnection(postgres.new_database())) as connection,
        pytest.raises(StoreRefused),
    ):
        connection.rows("DO $$ BEGIN RAISE disk_full; END $$")


@pytest.mark.parametrize("condition", ["data_corrupted", "index_corrupted", "undefined_file"])
def test_corruption_is_called_damage(postgres, condition):
    with (
        closing(PostgresConnection(postgres.new_database())) as connection,
        pytest.raises(StoreDamaged),
    ):
        connection.rows(f"DO $$ BEGIN RAISE {condition}; END $$")


@pytest.mark.parametrize(
    "accident", ["DROP TABLE torsion.runs", "DROP TABLE torsion.lease", "DELETE FROM torsion.lease"]
)
def test_a_table_that_is_gone_is_damage_until_a_restore(postgres, accident):
    table = accident.rpartition(".")[2]
    url = postgres.new_database()
    with leading(url) as store:
        create_cluster(store, "head", "0")
        postgres.sql(accident, url)
        with pytest.raises(StoreDamaged, match=f'is damaged: .*"{table}"'):
            store.load()

    def read():
        with opened(StateDirectory("/"), PostgresLocation(url), to_change=False) as store:
            return store.server().name

    with pytest.raises(StoreDamaged, match=f'is damaged: the table "{table}"'):
        read()
    with leading(url):
        pass  # A restore that is interrupted.
    with pytest.raises(StoreDamaged, match=f'is damaged: the table "{table}"'):
        read()
    with leading(url) as store, closing(SqliteStore(IN_MEMORY)) as backup:
        create_cluster(backup, "restored", "1")
        store.fill(backup)
    assert read() == "restored"


def test_the_history_tells_which_runs_are_missing(postgres):
    with leading(postgres.new_database()) as store:
        create_cluster(store, "head", "0")
        starts = [HistoryEvent(5.0, HistoryKind.STARTED, 0, element, element) for element in (1, 2)]
        store.prepare(Changes(history=[*starts, HistoryEvent(6.0, HistoryKind.ENDED, 0, 1, 1)]))()
        (run,) = store.load().missing_runs(0)
        assert (run.element, run.attempt, run.started_at) == (2, 2, 5.0)


def test_a_command_waits_out_a_server_that_has_just_stopped(postgres):
    url = postgres.new_database()
    with leading(url):
        pass
    postgres.sql(
        "INSERT INTO torsion.servers VALUES ('a', 'b', '{c}', now() - '4.5 s'::interval)", url
    )
    with leading(url) as store:
        assert store.leads()


def test_a_newer_format_is_refused(postgres):
    url = postgres.new_database()
    with leading(url) as store:
        create_cluster(store, "head", "0")
    postgres.sql("UPDATE torsion.lease SET format = 999", url)
    with pytest.raises(StoreError, match="format 999, from a newer Torsion"), leading(url):
        pass

"""A repair keeps every row that is not on a damaged page."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.support.rig import Rig
from torsion.server.commit.engine import Engine
from torsion.store.interface import StoreDamaged
from torsion.store.salvage import salvage
from torsion.store.schema import COLUMNS
from torsion.store.sqlite import SqliteStore

PAGE_BYTES = 4096
# The first byte of each kind of page that holds rows.
TABLE_LEAF = 13
INDEX_LEAF = 10


@pytest.fixture(scope="module")
def intact_store(tmp_path_factory):
    """The path of a store with a finished sweep and many jobs, and the time when it was made."""
    rig = Rig([1])
    rig.submit_sweep("low", [b"%0100d" % number for number in range(100)])
    for element in range(1, 101):
        rig.end(0, element)
    for _ in range(60):
        rig.submit("low")
    path = tmp_path_factory.mktemp("salvage") / "intact.db"
    with closing(SqliteStore(str(path))) as store:
        store.fill(rig.store)
    return path, rig.now


def rows_in(path):
    with closing(sqlite3.connect(path)) as database:
        return {
            (table, row) for table in COLUMNS for row in database.execute(f"SELECT * FROM {table}")
        }


def test_any_one_zeroed_page_costs_no_more_than_its_own_rows(intact_store, tmp_path):
    path, now = intact_store
    original = rows_in(path)
    content = path.read_bytes()
    repaired_count = 0
    for page in range(1, len(content) // PAGE_BYTES):
        start = page * PAGE_BYTES
        if content[start] not in (TABLE_LEAF, INDEX_LEAF):
            continue
        damaged = tmp_path / f"{page}.db"
        repaired = tmp_path / f"{page}-new.db"
        damaged.write_bytes(content[:start] + bytes(PAGE_BYTES) + content[start + PAGE_BYTES :])
        try:
            losses = salvage(str(damaged), str(repaired), 10**6)
        except StoreDamaged:
            assert b"next_job_number" in content[start : start + PAGE_BYTES] or page == 1
            continue
        lost = original - rows_in(repaired)
        rows_on_page = int.from_bytes(content[start + 3 : start + 5])
        # In a table without row ids, the rows on each side of a page are reached through it.
        assert len(lost) <= rows_on_page + 2
        assert sorted({table for table, _ in lost}) == losses.tables
        with closing(SqliteStore(str(repaired))) as store:
            store.check_whole()
            assert len(store.element_runs(0, 1, 100)) == 100
            engine = Engine(store, store.load(), now)
            assert engine.cluster.jobs.keys() | set(losses.jobs) >= set(range(1, 61))
        repaired_count += 1
    assert repaired_count > 20


def test_a_file_that_is_no_database_cannot_be_repaired(intact_store, tmp_path):
    shutil.copy(__file__, tmp_path / "text.db")
    with pytest.raises(StoreDamaged, match="cannot read the settings"):
        salvage(str(tmp_path / "text.db"), str(tmp_path / "new.db"), 0)

from contextlib import closing

import pytest

from torsion.shepherd import journal
from torsion.wire.packing import pack


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "run"
    journal.create(str(path), pack([journal.CLAIM, 1]))
    with closing(journal.Writer(bytes(path))) as writer:
        writer.add(journal.BEGAN, 2.5)
    return path


def test_a_run_is_claimed_only_once(path):
    with pytest.raises(FileExistsError):
        journal.create(str(path), pack([journal.CLAIM, 2]))
    assert journal.read(str(path))[journal.CLAIM] == 1


@pytest.mark.parametrize("damage", [b"\0" * 100, b"\xff" * 100, b"\0\0\0\x09\x92"])
def test_damage_hides_no_earlier_record(path, damage):
    path.write_bytes(path.read_bytes() + damage)
    assert journal.read(str(path)) == {journal.CLAIM: 1, journal.BEGAN: 2.5}

import os
from contextlib import closing
from pathlib import Path

import pytest

from torsion.model.run import Ending, RunEnd, RunId
from torsion.node.claims import Claim, Claims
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


def test_a_reused_file_never_tells_of_its_earlier_run(tmp_path):
    claims, first, second = Claims(str(tmp_path)), RunId("a", 1, 1), RunId("a", 2, 1)
    claims.create(first, Claim(user="first"))
    claims.record_end(first, RunEnd(Ending.FINISHED, "", 7))
    earlier, inode = Path(claims.path(first)).read_bytes(), os.stat(claims.path(first)).st_ino
    claims.note_closed(first)
    claims.discard(first)
    claims.create(second, Claim(user="other"))
    assert os.stat(claims.path(second)).st_ino == inode
    assert (claims.read(second).claim.user, claims.read(second).end) == ("other", None)
    Path(claims.path(second)).write_bytes(earlier)  # As a power loss may leave it.
    assert claims.read(second) == (Claim(), 0.0, None, None, False, None, None)

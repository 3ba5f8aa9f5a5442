import os
import shutil
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from tests.support.rig import Rig
from torsion.model.resource_request import Mechanism
from torsion.model.run import Ending, Image, RunEnd, RunId, RunPaths, Usage
from torsion.node.monitor.journals import JournalClaim, JournalReader
from torsion.node.state_machine import end_after_kill
from torsion.pbs import exit_status
from torsion.protocol.framing import frame
from torsion.protocol.msgpack_lite import pack
from torsion.shepherd import journal

RUN = RunId("a", 1, 1)
TRUE_END = RunEnd(Ending.FINISHED, "", 7)
KILLED = RunEnd(Ending.LOST, "its shepherd was killed")


def plain(record):
    return msgspec.to_builtins(record, builtin_types=[bytes])


@pytest.fixture
def claims(tmp_path):
    made = JournalReader(str(tmp_path / "journal"))
    made.repair()
    made.create(RUN, JournalClaim(user="ada", cookie=b"secret"))
    return made


@pytest.fixture
def path(claims):
    return Path(claims.path(RUN))


@pytest.fixture
def writer(path):
    with closing(journal.JournalWriter(bytes(path))) as opened:
        yield opened


def end_without_shepherd(claims):
    progress = claims.read(RUN)
    journalled = progress.end or progress.concluded
    return end_after_kill(journalled, progress.began_at is not None, KILLED, progress.damage)


def each_damage(data):
    """Every cut, every flipped bit, and some other content."""
    for length in range(len(data)):
        yield data[:length]
    for place in range(len(data)):
        for bit in range(8):
            yield data[:place] + bytes([data[place] ^ 1 << bit]) + data[place + 1 :]
    yield from (bytes(len(data)), b"\xff" * 100, b"text\n", data[1:], data + b"\0", data * 2)


def overwrite(path, data):
    """Opening it for writing would cut it to nothing first, which makes ext4 slow."""
    with open(path, "r+b") as file:
        file.write(data)
        file.truncate()


def test_a_run_is_claimed_only_once(claims):
    with pytest.raises(FileExistsError):
        claims.create(RUN, JournalClaim(user="other"))
    assert claims.read(RUN).claim.user == "ada"


def test_only_a_sound_journal_proves_that_a_run_never_began(claims, path, writer):
    assert end_without_shepherd(claims).ending is Ending.NEVER_BEGAN
    writer.add(journal.BEGAN, 2.5)
    assert end_without_shepherd(claims) == KILLED
    for damaged in each_damage(path.read_bytes()):
        overwrite(path, damaged)
        end = end_without_shepherd(claims)
        assert end.ending is Ending.LOST and "its journal there was" in end.note, damaged


def test_no_damage_makes_a_wrong_end_or_claim_believed(claims, path, writer):
    writer.add(journal.BEGAN, 2.5)
    writer.add(journal.ENDED, plain(TRUE_END))
    true_claim, endings = claims.read(RUN).claim, set()
    for damaged in each_damage(path.read_bytes()):
        overwrite(path, damaged)
        progress = claims.read(RUN)
        assert progress.damage and progress.end in (None, TRUE_END), damaged
        assert progress.claim in (true_claim, JournalClaim()), damaged
        endings.add(end_without_shepherd(claims).ending)
    assert endings == {Ending.FINISHED, Ending.LOST}


def test_a_checkpointed_end_is_not_believed_without_its_image(claims, path, writer):
    where = (Mechanism.SIGNAL, "ada", b"", b"/images", "ckpt.1", b"")
    image = Image(*where, 1.0, Usage(), "n1", 1, 1, True, RunPaths(b"", b"", b"", b""), {})
    writer.add(journal.BEGAN, 2.5)
    writer.add(journal.IMAGE, plain(image))
    writer.add(journal.CONCLUDED, plain(RunEnd(Ending.CHECKPOINTED)))
    data = path.read_bytes()
    overwrite(path, data + b"torn")
    assert end_without_shepherd(claims).ending is Ending.CHECKPOINTED
    overwrite(path, data.replace(b"ckpt.1", b"ckpt.2"))
    assert end_without_shepherd(claims).ending is Ending.LOST


def test_an_end_is_recorded_over_any_damage(claims, path):
    overwrite(path, b"\xff" * 5000)
    claims.record_end(RUN, KILLED)
    assert claims.read(RUN).end == KILLED


@pytest.mark.parametrize("damage", [b"", b"\xff" * 5000, None], ids=["empty", "long", "removed"])
def test_a_shepherd_writes_its_journal_again(claims, path, writer, damage):
    writer.add(journal.BEGAN, 2.5)
    if damage is None:
        for name in path.parent.parent.glob(f"*/{path.name}"):
            name.unlink()
    else:
        overwrite(path, damage)
    writer.add(journal.ENDED, plain(TRUE_END))
    progress = claims.read(RUN)
    assert (progress.claim.user, progress.began_at, progress.end) == ("ada", 2.5, TRUE_END)
    assert (progress.damage, progress.was_rewritten) == ("", True)


@pytest.mark.parametrize("removed", ["file", "folder", "links"])
def test_removing_one_name_or_folder_loses_nothing(claims, path, writer, removed):
    if removed == "file":
        path.unlink()
    else:
        shutil.rmtree(path.parent if removed == "folder" else f"{path.parent}.links")
    writer.add(journal.ENDED, plain(TRUE_END))
    later = JournalReader(str(path.parent))
    assert [(run, progress.end) for run, _, progress in later.recover()] == [(RUN, TRUE_END)]
    later.repair()
    assert path.stat().st_nlink == 2
    later.discard(RUN)
    assert list(later.recover()) == []


def test_a_live_node_that_loses_both_folders_still_knows_what_may_have_begun(claims, path):
    shutil.rmtree(path.parent)
    shutil.rmtree(f"{path.parent}.links")
    claims.repair()
    ((run, boot, progress),) = JournalReader(str(path.parent)).recover()
    assert (run, boot, progress.damage) == (RUN, JournalReader(str(path.parent)).boot, "empty")


def test_a_garbled_identity_counts_as_a_new_boot(claims, path):
    (identity := path.with_name("identity")).unlink()
    identity.write_text("garbled")
    later = JournalReader(str(path.parent))
    assert later.boot != claims.boot and later.is_since_reboot(claims.boot)


def test_a_journal_without_checksums_is_read_but_proves_no_run_unbegun(claims, path):
    claim = frame(msgspec.msgpack.encode((journal.CLAIM, JournalClaim(version=1, user="old"))))
    rest = frame(pack([journal.BEGAN, 2.5])) + frame(pack([journal.ENDED, plain(TRUE_END)]))
    overwrite(path, claim + rest)
    progress = claims.read(RUN)
    assert (progress.claim.user, progress.began_at, progress.end) == ("old", 2.5, TRUE_END)
    assert not progress.damage
    for length in range(len(claim + rest)):
        overwrite(path, (claim + rest)[:length])
        assert end_without_shepherd(claims).ending is Ending.LOST


def test_a_reused_file_never_tells_of_its_earlier_run(claims, path):
    second = RunId("a", 2, 1)
    claims.record_end(RUN, TRUE_END)
    earlier, inode = path.read_bytes(), path.stat().st_ino
    claims.note_closed(RUN)
    claims.discard(RUN)
    claims.create(second, JournalClaim(user="other"))
    assert os.stat(claims.path(second)).st_ino == inode
    assert (claims.read(second).claim.user, claims.read(second).end) == ("other", None)
    Path(claims.path(second)).write_bytes(earlier)  # As a power loss may leave it.
    progress = claims.read(second)
    assert (progress.claim, progress.end, progress.damage) == (JournalClaim(), None, "garbled")


def test_a_restarted_server_remembers_that_a_run_began_when_its_node_does_not():
    rig = Rig([1])
    number = rig.submit("low", rerunnable=False)
    rig.held["n1"].clear()
    rig.restart()
    job = rig.store.job(number)
    assert (job.outcome.exit_status, job.attempts) == (exit_status.LOST, 1) and not rig.held["n1"]

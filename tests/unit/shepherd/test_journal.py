"""A run's journal never leads pbs_mom to a wrong conclusion, however it is damaged."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import msgspec
import pytest

from tests.support.rig import Rig
from torsion.model.resource_request import Mechanism
from torsion.model.run import Ending, Image, RunEnd, RunId, RunPaths, Usage
from torsion.node.monitor.journals import JournalClaim, JournalDirectory
from torsion.node.state_machine import end_after_kill
from torsion.pbs import exit_status
from torsion.protocol.framing import frame
from torsion.protocol.msgpack_lite import pack
from torsion.shepherd import journal

RUN = RunId("a", 1, 1)
TRUE_END = RunEnd(Ending.FINISHED, "", 7)
KILLED = RunEnd(Ending.LOST, "its shepherd was killed")


def plain(record):
    """Returns a record in the form in which a shepherd journals it."""
    return msgspec.to_builtins(record, builtin_types=[bytes])


@pytest.fixture
def journals(tmp_path):
    journals = JournalDirectory(str(tmp_path / "journal"))
    journals.repair()
    journals.create(RUN, JournalClaim(user="ada", cookie=b"secret"))
    return journals


@pytest.fixture
def path(journals):
    return Path(journals.path(RUN))


@pytest.fixture
def writer(path):
    with closing(journal.JournalWriter(bytes(path))) as opened:
        yield opened


def end_without_shepherd(journals):
    """Returns the end that pbs_mom reports if the run's shepherd is killed now."""
    contents = journals.read(RUN)
    journalled = contents.end or contents.concluded
    return end_after_kill(journalled, contents.began_at is not None, KILLED, contents.damage)


def each_damage(data):
    """Yields the data with each truncation and each flipped bit, and then some other contents."""
    for length in range(len(data)):
        yield data[:length]
    for offset in range(len(data)):
        for bit in range(8):
            yield data[:offset] + bytes([data[offset] ^ 1 << bit]) + data[offset + 1 :]
    yield from (bytes(len(data)), b"\xff" * 100, b"text\n", data[1:], data + b"\0", data * 2)


def overwrite(path, data):
    """Replaces a file's content without emptying the file first, which would make ext4 slow."""
    with open(path, "r+b") as file:
        file.write(data)
        file.truncate()


def test_a_run_is_claimed_only_once(journals):
    with pytest.raises(FileExistsError):
        journals.create(RUN, JournalClaim(user="other"))
    assert journals.read(RUN).claim.user == "ada"


def test_only_a_sound_journal_proves_that_a_run_never_began(journals, path, writer):
    assert end_without_shepherd(journals).ending is Ending.NEVER_BEGAN
    writer.add(journal.BEGAN, 2.5)
    assert end_without_shepherd(journals) == KILLED
    for damaged in each_damage(path.read_bytes()):
        overwrite(path, damaged)
        end = end_without_shepherd(journals)
        assert end.ending is Ending.LOST and "its journal there was" in end.note, damaged


def test_a_damaged_journal_never_yields_a_wrong_end_or_claim(journals, path, writer):
    writer.add(journal.BEGAN, 2.5)
    writer.add(journal.ENDED, plain(TRUE_END))
    true_claim, endings = journals.read(RUN).claim, set()
    for damaged in each_damage(path.read_bytes()):
        overwrite(path, damaged)
        contents = journals.read(RUN)
        assert contents.damage and contents.end in (None, TRUE_END), damaged
        assert contents.claim in (true_claim, JournalClaim()), damaged
        endings.add(end_without_shepherd(journals).ending)
    assert endings == {Ending.FINISHED, Ending.LOST}


def test_a_checkpointed_end_is_not_believed_without_its_image(journals, path, writer):
    location = (Mechanism.SIGNAL, "ada", b"", b"/images", "ckpt.1", b"")
    image = Image(*location, 1.0, Usage(), "n1", 1, 1, True, RunPaths(b"", b"", b"", b""), {})
    writer.add(journal.BEGAN, 2.5)
    writer.add(journal.IMAGE, plain(image))
    writer.add(journal.CONCLUDED, plain(RunEnd(Ending.CHECKPOINTED)))
    data = path.read_bytes()
    overwrite(path, data + b"torn")
    assert end_without_shepherd(journals).ending is Ending.CHECKPOINTED
    overwrite(path, data.replace(b"ckpt.1", b"ckpt.2"))
    assert end_without_shepherd(journals).ending is Ending.LOST


def test_an_end_is_recorded_over_any_damage(journals, path):
    overwrite(path, b"\xff" * 5000)
    journals.record_end(RUN, KILLED)
    assert journals.read(RUN).end == KILLED


@pytest.mark.parametrize("damage", [b"", b"\xff" * 5000, None], ids=["empty", "long", "removed"])
def test_a_shepherd_writes_its_journal_again(journals, path, writer, damage):
    writer.add(journal.BEGAN, 2.5)
    if damage is None:
        for name in path.parent.parent.glob(f"*/{path.name}"):
            name.unlink()
    else:
        overwrite(path, damage)
    writer.add(journal.ENDED, plain(TRUE_END))
    contents = journals.read(RUN)
    assert (contents.claim.user, contents.began_at, contents.end) == ("ada", 2.5, TRUE_END)
    assert (contents.damage, contents.was_rewritten) == ("", True)


@pytest.mark.parametrize("removed", ["file", "directory", "links"])
def test_removing_one_name_or_directory_loses_nothing(journals, path, writer, removed):
    if removed == "file":
        path.unlink()
    else:
        shutil.rmtree(path.parent if removed == "directory" else f"{path.parent}.links")
    writer.add(journal.ENDED, plain(TRUE_END))
    later = JournalDirectory(str(path.parent))
    assert [(run, contents.end) for run, _, contents in later.recover()] == [(RUN, TRUE_END)]
    later.repair()
    assert path.stat().st_nlink == 2
    later.discard(RUN)
    assert list(later.recover()) == []


def test_a_live_node_that_loses_both_directories_still_knows_what_may_have_begun(journals, path):
    shutil.rmtree(path.parent)
    shutil.rmtree(f"{path.parent}.links")
    journals.repair()
    ((run, boot, contents),) = JournalDirectory(str(path.parent)).recover()
    assert (run, boot, contents.damage) == (RUN, JournalDirectory(str(path.parent)).boot, "empty")


def test_a_garbled_identity_counts_as_a_new_boot(journals, path):
    identity = path.with_name("identity")
    identity.unlink()
    identity.write_text("garbled")
    later = JournalDirectory(str(path.parent))
    assert later.boot != journals.boot and later.is_since_reboot(journals.boot)


def test_a_journal_without_checksums_is_read_but_cannot_prove_that_a_run_never_began(
    journals, path
):
    claim = frame(msgspec.msgpack.encode((journal.CLAIM, JournalClaim(version=1, user="old"))))
    rest = frame(pack([journal.BEGAN, 2.5])) + frame(pack([journal.ENDED, plain(TRUE_END)]))
    overwrite(path, claim + rest)
    contents = journals.read(RUN)
    assert (contents.claim.user, contents.began_at, contents.end) == ("old", 2.5, TRUE_END)
    assert not contents.damage
    for length in range(len(claim + rest)):
        overwrite(path, (claim + rest)[:length])
        assert end_without_shepherd(journals).ending is Ending.LOST


def test_a_reused_file_never_yields_the_records_of_its_earlier_run(journals, path):
    second = RunId("a", 2, 1)
    journals.record_end(RUN, TRUE_END)
    earlier, inode = path.read_bytes(), path.stat().st_ino
    journals.note_closed(RUN)
    journals.discard(RUN)
    journals.create(second, JournalClaim(user="other"))
    assert os.stat(journals.path(second)).st_ino == inode
    assert (journals.read(second).claim.user, journals.read(second).end) == ("other", None)
    Path(journals.path(second)).write_bytes(earlier)  # As a power loss may leave it.
    contents = journals.read(second)
    assert (contents.claim, contents.end, contents.damage) == (JournalClaim(), None, "garbled")


def test_a_restarted_server_remembers_that_a_run_began_when_its_node_does_not():
    rig = Rig([1])
    number = rig.submit("low", rerunnable=False)
    rig.node_runs["n1"].clear()
    rig.restart()
    job = rig.store.job(number)
    assert (job.outcome.exit_status, job.attempts) == (exit_status.LOST, 1) and not rig.node_runs[
        "n1"
    ]

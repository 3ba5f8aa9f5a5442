"""Tests of running sendmail, with small shell scripts in its place."""

import asyncio
import os
import time

import pytest

from torsion.server import sendmail


def run(script, message=b""):
    asyncio.run(sendmail.run(["/bin/sh", "-c", script], message))


def test_the_message_is_the_programs_input(tmp_path):
    run(f"cat > {tmp_path}/message", b"hello\n")
    assert (tmp_path / "message").read_bytes() == b"hello\n"


@pytest.mark.parametrize(
    ("script", "kind", "text"),
    [
        ("echo try later >&2; exit 75", sendmail.MailDeferred, "sendmail exited with 75 try later"),
        ("exit 1", sendmail.MailFailed, "sendmail exited with 1"),
    ],
)
def test_only_a_temporary_failure_defers_the_message(script, kind, text):
    with pytest.raises(sendmail.MailFailed) as failure:
        run(script)
    assert (failure.type, str(failure.value)) == (kind, text)


def test_a_missing_program_is_a_failure(tmp_path):
    with pytest.raises(sendmail.MailFailed, match="No such file"):
        asyncio.run(sendmail.run([str(tmp_path / "sendmail")], b""))


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_hung_program_is_killed_and_reaped(tmp_path, monkeypatch, is_cancelled):
    pid_file = tmp_path / "pid"
    command = ["/bin/sh", "-c", f"echo $$ > {pid_file}; exec sleep 60"]

    async def run_until_stopped():
        # The message is larger than a pipe, and is never read.
        task = asyncio.create_task(sendmail.run(command, bytes(1 << 20)))
        while not (pid_file.exists() and pid_file.read_text()) and not task.done():
            await asyncio.sleep(0.01)
        if is_cancelled:
            await asyncio.sleep(0.5)
            task.cancel()
        await task

    monkeypatch.setattr(sendmail, "_TIMEOUT_S", 30 if is_cancelled else 1)
    with pytest.raises(asyncio.CancelledError if is_cancelled else sendmail.MailFailed):
        asyncio.run(run_until_stopped())
    deadline = time.monotonic() + 10
    while os.path.exists(f"/proc/{int(pid_file.read_text())}"):
        assert time.monotonic() < deadline
        time.sleep(0.01)

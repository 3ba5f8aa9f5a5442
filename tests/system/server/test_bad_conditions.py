"""Full disks, garbled clients and strangers."""

import os
import re
import resource
import shutil
import socket
import subprocess
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import msgspec
import pytest

from tests.support.findings import await_finding
from tests.support.shell import HOST, wait_until
from torsion.protocol import unix_socket
from torsion.protocol.framing import PROTOCOL_VERSION, FrameReader, frame

NOBODY = 65534


def needs_root(reason):
    if os.geteuid() != 0:
        pytest.skip(f"needs root, to {reason}")


def exchange(cluster, data):
    """Returns the server's first reply, or None if the server hangs up."""
    with closing(unix_socket.connect(cluster.paths.client_socket, 60)) as connection:
        with suppress(ConnectionError):  # A refusal can come before anything is sent.
            connection.sendall(data)
        reader = FrameReader()
        with suppress(ConnectionResetError):
            while received := connection.recv(65536):
                for payload in reader.feed(received):
                    return msgspec.msgpack.decode(payload)
    return None


def request(fields, request_id=b"1", version=PROTOCOL_VERSION):
    return frame(msgspec.msgpack.encode((version, request_id, fields)))


def test_a_retried_request_gets_the_first_answer_even_across_a_restart(cluster):
    submit = request(
        {"type": "submit", "script": b"true", "name": "a", "work_dir": b"/", "held": True}
    )
    first = exchange(cluster, submit)
    assert first["job_id"] == f"0.{HOST}"
    assert exchange(cluster, submit) == first
    cluster.kill("pbs_server")
    cluster.up()
    assert exchange(cluster, submit) == first
    assert cluster.states() == "H"


def test_garbled_input_is_refused_and_harms_nobody(cluster):
    with closing(unix_socket.connect(cluster.paths.client_socket, 60)) as stalled:
        stalled.sendall(b"\0\0\1\0half a frame")
        for data in (
            b"GET / HTTP/1.1\r\n\r\n",
            frame(b"\xc1"),
            frame(b"\x91" * 100_000),
            request({"type": "nosuch"}),
            request({"type": "submit", "script": 5}),
            request({"type": "listjobs", "resume": [2**64 - 1, 0]}),
            request({"type": "listjobs"}, version=99),
            request({"type": "submit", "script": b"x", "name": "a", "work_dir": b"/a\0b"}),
        ):
            assert exchange(cluster, data)["type"] == "problem"
        assert cluster.output_of("echo fine") == "fine\n"


def test_more_clients_than_descriptors_are_all_served(make_cluster):
    cluster = make_cluster()
    cluster.ok("sh", "-c", "ulimit -n 80; torsion up")
    idlers = [unix_socket.connect(cluster.paths.client_socket, 60) for _ in range(40)]
    assert exchange(cluster, b"")["type"] == "retry"
    waiting = cluster.spawn("qstat")
    for idler in idlers:
        idler.close()
    assert (waiting.communicate(), waiting.returncode) == (("", ""), 0)


def test_after_a_failed_commit_writes_are_refused_until_a_probe_succeeds(cluster):
    running, _ = cluster.start_gated(then="exit 7")
    server = cluster.daemon("pbs_server")
    unlimited = server.rlimit(resource.RLIMIT_FSIZE)
    server.rlimit(resource.RLIMIT_FSIZE, (1, unlimited[1]))
    refused = cluster.run("qsub", "-N", "refused", stdin="true")
    assert (refused.returncode, refused.stdout) == (164, "")
    assert "changes are refused until the store can be written" in refused.stderr
    cluster.open_gate()
    assert cluster.states() == "R"

    server.rlimit(resource.RLIMIT_FSIZE, unlimited)
    assert cluster.wait_for(running)["exit_status"] == "7"
    assert cluster.output_of("echo again") == "again\n"
    assert [job["Job_Name"] for job in cluster.jobs().values()] == ["STDIN", "STDIN"]


def test_a_node_that_cannot_start_jobs_rests_with_a_reason_and_returns(cluster):
    scripts = Path(cluster.paths.scripts)
    scripts.rmdir()
    scripts.touch()
    job = cluster.qsub("echo ran >> ran", "-d", ".", "-r", "n")
    wait_until(lambda: "Not a directory" in cluster.job(job).get("comment", ""))
    wait_until(lambda: re.search("comment = (backing off|withdrawn)", cluster.ok("pbsnodes")))
    scripts.unlink()
    attributes = cluster.wait_for(job)
    assert (attributes["exit_status"], attributes["start_count"]) == ("0", "1")
    assert (cluster.work / "ran").read_text() == "ran\n"


@pytest.fixture
def small_disk(tmp_path):
    needs_root("mount a small file system")
    directory = tmp_path / "disk"
    directory.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m,noexec", "tmpfs", directory]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    yield directory
    subprocess.run(["umount", "--lazy", directory], check=True)


@pytest.mark.parametrize("left_bytes", [1 << 20, 0])
def test_a_full_disk_refuses_new_jobs_and_keeps_the_old(small_disk, make_cluster, left_bytes):
    cluster = make_cluster(small_disk / "home")
    cluster.up()
    running, _ = cluster.start_gated(then="exit 7")
    held = cluster.qsub("true", "-h")
    filler = small_disk / "filler"
    with suppress(OSError):
        filler.write_bytes(bytes(shutil.disk_usage(small_disk).free - left_bytes))
    refused = cluster.run("qsub", stdin="true")
    assert (refused.returncode, refused.stdout) == (164, "")
    assert "full" in refused.stderr
    await_finding(cluster, "server", "full", "fix that")
    cluster.open_gate()
    if left_bytes:
        cluster.ok("qdel", held)
        cluster.wait_for(running)

    filler.unlink()
    assert cluster.wait_for(running)["exit_status"] == "7"
    wait_until(lambda: cluster.run("qsub", "-W", "block=true", stdin="true").returncode == 0)
    assert cluster.states() == ("CCC" if left_bytes else "CHC")


def test_starting_on_a_full_disk_says_so_and_goes_on_when_there_is_room(small_disk, make_cluster):
    cluster, filler = make_cluster(small_disk / "home"), small_disk / "filler"

    def start_without_room():
        with suppress(OSError):
            filler.write_bytes(bytes(shutil.disk_usage(small_disk).total))
        result = cluster.run("torsion", "up")
        filler.unlink()
        assert result.returncode == 1 and str(cluster.home) in result.stderr
        return result.stderr

    cluster.home.mkdir()
    assert "No space left" in start_without_room()
    cluster.up()
    cluster.ok("torsion", "down")
    assert "disk is full" in start_without_room()
    wait_until(lambda: cluster.run("qsub", "-W", "block=true", stdin="true").returncode == 0)


def test_a_personal_cluster_serves_its_owner_alone(make_cluster):
    needs_root("act as another user")
    with tempfile.TemporaryDirectory() as directory:
        cluster = make_cluster(directory)
        cluster.up()
        # With the files wide open, only the server's own check is left.
        os.chmod(directory, 0o755)
        os.chmod(cluster.paths.client_socket, 0o777)
        connection = socket.socket(socket.AF_UNIX)
        os.seteuid(NOBODY)
        try:
            connection.connect(cluster.paths.client_socket)
        finally:
            os.seteuid(0)
        with connection:
            (reply,) = FrameReader().feed(connection.recv(65536))
        assert msgspec.msgpack.decode(reply)["code"] == 159
        cluster.destroy()

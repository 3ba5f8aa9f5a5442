"""Input without an end, or without a bottom, gets a clear error."""

import io
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from tests.support.web import Web
from torsion.pbs.bounded_input import InputTooLarge, read_all, read_lines

# A command that did read without end would fail here, and leave the machine alone.
LIMITS = "ulimit -v 2000000 -f 100000"
RECORD = "01/01/2020 00:00:00;E;1.head;user=ada"
ENDLESS = [
    ("qmgr </dev/zero", "standard input is larger than 32mb"),
    ("torsion simulate /dev/zero", "/dev/zero has a line longer than 16mb"),
    ("gzip -1 </dev/zero | torsion simulate /dev/stdin", "has a line longer than 16mb"),
    ("torsion join - </dev/zero", "standard input has a line longer than 64kb"),
    ("torsion policy load /dev/zero", "/dev/zero is larger than 1mb"),
    ("torsion import /dev/zero", "it is not accounting records, and is larger than 16mb"),
    (f"(echo '{RECORD}'; cat /dev/zero) | torsion import -", "it has a line longer than 16mb"),
    ("TORSION_HOME=$PWD/other torsion restore /dev/zero", "/dev/zero is not a backup"),
    ("momctl -f /dev/zero -d 0", "/dev/zero is larger than 16mb"),
    ("PBS_JOBID=1.head PBS_NODEFILE=/dev/zero pbsdsh true", "/dev/zero is larger than 256mb"),
]


def test_each_command_refuses_endless_input(cluster):
    for command, complaint in ENDLESS:
        result = cluster.run("bash", "-c", f"{LIMITS}; {command}")
        assert (result.returncode, complaint in result.stderr) == (1, True), result
    submit_filter = cluster.work / "filter"
    submit_filter.write_text("#!/bin/sh\nexec yes\n")
    submit_filter.chmod(0o755)
    (cluster.home / "torque.cfg").write_text(f"SUBMITFILTER {submit_filter}\n")
    result = cluster.run("bash", "-c", f"{LIMITS}; echo true | qsub")
    assert f"the submit filter {submit_filter} made is larger than 4mb" in result.stderr
    assert cluster.ok("qstat") == ""


def test_deeply_nested_json_is_a_bad_request(cluster):
    web = Web(cluster)
    headers = {"Authorization": f"Bearer {web.token}", "Content-Type": "application/json"}
    deep = b"[" * 50_000 + b"]" * 50_000
    for body in (deep, b'{"script":' + deep + b"}", b'{"a":' * 50_000):
        with pytest.raises(HTTPError) as refusal:
            build_opener(ProxyHandler({})).open(Request(f"{web.url}/api/v1/jobs", body, headers))
        with refusal.value as response:
            assert response.status == 400 and b"nested too deeply" in response.read()
    assert web.ask("jobs") == (200, {"items": [], "next": None})
    web.stop()


def test_input_of_exactly_the_limit_is_read_whole():
    assert read_all(io.BytesIO(b"x" * 1024), 1024, "it") == b"x" * 1024
    assert list(read_lines(io.StringIO("abc\nd"), 4, 2, "it")) == ["abc\n", "d"]
    with pytest.raises(InputTooLarge, match="the log has more than 2 lines"):
        list(read_lines(io.StringIO("\n\n\n"), 4, 2, "the log"))

"""Submissions go on while other clients list a long queue."""

from contextlib import closing

import pytest

from torsion.client.session import Session

JOBS = 10_000


@pytest.mark.alone
def test_submissions_go_on_beside_full_listings_and_every_printed_id_exists(cluster):
    cluster.qmgr("set server scheduling = false")
    request = {"type": "submit", "script": b"true", "name": "filler", "work_dir": b"/"}
    with closing(Session(cluster.paths)) as session:
        for _ in range(JOBS // 1000):
            session.ask({"type": "submitmany", "jobs": [request] * 1000})
    loop = "until [ -e gate ]; do qstat -f -1 | grep -c '^Job Id'; done"
    pollers = [cluster.spawn("sh", "-c", loop) for _ in range(3)]
    counts = [int(poller.stdout.readline()) for poller in pollers]
    printed = [cluster.qsub("true") for _ in range(8)]
    cluster.open_gate()
    counts += [int(line) for poller in pollers for line in poller.stdout]
    assert all(JOBS <= count <= JOBS + len(printed) for count in counts)
    assert list(cluster.jobs(*printed)) == printed

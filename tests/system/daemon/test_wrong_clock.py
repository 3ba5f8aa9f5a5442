"""Daemons that run for a while with a clock that is far ahead."""

import shutil
import time
from pathlib import Path

import pytest

from tests.support.findings import await_finding, findings
from tests.support.shell import wait_until


@pytest.mark.skipif(not shutil.which("faketime"), reason="needs faketime")
def test_a_clock_that_is_ahead_prunes_nothing_and_the_files_recover(cluster):
    cluster.wait_for(early := cluster.qsub("true"))
    logs = list(cluster.home.glob("*_logs/*"))
    cluster.ok("torsion", "down")

    cluster.ok("faketime", "-f", "+100d", "torsion", "up")
    await_finding(cluster, "server", "its clock has jumped", serious=False)
    # Tidying removes this in the same turn as it prunes.
    (pointer := Path(cluster.paths.server_priv, "draft.1")).symlink_to(cluster.work / "none.1")
    wait_until(lambda: not pointer.is_symlink(), "a round of tidying")
    cluster.wait_for(cluster.qsub("true", "-W", f"depend=afterok:{early}"))
    cluster.ok("torsion", "down")

    cluster.up()
    assert cluster.job(early)["exit_status"] == "0" and all(path.exists() for path in logs)
    days = {time.strftime("%Y%m%d")}
    cluster.wait_for(late := cluster.qsub("true"))
    days.add(time.strftime("%Y%m%d"))
    files = Path(cluster.paths.accounting).iterdir()
    assert {path.name for path in files if f";{late};" in path.read_text()} <= days
    assert [job_id for _, job_id, _ in cluster.accounting("E")].count(late) == 1
    assert not any("clock" in finding["cause"] for finding in findings(cluster))

"""Parsl on a personal cluster."""

import pytest

from tests.clients.user import DELETED, NEVER_RAN

pytestmark = pytest.mark.parametrize("provider", ["torque", "pro"])


def test_apps_run_in_a_block_that_is_deleted_at_the_end(user, cluster, provider):
    # The workers make a socket in TMPDIR, and pytest's directory is too deep for that.
    cluster.qmgr("set server tmpdir = /tmp")
    seen = user.run("with_parsl.py", "compute", provider)
    assert seen["sum"] == sum(number**2 for number in range(20))
    assert seen["app's exit code"] == 7
    assert seen["during"] == ["RUNNING"]
    assert user.final_statuses() == {seen["job"]: DELETED}


def test_the_provider_follows_blocks_that_fail_and_are_cancelled(user, cluster, provider):
    """These providers have one state for every block that has ended."""
    seen = user.run("with_parsl.py", "fail_and_cancel", provider)
    assert seen["before"] == ["COMPLETED", "RUNNING", "HELD"]
    assert seen["cancelled"] == [True, True]
    failing, running, held = seen["jobs"]
    assert user.final_statuses() == {failing: 3, running: DELETED, held: NEVER_RAN}
    assert "broken\n" in [path.read_text() for path in cluster.work.glob("*.stderr")]

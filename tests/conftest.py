import os

import pytest
from hypothesis import settings

from tests.support.cluster import Cluster
from tests.support.shell import check_no_faults

settings.register_profile("untimed", deadline=None, suppress_health_check=["too_slow"])
settings.load_profile("untimed")


@pytest.fixture
def make_cluster(tmp_path):
    """Makes clusters that are not started yet, and cleans up after them."""
    made = []

    def make(home=None):
        made.append(Cluster(tmp_path / f"cluster{len(made)}", home))
        return made[-1]

    yield make
    for cluster in made:
        cluster.destroy()
    for cluster in made:
        check_no_faults(cluster.home)


@pytest.fixture
def cluster(make_cluster):
    started = make_cluster()
    started.up("--slots", "4")
    return started


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI provides all that the tests need, so a skip there means that something went untested."""
    report = yield
    if report.skipped and os.environ.get("TORSION_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"skipped, which TORSION_NO_SKIPS forbids: {report.longrepr}"
    return report

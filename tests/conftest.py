"""The fixtures that all tests share, and the order in which the tests run."""

import fcntl
import os
import shutil
import subprocess
from contextlib import closing

import pytest
from hypothesis import settings

from tests.support.checkpoints import Criu
from tests.support.cluster import Cluster
from tests.support.forked_commands import ForkedCommands
from tests.support.hosts import PATH
from tests.support.postgres import FOR_ALL_TESTS, Postgres
from tests.support.shell import PATIENCE_S, Shell, check_no_faults

# Each run tries the same examples, so that a failure is due to the change under test.
# TORSION_EXPLORE=1 tries others.
settings.register_profile(
    "untimed",
    deadline=None,
    suppress_health_check=["too_slow"],
    derandomize=not os.environ.get("TORSION_EXPLORE"),
)
settings.load_profile("untimed")

FORKS = ForkedCommands(timeout_s=4 * PATIENCE_S)
IN_MEMORY = ("tests/unit/", "tests/simulation/", "tests/fuzz/test_parsers.py")
# These have the longest tests, so they start before the other tests that need daemons.
LONGEST = (
    "tests/unit/store/",
    "tests/chaos/",
    "tests/shared/server/",
    "tests/system/web/",
    "tests/clients/",
)


def is_in_memory(test):
    """Returns whether the test runs no daemons, so that a busy machine cannot make it fail."""
    return test.nodeid.startswith(IN_MEMORY) and "postgres" not in test.nodeid


def pytest_collection_modifyitems(items):
    """Orders the tests so that no worker is idle for long.

    The tests marked `alone` go first, while the other workers run the in-memory tests.
    """

    def position(test):
        if test.get_closest_marker("alone"):
            return 0
        if is_in_memory(test):
            return 1
        return 2 if test.nodeid.startswith(LONGEST) else 3

    items.sort(key=position)


@pytest.fixture(autouse=True)
def share_of_the_machine(request, tmp_path_factory):
    """Keeps a test marked `alone` from starving the daemons of tests that set short time limits."""
    if is_in_memory(request.node):
        yield
        return
    directory = tmp_path_factory.getbasetemp()
    if os.environ.get("PYTEST_XDIST_WORKER"):
        directory = directory.parent
    with open(directory / "machine.lock", "w") as machine:
        # A test holds the turnstile while it waits, so that later tests cannot overtake it.
        with open(directory / "turnstile.lock", "w") as turnstile:
            fcntl.flock(turnstile, fcntl.LOCK_EX)
            alone = request.node.get_closest_marker("alone")
            fcntl.flock(machine, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Chooses how the test's commands start, before any of its fixtures runs one."""
    is_cold = item.get_closest_marker("cold_start") or os.environ.get("TORSION_TEST_COLD_START")
    Shell.forks = None if is_cold else FORKS


def pytest_sessionfinish():
    FORKS.close()


@pytest.fixture(scope="session")
def postgres():
    with closing(Postgres()) as started:
        yield started


@pytest.fixture(scope="session")
def namespaces():
    for tool in ("unshare", "nsenter", "setpriv", "ip", "nft"):
        if not shutil.which(tool, path=PATH):
            pytest.skip(f"needs {tool}")
    trial = ["unshare", "--net", "--uts", "--mount", "true"]
    if os.geteuid() != 0 or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("needs root, to make hosts of namespaces")


@pytest.fixture
def no_systemd():
    if os.path.isdir("/run/systemd/system"):
        pytest.skip("would change this machine's own systemd")


@pytest.fixture
def new_store(request):
    """Gives the URL of a new cluster's store, or None for SQLite."""
    return lambda: request.getfixturevalue("postgres").new_database() if FOR_ALL_TESTS else None


@pytest.fixture
def make_cluster(tmp_path, new_store):
    """Makes clusters that are not started yet, and cleans up after them."""
    clusters = []

    def make(home=None):
        clusters.append(Cluster(tmp_path / f"cluster{len(clusters)}", home, new_store))
        return clusters[-1]

    yield make
    for cluster in clusters:
        cluster.destroy()
    for cluster in clusters:
        check_no_faults(cluster.home)


@pytest.fixture
def cluster(make_cluster):
    started = make_cluster()
    started.up("--slots", "4")
    return started


@pytest.fixture
def criu(tmp_path):
    return Criu(tmp_path / "criu")


@pytest.fixture
def criu_cluster(make_cluster, criu):
    started = make_cluster()
    started.variables["PATH"] = f"{criu.directory}:{started.variables['PATH']}"
    started.up("--slots", "2")
    return started


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI provides all that the tests need, so a skip there means that something went untested."""
    report = yield
    if report.skipped and os.environ.get("TORSION_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"skipped, which TORSION_NO_SKIPS forbids: {report.longrepr}"
    return report

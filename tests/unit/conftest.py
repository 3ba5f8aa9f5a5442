"""The fixtures for clusters that live in the test's own process, on a rig."""

import pytest

from tests.support.rig_cluster import RigCluster


@pytest.fixture
def make_site(tmp_path_factory):
    """Makes clusters that live in this process."""
    return lambda nodes=None: RigCluster(tmp_path_factory.mktemp("site"), nodes)


@pytest.fixture
def site(make_site):
    """A cluster in this process, with the queue `batch` and one node of four slots."""
    return make_site()


@pytest.fixture
def alice(site):
    return site.login("alice", 2001, "lab")


@pytest.fixture
def bob(site):
    return site.login("bob", 2002)

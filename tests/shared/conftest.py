import os
import shutil
import subprocess

import pytest

from tests.support.hosts import PATH, started_network


@pytest.fixture(scope="session")
def namespaces():
    for tool in ("unshare", "nsenter", "setpriv", "ip", "nft"):
        if not shutil.which(tool, path=PATH):
            pytest.skip(f"needs {tool}")
    trial = ["unshare", "--net", "--uts", "--mount", "true"]
    if os.geteuid() != 0 or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("needs root, to make hosts of namespaces")


@pytest.fixture
def network(namespaces, tmp_path, new_store):
    with started_network(tmp_path, new_store()) as made:
        yield made


@pytest.fixture
def node(network):
    return network.add_node("n1")


@pytest.fixture
def nodes(network):
    return [network.add_node("n1"), network.add_node("n2")]


@pytest.fixture
def alice(network):
    return network.alice

"""The fixtures for shared clusters, whose hosts are made of namespaces. They need root."""

import pytest

from tests.support.hosts import started_network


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

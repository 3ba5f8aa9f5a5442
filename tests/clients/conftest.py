"""The fixtures for tests of other programs that drive Torsion."""

import pytest

from tests.clients.user import VENV, User


@pytest.fixture(scope="session")
def clients_installed():
    if not (VENV / "installed").exists():
        pytest.skip("needs dask-jobqueue, Parsl, PSI/J and Snakemake: run `make clients`")


@pytest.fixture
def user(clients_installed, cluster):
    return User(cluster)

"""The link to a PostgreSQL on another host is encrypted, unless the URL allows a plain one."""

import json
from contextlib import closing

import pytest

from tests.support.hosts import PORT, Network
from tests.support.postgres import Postgres
from tests.support.shell import python_program

ADVICE = "set up SSL in PostgreSQL, or add sslmode=disable to the URL"


@pytest.fixture
def site(namespaces, tmp_path):
    network = Network(tmp_path)
    try:
        with closing(Postgres(network.add_host("db"))) as postgres:
            yield network.add_host("head"), postgres
    finally:
        network.destroy()


def outcomes(host, cases):
    cases = [(f"postgresql://{rest}", variables) for rest, variables in cases]
    printed = host.root.ok(*python_program("try_postgres_urls.py"), stdin=json.dumps(cases))
    return printed.splitlines()


def test_only_the_url_can_allow_a_plain_link_to_another_host(site):
    head, postgres = site
    address = postgres.host.address
    with open(head.path("/etc/hosts"), "a") as file:
        file.write(f"{address} db\n")
    head.path("/tmp/services").write_text(
        f"[lax]\nhost={address}\nsslmode=disable\n[strict]\nhost=db\nsslmode=verify-full\n"
    )
    unasked = [
        (f"{address}/postgres", {}),
        ("db/postgres", {}),
        (f"localhost/postgres?hostaddr={address}", {}),
        (f"/postgres?host=/tmp&hostaddr={address}", {}),
        (f"127.0.0.1,{address}/postgres", {}),
        (f"/postgres?host=/tmp,{address}", {}),
        ("/postgres", {"PGHOST": address}),
        ("localhost/postgres", {"PGHOSTADDR": address}),
        ("db/postgres", {"PGSSLMODE": "disable"}),
        ("/postgres?service=lax", {}),
        ("/postgres", {"PGSERVICE": "lax"}),
    ]
    asked = [(f"db/postgres?sslmode={mode}", {}) for mode in ("disable", "allow", "prefer")]
    stricter = [("db/postgres", {"PGSSLMODE": "verify-full"}), ("/postgres?service=strict", {})]
    local = [
        ("localhost/postgres", {}),
        ("db/postgres?hostaddr=127.0.0.1", {}),
        (f"/postgres?host={postgres.directory}", {}),
        (f"{address},127.0.0.1/postgres", {}),
    ]

    found = outcomes(head, unasked + asked)
    assert [ADVICE in line for line in found[: len(unasked)]] == [True] * len(unasked), found
    assert found[len(unasked) :] == ["plain"] * len(asked)
    assert outcomes(postgres.host, local) == ["plain"] * len(local)

    init = ("torsion", "init", "--no-start", "--listen", f"{head.address}:{PORT}", "--store", "-")
    url = "postgresql://torsion:hush@db/postgres"
    refused = head.root.run(*init, stdin=url)
    assert refused.returncode == 1 and ADVICE in refused.stderr and "hush" not in refused.stderr

    postgres.offer_ssl()
    found = outcomes(head, unasked + stricter)
    assert found[: len(unasked)] == ["encrypted"] * len(unasked)
    assert ["root certificate" in line for line in found[len(unasked) :]] == [True, True], found
    head.root.ok(*init, stdin=url)

"""Two servers, their PostgreSQL, and emulated nodes, each on a host of its own."""

import signal
import sys
from contextlib import closing, contextmanager
from pathlib import Path
from unittest.mock import patch

import torsion
from tests.support.hosts import PORT, Network
from tests.support.postgres import Postgres
from tests.support.shell import wait_until

FLEET = Path(__file__).with_name("fleet.py")
FAULTS = ("kill", "freeze", "partition")


class Pair:
    """A leader and a standby that share one PostgreSQL."""

    def __init__(self, network, postgres):
        self.network, self.postgres, self.url = network, postgres, postgres.new_database()
        network.start(self.url)
        spare, token = network.add_host("spare"), network.token("--standby")
        spare.root.ok("torsion", "join", token, "--listen", f"{spare.address}:{PORT}")
        self.leader, self.standby = network.head, spare
        network.set("acl_roots = root")
        # Hosts learn the standby's address only when the leader has noticed the standby.
        wait_until(lambda: "spare" in self.roles(), "the leader to notice the standby")

    def add_fleet(self, count, slots):
        host, token = self.network.add_host("fleet"), self.network.token("--uses", "unlimited")
        fleet = host.root.spawn(
            sys.executable, "-c", FLEET.read_text(), token, "/tmp", str(count), str(slots)
        )
        assert fleet.stdout.readline() == "joined\n", fleet.stderr.read()
        self._begun = host.path("/tmp/begun")

    def begun(self):
        """Returns the job number and time of each run that has begun."""
        lines = map(str.split, self._begun.read_text().splitlines())
        return [(int(number), float(at)) for number, _, at in lines]

    @contextmanager
    def client(self, host):
        """Yields a client that acts as if it were on that host, and dials no other server."""
        with (
            patch("torsion.client.session.peers_of", lambda home: []),
            patch("torsion.client.session.host_name", lambda: host.name),
            torsion.Client(host.home, patience_s=120) as client,
        ):
            yield client

    @contextmanager
    def leader_fails(self, fault):
        """Has the leader fail within the block. Afterwards that server is back as the standby."""
        failed, self.leader, self.standby = self.leader, self.standby, self.leader
        server = failed.daemon("pbs_server")
        if fault == "kill":
            failed.kill("pbs_server")
        elif fault == "freeze":
            server.send_signal(signal.SIGSTOP)
        else:
            failed.cut_off("1-65535")
        yield failed
        if fault == "kill":
            failed.root.up()
        elif fault == "freeze":
            server.send_signal(signal.SIGCONT)
        else:
            failed.reconnect()
        wait_until(lambda: self.roles() == {self.leader.name: "leads", failed.name: "stands by"})

    def roles(self):
        """Returns the role of each server by its name, as `torsion status` shows it."""
        lines = self.leader.root.run("torsion", "status").stdout.splitlines()
        rows = [line[12:].split(", ") for line in lines if line.startswith("server  ")]
        return {row[0]: row[-1] for row in rows}


@contextmanager
def server_pair(directory):
    network = Network(directory)
    try:
        with closing(Postgres(network.add_host("db"))) as postgres:
            yield Pair(network, postgres)
    finally:
        network.destroy()
    network.check_no_faults()

"""The history of the cluster's utilisation and capacity, across restarts."""

from collections import Counter
from itertools import pairwise

import pytest
from msgspec import msgpack, to_builtins

from tests.support.rig import Rig
from torsion.protocol import requests
from torsion.protocol.api_types import Sample
from torsion.rules.events import Now
from torsion.server.utilisation_history import UtilisationHistory

DAY_S = 24 * 3600


class Server:
    """Stands in for the commit pipeline, and ticks the history as the leader does."""

    def __init__(self):
        self.rig = Rig([8])
        self.store = self.rig.store
        self.saves = Counter()
        self.is_refusing = False
        self.history = UtilisationHistory(self)

    @property
    def engine(self):
        return self.rig.engine

    @property
    def now(self):
        return self.rig.now.wall

    def save_cursor(self, name, cursor):
        if not self.is_refusing:
            self.saves[name] += 1
            self.engine.save_cursor(name, cursor)
        return not self.is_refusing

    def run(self, seconds, every_s=5):
        for _ in range(round(seconds / every_s)):
            self.rig.wait(every_s)
            self.history.tick(self.now)
            self.rig.commit()

    def crash(self, down_s=0):
        self.rig.now = Now(self.now + down_s, self.rig.now.uptime)
        self.rig.restart()
        self.history = UtilisationHistory(self)

    def samples(self):
        return self.history.samples(0)

    def gaps(self):
        """Returns the lengths of the gaps between samples. An overlap is a negative one."""
        gaps = (second.at - second.span_s - first.at for first, second in pairwise(self.samples()))
        return [gap for gap in gaps if gap]

    def set_node(self, **settings):
        assignments = [(key, "=", str(value)) for key, value in settings.items()]
        self.rig.ask(requests.Manage("set", "node", ["n1"], assignments))
        self.history.tick(self.now)
        self.rig.commit()


@pytest.fixture
def server():
    return Server()


def test_coarse_and_fine_samples_join_up_although_ticks_are_uneven(server):
    server.rig.submit("low", "walltime=10:00:00")
    server.run(3900, every_s=1.3)
    server.run(40, every_s=20)
    for _ in range(8):
        server.run(100)
        assert server.gaps() == []
    assert {sample.span_s for sample in server.samples()} == {5, 20, 600}
    assert sum(sample.started for sample in server.samples()) == 1


def test_a_crash_of_a_busy_server_loses_nothing_and_leaves_a_gap(server):
    server.rig.submit("low")
    server.run(700)
    server.crash(down_s=200)
    assert sum(sample.span_s for sample in server.samples()) == 700
    server.run(50)
    server.crash()
    server.run(10)
    assert [sample.span_s for sample in server.samples()] == [600, 100] + [5] * 12
    assert server.gaps() == [200]
    assert all(sample.used_slots == 1 for sample in server.samples())


def test_an_idle_server_writes_once_a_minute(server):
    server.run(590)
    assert server.saves == {"trend-unmerged": 10, "capacity": 1}
    server.crash()
    assert server.now - server.samples()[-1].at < 60


def test_what_the_store_refused_is_stored_later(server):
    server.is_refusing = True
    server.run(650)
    server.is_refusing = False
    server.run(5)
    server.crash()
    assert sum(sample.span_s for sample in server.samples()) == 655
    assert server.history.capacity.known_since is not None


def test_the_samples_of_the_first_release_are_read(server):
    old = to_builtins(Sample(server.now + 2, 4, 1, 0, 0, 0, 0))
    del old["span_s"]
    server.save_cursor("trend", msgpack.encode([old]))
    server.rig.commit()
    server.crash()
    server.run(10)
    assert [sample.span_s for sample in server.samples()] == [600, 3, 5]


def test_samples_are_kept_for_a_week(server):
    server.run(700)
    server.crash(down_s=7 * DAY_S - 50)
    server.run(5)
    assert [sample.at > server.now - 60 for sample in server.samples()] == [False, True]
    server.run(50)
    assert server.samples()[0].at > server.now - 60


def test_a_clock_that_is_set_back_makes_no_overlap(server):
    server.run(1300)
    server.rig.now = Now(server.now - 300, server.rig.now.uptime)
    server.run(700)
    assert server.samples()[-1].at == server.now and all(gap > 0 for gap in server.gaps())


def test_capacity_counts_drained_nodes_and_survives_a_crash(server):
    assert server.history.capacity.known_since is None
    assert server.history.capacity.slot_seconds(0, server.now) == 0
    server.run(5)
    began_at = server.now
    server.run(1000, every_s=500)
    server.set_node(np=2, state="offline")
    server.crash(down_s=100)
    capacity = server.history.capacity
    assert capacity.known_since == began_at
    assert capacity.slot_seconds(0, server.now) == 8 * 1000 + 2 * 100
    assert capacity.slot_seconds(began_at + 990, began_at + 1001) == 8 * 10 + 2


@pytest.mark.parametrize(("every_s", "max_steps"), [(1, 10), (400, 1000)])
def test_many_changes_of_capacity_are_merged_with_the_same_integral(server, every_s, max_steps):
    sizes = [1 + number % 7 for number in range(1100)]
    for slots in sizes:
        server.set_node(np=slots)
        server.rig.wait(every_s)
    assert len(msgpack.decode(server.store.cursor("capacity"))) <= max_steps
    integral = server.history.capacity.slot_seconds(0, server.now)
    assert integral == pytest.approx(sum(sizes) * every_s)


def test_capacity_is_remembered_for_as_long_as_jobs_are(server):
    remembered_s = server.rig.cluster.remembered_for_s()
    server.set_node(np=2)
    server.rig.wait(1000)
    server.set_node(np=3)
    changed_at = server.now
    server.run(remembered_s + 10, every_s=remembered_s + 10)
    capacity = server.history.capacity
    assert capacity.known_since == changed_at
    assert capacity.slot_seconds(server.now - remembered_s, server.now) == 3 * remembered_s

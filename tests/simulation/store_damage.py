"""Injects damage into the store's records, and models the admin who repairs it.

The repair also checks promise 9: only jobs with damaged records are set aside, and
`torsion doctor` names each of them.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from torsion.protocol.requests import Delete, Manage
from torsion.rules.events import Caller
from torsion.rules.explain import health_findings

if TYPE_CHECKING:
    from tests.simulation.world import World


class _Target(NamedTuple):
    """A table whose rows can be damaged."""

    table: str
    key_column: str
    query: str  # Selects each candidate row's key, and the number of the job that it is about.
    data_column: str = "record"


_TARGETS = (
    _Target(
        "jobs", "number", "SELECT number, number FROM jobs WHERE presence = 2 OR number % 5 = 0"
    ),
    _Target("specs", "number", "SELECT number, number FROM jobs WHERE presence = 2"),
    _Target("runs", "record", "SELECT record, number FROM runs WHERE live OR number % 5 = 0"),
    _Target(
        "contents",
        "digest",
        "SELECT script, number FROM specs JOIN jobs USING (number) WHERE presence = 2",
        data_column="content",
    ),
    _Target(
        "objects",
        "record",
        "SELECT record, CAST(name AS INTEGER) FROM objects"
        " WHERE kind IN ('progress', 'release', 'delivery')",
    ),
    _Target(
        "answers",
        "request_id",
        "SELECT request_id, NULL FROM answers ORDER BY rowid DESC LIMIT 3",
        data_column="answer",
    ),
)
_SETTINGS_QUERY = "SELECT kind, name FROM objects WHERE kind = 'node' OR name = 'batch'"
_ADMIN = Caller("root", 0, "root", "head", manager=True, operator=True)


class StoreDamage:
    """Truncates or deletes rows behind the server's back, and later repairs the cluster."""

    def __init__(self, world: World):
        self.world = world
        self.random = world.random
        self.store = world.server.store
        self._lost_settings = set()  # Pairs of a kind and a name.

    def damage_record(self):
        # A server that stays up may overwrite the damage without noticing it.
        if self.random.random() < 0.5:
            self.world.server.crash_server()
        if self.random.random() < 0.1:
            self._damage_settings()
        else:
            self._damage_row(self.random.choice(_TARGETS))

    def repair(self):
        """Deletes the jobs that doctor names as set aside, and restores the lost settings."""
        if self.world.users.unanswered or not self.world.cluster.damage:
            return
        self._delete_jobs_set_aside()
        self._restore_settings()

    def _damage_settings(self):
        kind, name = self.random.choice(self.store._rows(_SETTINGS_QUERY))
        self._lost_settings.add((kind, name))
        self._truncate("objects", "record", "kind = ? AND name = ?", (kind, name))

    def _damage_row(self, target: _Target):
        rows = self.store._rows(target.query)
        if not rows:
            return
        key, number = self.random.choice(rows)
        if number is not None:
            self.world.truth.damaged_jobs.add(number)
        condition = f"{target.key_column} = ?"
        if target.table in ("runs", "contents") and self.random.random() < 0.2:
            self.world.add_to_trace(f"deleted: {target.table} of job {number}")
            self.store._commit([(f"DELETE FROM {target.table} WHERE {condition}", (key,))])
        else:
            self._truncate(target.table, target.data_column, condition, (key,))

    def _truncate(self, table, column, condition, parameters):
        length = self.random.choice(("0", "1", f"length({column}) - 3"))
        truncated = f"ifnull(substr({column}, 1, {length}), x'')"
        statement = f"UPDATE {table} SET {column} = {truncated} WHERE {condition}"
        self.world.add_to_trace(f"damaged: {table} {parameters!r:.40}")
        self.store._commit([(statement, parameters)])

    def _delete_jobs_set_aside(self):
        cluster = self.world.cluster
        truth = self.world.truth
        jobs = [job for job in cluster.jobs.values() if job.set_aside and not job.outcome]
        if not jobs:
            return
        named = {finding.subject for finding in health_findings.general_findings(cluster, _ADMIN)}
        for job in jobs:
            assert job.number in truth.damaged_jobs, "9: a job with sound records was set aside"
            assert f"job {cluster.job_id(job)}" in named, "9: doctor omits a job that is set aside"
            # A job that is running is left to end by itself, with its true status.
            if job.number not in cluster.runs:
                truth.deletions_asked.add(job.number)
                self.world.users.send(Delete([str(job.number)]))

    def _restore_settings(self):
        cluster = self.world.cluster
        send = self.world.users.send
        for kind, name in sorted(self._lost_settings):
            if kind == "queue" and not cluster.queues[name].started:
                send(Manage("set", kind, [name], [("enabled", "=", "t"), ("started", "=", "t")]))
            elif kind == "node" and name in cluster.nodes and cluster.nodes[name].record.offline:
                send(Manage("set", kind, [name], [("state", "=", "free")]))

"""Damage to the store's records, and what an admin does about it on doctor's advice."""

from torsion.protocol.requests import Delete, Manage
from torsion.rules.events import Caller
from torsion.rules.explain import health_findings

_ADMIN = Caller("root", 0, "root", "head", manager=True, operator=True)
# Each finds rows that can be damaged: the key of each, and the number of the job that it is about.
_ROWS = {
    ("jobs", "number"): "SELECT number, number FROM jobs WHERE presence = 2 OR number % 5 = 0",
    ("specs", "number"): "SELECT number, number FROM jobs WHERE presence = 2",
    ("runs", "record"): "SELECT record, number FROM runs WHERE live OR number % 5 = 0",
    ("contents", "digest"): "SELECT script, number FROM specs JOIN jobs USING (number)"
    " WHERE presence = 2",
    ("objects", "record"): "SELECT record, CAST(name AS INTEGER) FROM objects"
    " WHERE kind IN ('progress', 'release', 'delivery')",
    ("answers", "request_id"): "SELECT request_id, NULL FROM answers ORDER BY rowid DESC LIMIT 3",
}
_COLUMNS = {"contents": "content", "answers": "answer"}  # The others call it "record".
_SETTINGS = "SELECT kind, name FROM objects WHERE kind = 'node' OR name = 'batch'"


class Damages:
    def __init__(self, world):
        self.world = world
        self.lost_settings = set()  # Kinds and names.

    def damage_a_record(self):
        """The server is often restarted at once. Otherwise it may overwrite the damage unseen."""
        world, random = self.world, self.world.random
        if random.random() < 0.5:
            world.crash_server()
        if random.random() < 0.1:
            kind, name = random.choice(world.store._rows(_SETTINGS))
            self.lost_settings.add((kind, name))
            self._cut_short("objects", "kind = ? AND name = ?", kind, name)
            return
        table, key_column = random.choice(list(_ROWS))
        if rows := world.store._rows(_ROWS[table, key_column]):
            key, number = random.choice(rows)
            if number is not None:
                world.truth.damaged.add(number)
            if table in ("runs", "contents") and random.random() < 0.2:
                world.trace.append(f"{world.time:.3f} deleted: {table} of job {number}")
                world.store._commit([(f"DELETE FROM {table} WHERE {key_column} = ?", (key,))])
            else:
                self._cut_short(table, f"{key_column} = ?", key)

    def repair(self):
        """Deletes the jobs that doctor names as set aside, and puts lost settings back."""
        world, cluster = self.world, self.world.engine.cluster
        if world.unanswered or not cluster.damage:
            return
        aside = [job for job in cluster.jobs.values() if job.set_aside and not job.outcome]
        findings = health_findings.general_findings(cluster, _ADMIN) if aside else ()
        named = {finding.subject for finding in findings}
        for job in aside:
            assert job.number in world.truth.damaged, "9: a job with sound records was set aside"
            assert f"job {cluster.job_id(job)}" in named, "9: doctor omits a job that is set aside"
            # What runs of it is left to end by itself, with its true status.
            if job.number not in cluster.runs:
                world.truth.deletions_asked.add(job.number)
                world.request(Delete([str(job.number)]))
        for kind, name in sorted(self.lost_settings):
            if kind == "queue" and not cluster.queues[name].started:
                settings = [("enabled", "=", "t"), ("started", "=", "t")]
                world.request(Manage("set", kind, [name], settings))
            elif kind == "node" and name in cluster.nodes and cluster.nodes[name].record.offline:
                world.request(Manage("set", kind, [name], [("state", "=", "free")]))

    def _cut_short(self, table, condition, *parameters):
        column = _COLUMNS.get(table, "record")
        kept = self.world.random.choice(("0", "1", f"length({column}) - 3"))
        rest = f"ifnull(substr({column}, 1, {kept}), x'')"
        query = f"UPDATE {table} SET {column} = {rest} WHERE {condition}"
        self.world.trace.append(f"{self.world.time:.3f} damaged: {table} {parameters!r:.40}")
        self.world.store._commit([(query, parameters)])

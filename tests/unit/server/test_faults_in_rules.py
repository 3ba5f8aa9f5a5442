"""An exception in a rule affects only its own request, job or node, and never recurs for ever."""

import asyncio
from contextlib import closing
from itertools import count

import pytest

from tests.support.rig import submission
from torsion import __version__
from torsion.model.run import Ending, RunEnd
from torsion.model.settings import Hardware
from torsion.pbs import exit_status
from torsion.protocol import node_messages
from torsion.protocol.framing import PROTOCOL_VERSION
from torsion.protocol.replies import Problem, Retry
from torsion.protocol.requests import Delete, Hold
from torsion.rules import timeouts
from torsion.rules.events import (
    Caller,
    DisconnectNode,
    NodeMessageReceived,
    SendOrder,
    SendReply,
    Tick,
)
from torsion.rules.explain import damage_findings
from torsion.rules.jobs import submit_job
from torsion.rules.runs import reconcile, start_run
from torsion.server.commit.engine import create_cluster
from torsion.server.commit.pipeline import Pipeline
from torsion.store.interface import StoreDamaged
from torsion.store.sqlite import IN_MEMORY, SqliteStore


class Server:
    """The real pipeline, with two nodes of two slots and clients that ask again when told to."""

    def __init__(self, store):
        self.pipeline = Pipeline(store)
        self.task = asyncio.create_task(self.pipeline.run(self._perform, self._drop_connections))
        self.closed_connections = []
        self.drop_count = 0  # How often the pipeline has asked to drop every connection.
        self.runs = {0: {}, 1: {}}  # By connection number, and then by run id.
        self._replies = {}
        self._numbers = count()

    @property
    def cluster(self):
        return self.pipeline.engine.cluster

    async def connect(self, number):
        hardware = Hardware(2, 2**33, 2, version=__version__)
        self.send_from_node(
            number, node_messages.Hello(PROTOCOL_VERSION, f"n{number}", "boot", 1, hardware)
        )
        await self.report(number)

    async def report(self, number):
        self.send_from_node(
            number,
            node_messages.Report(0, 0, node_messages.NodeLoad(), list(self.runs[number].values())),
        )
        await self.settle()

    def send_from_node(self, number, message):
        self.pipeline.apply(NodeMessageReceived(number, f"n{number}", message))

    async def ask(self, request, user="ada"):
        caller = Caller(user, 1, "lab", "head", True, True)
        request_id = b"%d" % next(self._numbers)
        while True:
            client = next(self._numbers)
            reply = asyncio.get_running_loop().create_future()
            self._replies[client] = reply
            self.pipeline.run_step(
                lambda engine, now, client=client: engine.take_request(
                    client, caller, request_id, request, now
                )
            )
            if not isinstance(await reply, Retry):
                return reply.result()

    async def settle(self):
        """Waits for earlier work, by making requests that are refused and so change nothing."""
        for _ in range(3):
            await self.ask(Delete(["999"]), "nobody")

    def findings(self):
        root = Caller("root", 0, "root", "head", True, True)
        return [finding.cause for finding in damage_findings.findings(self.cluster, root)]

    def _perform(self, effects):
        for effect in effects:
            if isinstance(effect, SendReply):
                self._replies.pop(effect.client).set_result(effect.reply)
            elif isinstance(effect, DisconnectNode):
                self.closed_connections.append(effect.connection_id)
            elif isinstance(effect, SendOrder) and isinstance(effect.order, node_messages.Start):
                self.runs[effect.connection_id][effect.order.run] = node_messages.RunStatus(
                    effect.order.run, session=1
                )

    def _drop_connections(self):
        self.drop_count += 1


def with_server(test):
    """Runs an async test with a `Server`, and checks that its connections were not dropped."""

    async def run(monkeypatch):
        with closing(SqliteStore(IN_MEMORY)) as store:
            create_cluster(store, "head", "0")
            server = Server(store)
            try:
                for number in server.runs:
                    await server.connect(number)
                await asyncio.wait_for(test(server, monkeypatch), 60)
                assert server.drop_count == 0
            finally:
                server.task.cancel()
                await asyncio.wait([server.task])

    return lambda monkeypatch: asyncio.run(run(monkeypatch))


def break_rule(monkeypatch, module, name, when):
    """Makes a rule raise after it has done its work, so that it leaves memory changed."""
    rule = getattr(module, name)

    def broken(cluster, *arguments):
        result = rule(cluster, *arguments)
        if when(*arguments):
            subject = arguments[0] if arguments else None
            raise ZeroDivisionError(f"broken on {type(subject).__name__}")
        return result

    monkeypatch.setattr(module, name, broken)


def new_job(**fields):
    return submission("batch", **fields)


@with_server
async def test_a_failing_request_is_refused_alone(server, monkeypatch):
    break_rule(monkeypatch, submit_job, "submit", lambda caller, *_: caller.user == "eve")
    before, bad, after = await asyncio.gather(
        server.ask(new_job()), server.ask(new_job(), "eve"), server.ask(new_job())
    )
    assert isinstance(bad, Problem) and "internal fault, and nothing was changed" in bad.cause
    assert {before.job_id, after.job_id} == {"0.head", "1.head"}
    assert [job.state for job in server.cluster.jobs.values()] == ["R", "R"]
    assert server.closed_connections == [] and all(
        node.ready for node in server.cluster.nodes.values()
    )
    assert "internal fault in a request of eve (ZeroDivisionError" in server.findings()[0]


@with_server
async def test_a_request_that_cannot_be_stored_is_found_among_those_of_its_batch(server, _):
    good, bad = await asyncio.gather(
        server.ask(new_job()), server.ask(new_job(project="\ud800"), "eve")
    )
    assert good.job_id == "0.head" and isinstance(bad, Problem)
    assert list(server.cluster.jobs) == [0] and server.closed_connections == []


@with_server
async def test_pruning_that_hits_a_damaged_page_stops_and_all_else_goes_on(server, monkeypatch):
    store = server.pipeline.store
    prepare = store.prepare

    def failing(changes):
        if changes.pruning:
            raise StoreDamaged("database disk image is malformed")
        return prepare(changes)

    monkeypatch.setattr(store, "prepare", failing)
    for expected in ("0.head", "1.head"):
        server.pipeline.run_step(lambda engine, now: engine.prune(now, 0))
        assert (await server.ask(new_job())).job_id == expected
    assert "a page of the store is damaged" in server.findings()[0]


@with_server
async def test_jobs_that_make_the_scheduler_fail_are_set_aside(server, monkeypatch):
    break_rule(monkeypatch, start_run, "start", lambda job, *_: job.request_group.user == "eve")
    await asyncio.gather(*(server.ask(new_job(), user) for user in ("eve", "eve", "eve", "ada")))
    await server.settle()
    jobs = server.cluster.jobs.values()
    assert sorted((job.request_group.user, job.state) for job in jobs) == [
        ("ada", "R"),
        *[("eve", "H")] * 3,
    ]
    assert server.cluster.server.scheduling and server.closed_connections == []
    assert "set aside because the server hit an internal fault" in server.findings()[0]

    monkeypatch.undo()
    await server.ask(Hold([], "s", release=True, everything=True), "eve")
    assert [job.state for job in server.cluster.jobs.values()] == ["R"] * 4


@with_server
async def test_a_run_whose_every_report_fails_is_given_up(server, monkeypatch):
    for _ in range(2):
        await server.ask(new_job())
    break_rule(
        monkeypatch, reconcile, "_take_progress", lambda part, _: part.live.record.number == 0
    )
    for _ in range(4):
        await server.report(0)
    assert server.pipeline.store.job(0).outcome.exit_status == exit_status.LOST
    number = next(
        number for number, runs in server.runs.items() if any(run.number == 1 for run in runs)
    )
    (run_id,) = [run for run in server.runs[number] if run.number == 1]
    server.send_from_node(
        number,
        node_messages.Update(node_messages.RunStatus(run_id, end=RunEnd(Ending.FINISHED, "", 4))),
    )
    await server.settle()
    assert server.pipeline.store.job(1).outcome.exit_status == 4


@with_server
async def test_a_node_whose_every_report_fails_is_refused(server, monkeypatch):
    break_rule(monkeypatch, reconcile, "compare_report", lambda node, _: node.record.name == "n1")
    for _ in range(4):
        await server.report(1)
    assert (
        server.closed_connections == [1]
        and "internal fault" in server.cluster.hosts.refusals["n1"].cause
    )
    assert server.cluster.nodes["n0"].ready


@with_server
async def test_a_fault_that_nothing_explains_stops_the_server_instead_of_looping(
    server, monkeypatch
):
    break_rule(monkeypatch, timeouts, "tick", lambda: True)
    while not server.task.done():
        server.pipeline.apply(Tick())
        await asyncio.sleep(0.01)
    with pytest.raises(StoreDamaged, match="keeps hitting an internal fault"):
        server.task.result()

"""The ways into the server's rules. What they decide collects in the cluster's batch."""

from contextlib import suppress

from msgspec import msgpack

from torsion.cluster import (
    control,
    deadlines,
    dependencies,
    enrolment,
    jobs,
    management,
    reconcile,
    service,
    starting,
    submission,
)
from torsion.cluster.events import (
    Answer,
    Asked,
    Batch,
    Enrolling,
    Event,
    Heard,
    LinkClosed,
    Now,
    Refused,
)
from torsion.cluster.state import Cluster
from torsion.model.records import Snapshot
from torsion.pbs import errors
from torsion.pbs.depend import parse_depend
from torsion.pbs.ids import JobRef, parse_id
from torsion.scheduler import first_fit
from torsion.wire.requests import (
    Change,
    Delete,
    Hold,
    MakeToken,
    Problem,
    Reply,
    RevokeToken,
    Submit,
)


def recover(snapshot: Snapshot, now: Now) -> Cluster:
    cluster = Cluster(snapshot.server, now)
    cluster.queues = {queue.name: queue for queue in snapshot.queues}
    cluster.tokens = {token.name: token for token in snapshot.tokens}
    for node in snapshot.nodes:
        service.define(cluster, node)
    for job in snapshot.jobs:
        job.shape = cluster.intern(job.shape)
        cluster.jobs[job.number] = job
        dependencies.start_awaiting(cluster, job)
        jobs.line_up(cluster, job)
    for run in snapshot.runs:
        starting.adopt(cluster, run)
    return cluster


def apply(cluster: Cluster, event: Event, now: Now) -> None:
    cluster.now = now
    if isinstance(event, Heard):
        reconcile.hear(cluster, event)
    elif isinstance(event, Asked):
        _answer(cluster, event)
    elif isinstance(event, LinkClosed):
        reconcile.link_closed(cluster, event)
    elif isinstance(event, Enrolling):
        enrolment.enrol(cluster, event)
    elif isinstance(event, Refused):
        enrolment.note_refusal(cluster, event.name, event.address, event.cause)
    else:
        deadlines.tick(cluster)
    dependencies.settle(cluster)


def close_batch(cluster: Cluster, now: Now) -> Batch:
    """Schedules once for all the batch's events, so a job starts in the commit that allows it."""
    cluster.now = now
    if cluster.needs_scheduling and cluster.server.scheduling:
        queues = cluster.queues
        starts = first_fit.starts(
            cluster.waiting, cluster.capacity, lambda shape: queues[shape.queue].started
        )
        for number, allotments in starts:
            starting.start(cluster, cluster.jobs[number], allotments)
    cluster.needs_scheduling = False
    return cluster.take_batch()


def jobs_named(cluster: Cluster, request: Change) -> list[JobRef]:
    """What to look up for `Asked.recalled`. Bad ids are left for the rules to refuse."""
    server = cluster.server.name
    named: list[JobRef] = []
    if isinstance(request, Submit) and request.depend:
        with suppress(errors.PbsError):
            named += (ref for _, ref in parse_depend(request.depend, server))
    elif isinstance(request, Delete | Hold):
        for text in request.jobs:
            with suppress(errors.PbsError):
                named.append(parse_id(text, server))
    return named


def _answer(cluster: Cluster, event: Asked) -> None:
    try:
        reply = _change(cluster, event)
    except errors.PbsError as error:
        reply = Problem(error.code, error.text, error.cause)
    else:
        key = (event.caller.user, event.request_id)
        cluster.changes.answers[key] = (cluster.now.wall, msgpack.encode(reply))
    cluster.effects.append(Answer(event.client, reply))


def _change(cluster: Cluster, event: Asked) -> Reply:
    request = event.request
    if isinstance(request, Submit):
        if event.shortage:
            raise errors.refusal(errors.SYSTEM, event.shortage)
        return submission.submit(cluster, event.caller, request, event.recalled)
    if isinstance(request, Delete):
        return control.delete(cluster, event.caller, request, event.recalled)
    if isinstance(request, Hold):
        return control.hold(cluster, event.caller, request, event.recalled)
    if isinstance(request, MakeToken):
        return enrolment.make_token(cluster, event.caller, request)
    if isinstance(request, RevokeToken):
        return enrolment.revoke_token(cluster, event.caller, request)
    return management.manage(cluster, event.caller, request)

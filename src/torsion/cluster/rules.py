"""The ways into the server's rules. What they decide collects in the cluster's batch."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import msgpack

from torsion.cluster import (
    alteration,
    api_tokens,
    checkpoints,
    configuring,
    control,
    deadlines,
    deliveries,
    dependencies,
    enrolment,
    images,
    importing,
    jobs,
    management,
    preempting,
    reconcile,
    releases,
    reserving,
    routing,
    service,
    starting,
    steering,
    submission,
    suspension,
)
from torsion.cluster.events import (
    Answer,
    Asked,
    Batch,
    Caller,
    DeliveryAnswered,
    DeliveryDue,
    Enrolling,
    Event,
    Heard,
    LinkClosed,
    Now,
    Recalled,
    Refused,
    Routable,
)
from torsion.cluster.state import Cluster
from torsion.model.records import Snapshot
from torsion.model.request import StandIn
from torsion.model.run import Allotment
from torsion.pbs import errors
from torsion.pbs.depend import parse_depend
from torsion.pbs.ids import JobRef, parse_id, split_range
from torsion.scheduler import passes
from torsion.scheduler.standing import Zone
from torsion.wire import requests
from torsion.wire.replies import Problem, Reply, Unfiltered
from torsion.wire.requests import Change

_ON_JOBS: dict[type, Callable[[Cluster, Caller, Any, Recalled], Reply]] = {
    requests.Submit: submission.submit,
    requests.SubmitMany: submission.submit_many,
    requests.Delete: control.delete,
    requests.Hold: control.hold,
    requests.Alter: alteration.alter,
    requests.Swap: alteration.swap,
    requests.Move: routing.move,
    requests.Signal: steering.signal,
    requests.Checkpoint: checkpoints.checkpoint,
    requests.Rerun: steering.rerun,
    requests.RunNow: steering.run_now,
    requests.Prioritise: steering.prioritise,
    requests.Release: control.release,
}


_OF_THE_CLUSTER: dict[type, Callable[[Cluster, Caller, Any], Reply]] = {
    requests.Manage: management.manage,
    requests.MakeToken: enrolment.make_token,
    requests.RevokeToken: enrolment.revoke_token,
    requests.MakeApiToken: api_tokens.make,
    requests.RevokeApiToken: api_tokens.revoke,
    requests.Configure: configuring.configure,
    requests.Import: importing.take_over,
    requests.Reserve: reserving.reserve,
    requests.Unreserve: reserving.release,
}


def recover(snapshot: Snapshot, now: Now, zone: Zone) -> Cluster:
    cluster = Cluster(snapshot.server, snapshot.configuration, snapshot.ledgers, zone, now)
    cluster.queues.update({queue.name: queue for queue in snapshot.queues})
    cluster.scheduler.reservations = {it.name: it for it in snapshot.reservations}
    cluster.tokens = {token.name: token for token in snapshot.tokens}
    cluster.api_tokens = {token.name: token for token in snapshot.api_tokens}
    for node in snapshot.nodes:
        service.define(cluster, node)
    for progress in snapshot.progress:
        images.enter(cluster, progress)
    for litter in snapshot.litter:
        cluster.litter.setdefault(litter.node, {})[litter.key] = litter
    for delivery in snapshot.deliveries:
        deliveries.enter(cluster, delivery)
    for job in snapshot.jobs:
        jobs.enter(cluster, job)
        dependencies.start_awaiting(cluster, job)
        jobs.line_up(cluster, job)
    releases.recover(cluster, snapshot.runs, snapshot.releases)
    for run in snapshot.runs:
        starting.adopt(cluster, run)
    for number in cluster.suspended:
        jobs.line_up(cluster, cluster.jobs[number])
    cluster.scheduler.catch_up(now.wall)
    return cluster


def apply(cluster: Cluster, event: Event, now: Now) -> None:
    cluster.now = now
    if isinstance(event, Heard):
        reconcile.hear(cluster, event)
    elif isinstance(event, Asked):
        _answer(cluster, event)
    elif isinstance(event, Routable):
        routing.try_route(cluster, event)
    elif isinstance(event, DeliveryDue):
        deliveries.order(cluster, event)
    elif isinstance(event, DeliveryAnswered):
        deliveries.take_answer(cluster, event)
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
    scheduler = cluster.scheduler
    if cluster.needs_scheduling and cluster.server.scheduling:
        if scheduler.policy.preempts or scheduler.promises or scheduler.preemption_unfinished:
            preempting.make_room(cluster)
        for job, allotments in passes.starts(scheduler, now.wall, cluster.save_job):
            if stand_in := job.shape.stand_in:
                _continue(cluster, stand_in, allotments)
            else:
                starting.start(cluster, job, allotments)
    cluster.needs_scheduling = cluster.server.scheduling and scheduler.due_at <= now.wall
    # Usage is kept while fairshare is off too, but then it is not worth a row in every commit.
    if cluster.changes.tidying:
        scheduler.fairshare.forget_idle(now.wall)
    if scheduler.policy.fairshare or cluster.changes.tidying:
        cluster.changes.ledgers = scheduler.fairshare.take_changes()
    return cluster.take_batch()


def jobs_named(cluster: Cluster, request: Change) -> list[JobRef]:
    """What to look up for `Asked.recalled`. Bad ids are left for the rules to refuse."""
    server = cluster.server.name
    named: list[JobRef] = []
    if isinstance(request, requests.SubmitMany):
        return list(
            {ref: None for job in request.jobs if job.depend for ref in jobs_named(cluster, job)}
        )
    if isinstance(request, requests.Options) and request.depend:
        with suppress(errors.PbsError):
            depend = parse_depend(request.depend, server)
            named += (term.job for term in (*depend.after, *depend.before))
    if isinstance(request, requests.JobChange | requests.Swap):
        for text in request.jobs:
            with suppress(errors.PbsError):
                named.append(parse_id(split_range(text)[0], server))
    return named


def _continue(cluster: Cluster, stand_in: StandIn, allotments: tuple[Allotment, ...]) -> None:
    job, element = cluster.jobs[stand_in.number], stand_in.element
    if stand_in.suspended:
        live = cluster.runs_of[job.number][element]
        suspension.resume(cluster, live, allotments, "now that its slots are free")
    else:
        position = job.array.position(element) if job.array and element is not None else None
        starting.start(cluster, job, allotments, position)


def _answer(cluster: Cluster, event: Asked) -> None:
    request, program = event.request, cluster.server.submit_filter
    if program and not all(it.filtered for it in submission.submissions_in(request)):
        cluster.effects.append(Answer(event.client, Unfiltered(program)))
        return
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
    if event.shortage:
        raise errors.refusal(errors.SYSTEM, event.shortage)
    if change := _OF_THE_CLUSTER.get(type(request)):
        return change(cluster, event.caller, request)
    return _ON_JOBS[type(request)](cluster, event.caller, request, event.recalled)

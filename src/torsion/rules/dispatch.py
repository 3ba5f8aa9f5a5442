"""The ways into the server's rules. What they decide collects in the cluster's batch."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import msgpack

from torsion.model.resource_request import ResumePlaceholder
from torsion.model.run import Allocation
from torsion.pbs import errors
from torsion.pbs.depend import parse_depend
from torsion.pbs.ids import JobRef, parse_id, split_range
from torsion.protocol import requests
from torsion.protocol.replies import Problem, Reply, Unfiltered
from torsion.protocol.requests import Change
from torsion.rules import timeouts
from torsion.rules.admin import (
    admin_reservations,
    api_tokens,
    qmgr,
    retire_standby,
    scheduler_config,
    torque_import,
)
from torsion.rules.checkpoint import checkpoint_requests
from torsion.rules.events import (
    Batch,
    Caller,
    DeliveryAnswered,
    DeliveryDue,
    Event,
    FinishedJobs,
    HostRefused,
    JoinRequested,
    NodeDisconnected,
    NodeMessageReceived,
    Now,
    RequestReceived,
    RoutingDue,
    SendReply,
)
from torsion.rules.jobs import (
    bulk_steps,
    delete_hold,
    dependencies,
    modify_job,
    routing,
    signal_rerun_run,
    submit_job,
)
from torsion.rules.jobs.bulk_request import BulkRequest, Steps
from torsion.rules.jobs.job_action import JobAction
from torsion.rules.nodes import join_cluster
from torsion.rules.runs import output_delivery, preempt_run, reconcile, start_run, suspend_run
from torsion.rules.state import Cluster

_ON_JOBS: dict[type, Callable[[Cluster, Caller, Any, FinishedJobs], JobAction]] = {
    requests.Delete: delete_hold.delete,
    requests.Hold: delete_hold.hold,
    requests.Alter: modify_job.alter,
    requests.Move: routing.move,
    requests.Signal: signal_rerun_run.signal,
    requests.Checkpoint: checkpoint_requests.checkpoint,
    requests.Rerun: signal_rerun_run.rerun,
    requests.RunNow: signal_rerun_run.run_now,
    requests.SetPriority: signal_rerun_run.prioritise,
    requests.ReleaseHolds: delete_hold.release,
}


_OF_THE_CLUSTER: dict[type, Callable[[Cluster, Caller, Any], Reply]] = {
    requests.Manage: qmgr.manage,
    requests.MakeToken: join_cluster.make_token,
    requests.RevokeToken: join_cluster.revoke_token,
    requests.RetireStandby: retire_standby.retire,
    requests.MakeApiToken: api_tokens.make,
    requests.RevokeApiToken: api_tokens.revoke,
    requests.Configure: scheduler_config.configure,
    requests.Import: torque_import.take_over,
    requests.Reserve: admin_reservations.reserve,
    requests.Unreserve: admin_reservations.release,
}


def apply(cluster: Cluster, event: Event, now: Now) -> None:
    cluster.set_time(now)
    if isinstance(event, NodeMessageReceived):
        reconcile.hear(cluster, event)
    elif isinstance(event, RequestReceived):
        _answer(cluster, event)
    elif isinstance(event, RoutingDue):
        routing.try_route(cluster, event)
    elif isinstance(event, DeliveryDue):
        output_delivery.order(cluster, event)
    elif isinstance(event, DeliveryAnswered):
        output_delivery.take_answer(cluster, event)
    elif isinstance(event, NodeDisconnected):
        reconcile.link_closed(cluster, event)
    elif isinstance(event, JoinRequested):
        join_cluster.enrol(cluster, event)
    elif isinstance(event, HostRefused):
        join_cluster.note_refusal(cluster, event.name, event.address, event.cause)
    else:
        timeouts.tick(cluster)
    dependencies.settle(cluster)


def take_step(cluster: Cluster, bulk: BulkRequest) -> bool:
    """Returns whether the request has more steps. After the last one it is answered."""
    try:
        bulk.steps = bulk.steps or _steps_of(cluster, bulk)
        bulk.next_part = next(bulk.steps)
    except StopIteration as finished:
        reply: Reply = finished.value
        _keep_answer(cluster, bulk.caller, bulk.request_id, reply)
    except errors.PbsError as error:
        reply = Problem(error.code, error.text, error.cause)
    else:
        return True
    cluster.bulk_requests.remove(bulk)
    cluster.effects += (SendReply(client, reply) for client in bulk.clients)
    for dependency, met in bulk.postponed.items():
        cluster.dependants.decide(dependency, met=met)
    dependencies.settle(cluster)
    return False


def close_batch(cluster: Cluster, now: Now, *, schedules: bool = True) -> Batch:
    """Schedules once for all the batch's events, so a job starts in the commit that allows it."""
    cluster.set_time(now)
    scheduler = cluster.scheduler
    dependencies.settle(cluster)
    scheduler.continue_review(now.wall)
    if schedules:
        if cluster.needs_scheduling and cluster.server.scheduling:
            _schedule(cluster)
        cluster.needs_scheduling = cluster.server.scheduling and scheduler.due_at <= now.wall
    # Usage is kept while fairshare is off too, but then it is not worth a row in every commit.
    if cluster.changes.tidying:
        scheduler.purge_fairshare(now.wall)
    if scheduler.policy.fairshare or cluster.changes.tidying:
        cluster.changes.ledgers = scheduler.fairshare.take_changes()
    return cluster.take_batch()


def has_work_left(cluster: Cluster) -> bool:
    """Whether another batch should follow at once, even if nothing else happens."""
    scheduler = cluster.scheduler
    if scheduler.is_reviewing or (cluster.needs_scheduling and scheduler.has_work_left):
        return True
    return bool(cluster.bulk_requests) or cluster.dependants.has_news


def demand_for_filter(cluster: Cluster, request: Change) -> Unfiltered | None:
    program = cluster.server.submit_filter
    if program and not all(each.filtered for each in submit_job.submissions_in(request)):
        return Unfiltered(program)
    return None


def jobs_named(cluster: Cluster, request: Change) -> list[JobRef]:
    """The jobs that a request changes. Bad ids are left for the rules to refuse."""
    named: list[JobRef] = []
    if isinstance(request, requests.JobChange | requests.Swap):
        for text in request.jobs:
            with suppress(errors.PbsError):
                named.append(parse_id(split_range(text)[0], cluster.server.name))
    return named


def parents_named(cluster: Cluster, request: Change) -> list[JobRef]:
    """The jobs in a request's dependencies. Bad ones are left for the rules to refuse."""
    if isinstance(request, requests.SubmitMany):
        return [ref for job in request.jobs if job.depend for ref in parents_named(cluster, job)]
    if isinstance(request, requests.Options) and request.depend:
        with suppress(errors.PbsError):
            depend = parse_depend(request.depend, cluster.server.name)
            return [term.job for term in (*depend.after, *depend.before)]
    return []


def _schedule(cluster: Cluster) -> None:
    scheduler, now = cluster.scheduler, cluster.now.wall
    if scheduler.may_preempt:
        preempt_run.make_room(cluster)
    for job, allotments in scheduler.starts(now, cluster.save_job, one_slice=True):
        if stand_in := job.shape.stand_in:
            _continue(cluster, stand_in, allotments)
        else:
            start_run.start(cluster, job, allotments)


def _continue(
    cluster: Cluster, stand_in: ResumePlaceholder, allotments: tuple[Allocation, ...]
) -> None:
    job, element = cluster.jobs[stand_in.number], stand_in.element
    if stand_in.suspended:
        live = cluster.runs_of[job.number][element]
        suspend_run.resume(cluster, live, allotments, "now that its slots are free")
    else:
        position = job.array.position(element) if job.array and element is not None else None
        start_run.start(cluster, job, allotments, position)


def _steps_of(cluster: Cluster, bulk: BulkRequest) -> Steps:
    request = bulk.request
    if isinstance(request, requests.SubmitMany):
        return bulk_steps.submit_jobs(cluster, bulk, request)
    action = _ON_JOBS[type(request)](cluster, bulk.caller, request, bulk.recalled)
    return bulk_steps.JobChanges(cluster, bulk, request, action).steps()


def _answer(cluster: Cluster, event: RequestReceived) -> None:
    try:
        reply = _change(cluster, event)
    except errors.PbsError as error:
        reply = Problem(error.code, error.text, error.cause)
    else:
        _keep_answer(cluster, event.caller, event.request_id, reply)
    cluster.effects.append(SendReply(event.client, reply))


def _keep_answer(cluster: Cluster, caller: Caller, request_id: bytes, reply: Reply) -> None:
    cluster.changes.answers[caller.user, request_id] = (cluster.now.wall, msgpack.encode(reply))


def _change(cluster: Cluster, event: RequestReceived) -> Reply:
    request, caller, recalled = event.request, event.caller, event.recalled
    if recalled.failure:
        raise errors.refusal(errors.SYSTEM, recalled.failure)
    if isinstance(request, requests.Submit):
        return submit_job.submit(cluster, caller, request, recalled)
    if isinstance(request, requests.Swap):
        return modify_job.swap(cluster, caller, request, recalled)
    return _OF_THE_CLUSTER[type(request)](cluster, caller, request)

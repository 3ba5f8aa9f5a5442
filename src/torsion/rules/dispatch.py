"""The only way in which the server changes the cluster. What the rules decide goes into its batch.

- `apply` takes an event, such as a small request, a node's message or a tick of the clock.
- `take_notice` takes a fact from the server's own bookkeeping.
- `begin_bulk_request` and `take_step` carry out a request that may name many jobs.
- `close_batch` runs the scheduler, and returns the batch for the server to commit.

To add a request, give it a rule in `_JOB_RULES` or `_ADMIN_RULES`.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, assert_never

from msgspec import msgpack

from torsion.model.delivery import Delivery
from torsion.model.resource_request import ResumePlaceholder
from torsion.model.run import Allocation
from torsion.pbs import errors
from torsion.pbs.depend import parse_depend
from torsion.pbs.ids import JobRef, parse_id, split_range
from torsion.protocol import requests
from torsion.protocol.replies import Problem, Reply, Unfiltered
from torsion.protocol.requests import Change
from torsion.rules import events, timeouts
from torsion.rules.admin import (
    admin_reservations,
    api_tokens,
    qmgr,
    retire_standby,
    scheduler_config,
    torque_import,
)
from torsion.rules.checkpoint import checkpoint_requests
from torsion.rules.events import Batch, Caller, Event, Notice, Now, StoredRecords
from torsion.rules.jobs import (
    bulk_steps,
    closed_accounts,
    delete_jobs,
    dependencies,
    force_start,
    hold_jobs,
    pbs_requests,
    reorder_jobs,
    rerun_jobs,
    routing,
    set_aside,
    signal_jobs,
    sweeps,
)
from torsion.rules.jobs.bulk_request import BulkRequest, Steps
from torsion.rules.jobs.job_action import JobAction
from torsion.rules.nodes import join_cluster, node_state, receive_messages, reload_connections
from torsion.rules.runs import output_delivery, preempt_run, start_run, suspend_run
from torsion.rules.state import Cluster

# The requests that name jobs. Each rule returns the action to take on each of those jobs.
_JOB_RULES: dict[type, Callable[[Cluster, Caller, Any, StoredRecords], JobAction]] = {
    requests.Delete: delete_jobs.delete,
    requests.Hold: hold_jobs.hold_or_release,
    requests.Alter: pbs_requests.alter,
    requests.Move: routing.move,
    requests.Signal: signal_jobs.signal,
    requests.Checkpoint: checkpoint_requests.checkpoint,
    requests.Rerun: rerun_jobs.rerun,
    requests.RunNow: force_start.run_now,
    requests.SetPriority: reorder_jobs.set_system_priority,
    requests.ReleaseHolds: hold_jobs.release_holds,
}

# The requests that change the cluster's settings. Each rule returns the reply.
_ADMIN_RULES: dict[type, Callable[[Cluster, Caller, Any], Reply]] = {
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

_HOST_KEEPS_FAILING = "the server keeps hitting an internal fault on its messages; see its log"


def apply(cluster: Cluster, event: Event, now: Now) -> None:
    """Applies one event, and then passes on any news to the jobs that depend on others."""
    cluster.set_time(now)
    # The two events that every job causes come first.
    match event:
        case events.NodeMessageReceived():
            receive_messages.receive(cluster, event)
        case events.RequestReceived():
            _answer(cluster, event)
        case events.Tick():
            timeouts.tick(cluster)
        case events.NodeDisconnected():
            receive_messages.note_disconnected(cluster, event)
        case events.JoinRequested():
            join_cluster.enrol(cluster, event)
        case events.HostRefused():
            join_cluster.note_refusal(cluster, event.name, event.address, event.cause)
        case events.RoutingDue():
            routing.try_route(cluster, event)
        case events.DeliveryDue():
            output_delivery.order(cluster, event)
        case events.DeliveryAnswered():
            output_delivery.take_answer(cluster, event)
        case events.ScriptUnreadable():
            set_aside.refuse_start(cluster, event.node, event.run, event.cause)
        case events.OwnerAccountClosed():
            closed_accounts.refuse_start(cluster, event)
        case events.AccountClosed():
            closed_accounts.close(cluster, event.user, event.uid, event.cause)
        case events.AccountReopened():
            closed_accounts.reopen(cluster, event.user)
        case _:
            assert_never(event)
    dependencies.settle(cluster)


def take_notice(cluster: Cluster, notice: Notice) -> None:
    match notice:
        case events.ServersListed():
            node_state.note_servers(cluster, notice.servers)
        case events.SendmailSearched():
            cluster.has_sendmail = notice.found
        case events.CursorMoved():
            cluster.changes.cursors[notice.name] = notice.cursor
        case events.PruningDue():
            cluster.changes.pruning = notice.pruning
        case events.DamageFound():
            set_aside.take_damage(cluster, notice.damage)
        case events.SchedulingKeepsFailing():
            cluster.server.scheduling = False
            cluster.changes.server = cluster.server
        case events.HostKeepsFailing():
            join_cluster.note_refusal(cluster, notice.node, "", _HOST_KEEPS_FAILING)
            cluster.effects.append(events.DisconnectNode(notice.connection_id))
        case events.ParentLoaded():
            dependencies.reevaluate(cluster, notice.number, notice.job, notice.last_runs)
        case events.NodeInspected():
            node_state.count_time(cluster, cluster.nodes[notice.node])
        case _:
            assert_never(notice)


def set_time(cluster: Cluster, now: Now) -> None:
    """Sets the time for the calls that take none, such as `take_step`."""
    cluster.set_time(now)


def send_reply(cluster: Cluster, client: int, reply: Reply) -> None:
    """Answers a client after the batch is committed, without running any rule."""
    cluster.effects.append(events.SendReply(client, reply))


def take_due_deliveries(cluster: Cluster) -> list[Delivery]:
    """Returns the next few deliveries for which the server should apply `DeliveryDue`."""
    return list(output_delivery.take_due(cluster))


def keep_connections(old: Cluster, new: Cluster) -> None:
    """Moves hosts' connections and the timers to a cluster that was just read from the store."""
    reload_connections.keep_connections(old, new)


# Requests that take several steps.


def begin_bulk_request(cluster: Cluster, bulk: BulkRequest) -> None:
    cluster.bulk_requests.add(bulk)


def next_bulk_request(cluster: Cluster) -> BulkRequest:
    """Returns the unfinished request whose turn it is to take a step."""
    return cluster.bulk_requests.next_in_turn()


def take_step(cluster: Cluster, bulk: BulkRequest) -> bool:
    """Takes one step of a request, and returns whether it has more. The last step answers it."""
    try:
        if bulk.steps is None:
            bulk.steps = _steps_of(cluster, bulk)
        bulk.next_part = next(bulk.steps)
    except StopIteration as finished:
        reply: Reply = finished.value
        _store_answer(cluster, bulk.caller, bulk.request_id, reply)
    except errors.PbsError as error:
        reply = Problem.from_error(error)
    else:
        return True
    cluster.bulk_requests.remove(bulk)
    for client in bulk.clients:
        send_reply(cluster, client, reply)
    for dependency, met in bulk.postponed.items():
        cluster.dependencies.decide(dependency, met=met)
    for parent, positions in bulk.postponed_ends:
        cluster.dependencies.announce_ends(parent, positions)
    dependencies.settle(cluster)
    return False


def store_bulk_progress(cluster: Cluster) -> None:
    """Adds to the batch how far each unfinished request has got, for a retry after a crash."""
    for bulk in cluster.bulk_requests:
        if taken := bulk.take_slice():
            slice_id, progress = taken
            _store_answer(cluster, bulk.caller, slice_id, progress)


# Closing a batch.


def close_batch(cluster: Cluster, now: Now, *, schedules: bool = True) -> Batch:
    """Runs the scheduler once for all the batch's events, and returns the batch.

    So a job starts in the same commit as the event that allows it to start.
    """
    cluster.set_time(now)
    scheduler = cluster.scheduler
    dependencies.settle(cluster)
    scheduler.continue_review(now.wall)
    if schedules:
        if cluster.needs_scheduling and cluster.server.scheduling:
            _schedule(cluster)
        cluster.needs_scheduling = cluster.server.scheduling and scheduler.due_at <= now.wall
    if cluster.changes.pruning:
        scheduler.purge_fairshare(now.wall)
    # Usage is kept while fairshare is off too, but then it is not worth a row in every commit.
    if scheduler.policy.fairshare or cluster.changes.pruning:
        cluster.changes.ledgers = scheduler.fairshare.take_changes()
    return cluster.take_batch()


def has_work_left(cluster: Cluster) -> bool:
    """Whether another batch should follow at once, even if no event comes."""
    scheduler = cluster.scheduler
    if scheduler.is_reviewing or (cluster.needs_scheduling and scheduler.has_work_left):
        return True
    return bool(cluster.bulk_requests) or cluster.dependencies.has_news


# What the server needs to know about a request before it applies the request.


def demand_for_filter(cluster: Cluster, request: Change) -> Unfiltered | None:
    """Returns the reply that sends a submission back to pass the site's filter, if it must."""
    program = cluster.server.submit_filter
    if program and not all(job.filtered for job in pbs_requests.submissions_in(request)):
        return Unfiltered(program)
    return None


def jobs_named(cluster: Cluster, request: Change) -> list[JobRef]:
    """Returns the jobs that a request changes. A bad id is left out, for the rules to refuse."""
    texts = []
    if isinstance(request, requests.JobChange | requests.Swap):
        texts = request.jobs
    elif isinstance(request, requests.Resubmit):
        texts = [request.job]
    named: list[JobRef] = []
    for text in texts:
        with suppress(errors.PbsError):
            named.append(parse_id(split_range(text)[0], cluster.server.name))
    return named


def parents_named(cluster: Cluster, request: Change) -> list[JobRef]:
    """Returns the jobs in a request's dependencies. A bad list is left for the rules to refuse."""
    if isinstance(request, requests.SubmitMany):
        return [ref for job in request.jobs if job.depend for ref in parents_named(cluster, job)]
    if isinstance(request, requests.Options) and request.depend:
        with suppress(errors.PbsError):
            depend = parse_depend(request.depend, cluster.server.name)
            terms = (*depend.after, *depend.before)
            return [JobRef(term.number, term.element) for term in terms]
    return []


def tables_named(user: str, request: Change) -> list[bytes]:
    """Returns the keys of the tables that a request's new sweeps use."""
    jobs = pbs_requests.submissions_in(request)
    return [sweeps.table_key(user, job.sweep.table) for job in jobs if job.sweep]


def _schedule(cluster: Cluster) -> None:
    scheduler = cluster.scheduler
    if scheduler.may_preempt:
        preempt_run.preempt(cluster)
    for job, allocations in scheduler.starts(cluster.now.wall, cluster.save_job, one_slice=True):
        if placeholder := job.request_group.placeholder:
            _resume_or_restart(cluster, placeholder, allocations)
        else:
            start_run.start(cluster, job, allocations)


def _resume_or_restart(
    cluster: Cluster, placeholder: ResumePlaceholder, allocations: tuple[Allocation, ...]
) -> None:
    job, element = cluster.jobs[placeholder.number], placeholder.element
    if placeholder.suspended:
        live = cluster.runs[job.number][element]
        suspend_run.resume(cluster, live, allocations, "now that its slots are free")
    else:
        position = job.array.position(element) if job.array and element is not None else None
        start_run.start(cluster, job, allocations, position)


def _steps_of(cluster: Cluster, bulk: BulkRequest) -> Steps:
    request = bulk.request
    if isinstance(request, requests.SubmitMany):
        return bulk_steps.submit_jobs(cluster, bulk, request)
    action = _JOB_RULES[type(request)](cluster, bulk.caller, request, bulk.stored)
    return bulk_steps.JobChanges(cluster, bulk, request, action).steps()


def _answer(cluster: Cluster, event: events.RequestReceived) -> None:
    try:
        reply = _carry_out(cluster, event)
    except errors.PbsError as error:
        reply = Problem.from_error(error)
    else:
        _store_answer(cluster, event.caller, event.request_id, reply)
    send_reply(cluster, event.client, reply)


def _store_answer(cluster: Cluster, caller: Caller, request_id: bytes, answer: object) -> None:
    """Stores an answer, so that a retry of the request gets that answer and changes nothing."""
    cluster.changes.answers[caller.user, request_id] = (cluster.now.wall, msgpack.encode(answer))


def _carry_out(cluster: Cluster, event: events.RequestReceived) -> Reply:
    request, caller, stored = event.request, event.caller, event.stored
    if stored.failure:
        raise errors.refusal(errors.SYSTEM, stored.failure)
    if isinstance(request, requests.Submit):
        return pbs_requests.submit(cluster, caller, request, stored)
    if isinstance(request, requests.UploadRows):
        return pbs_requests.upload_rows(cluster, caller, request)
    if isinstance(request, requests.Resubmit):
        return pbs_requests.resubmit(cluster, caller, request, stored)
    if isinstance(request, requests.Swap):
        return reorder_jobs.swap(cluster, caller, request, stored)
    return _ADMIN_RULES[type(request)](cluster, caller, request)

"""A TORQUE site's settings, taken over in one commit."""

import re
from copy import copy

from msgspec.structs import replace

from torsion.model.resource_request import Chunk, RequestGroup, ResourceRequest
from torsion.pbs import errors
from torsion.pbs.escaping import counted, listed, one_line
from torsion.protocol.replies import Done
from torsion.protocol.requests import Import, Manage
from torsion.rules import permissions
from torsion.rules.admin import qmgr, scheduler_config
from torsion.rules.events import Caller, LogNotice
from torsion.rules.nodes import node_state
from torsion.rules.state import Cluster

_EXISTS = (errors.QUEUE_EXISTS[0], errors.NODE_EXISTS[0])
_MOST_NAMED = 20
_SWITCHES = (("enabled", "closed", "qenable", "opens"), ("started", "stopped", "qstart", "starts"))
_NUMBERING = re.compile("set server next_job_number = ([0-9]{1,17})", re.IGNORECASE)


def take_over(cluster: Cluster, caller: Caller, request: Import) -> Done:
    """It is always rehearsed, so that a wrong maui.cfg leaves nothing half done."""
    permissions.require(caller, manager=True)
    done = _apply(_likeness(cluster), caller, request)
    if not request.trial:
        earlier = len(cluster.effects)
        done = _apply(cluster, caller, request)
        # A line in the log for each step would be thousands.
        cluster.effects[earlier:] = [
            it for it in cluster.effects[earlier:] if not isinstance(it, LogNotice)
        ]
        text = f"imported, at request of {caller.title}: {'; '.join(done.results)}"
        cluster.effects.append(LogNotice(one_line(text)))
    return done


def _likeness(cluster: Cluster) -> Cluster:
    """With its settings, but no jobs and no links."""
    scheduler = cluster.scheduler
    configuration = scheduler.policy.configuration
    likeness = Cluster(
        copy(cluster.server), configuration, {}, scheduler.settings.zone, cluster.now
    )
    likeness.queues.update(cluster.queues)
    for host in cluster.hosts.values():
        node_state.define(likeness, host.record)
    return likeness


def _apply(cluster: Cluster, caller: Caller, request: Import) -> Done:
    done, next_number = Done(), request.next_job_number
    touched: dict[str, set[str]] = {"queue": set(), "node": set(), "server": set()}
    for place, step in request.steps:
        # It comes last, and only upwards, for the accounting records may know of later jobs.
        if match := _NUMBERING.fullmatch(_spelled(step)):
            next_number = max(next_number, int(match[1]))
            continue
        try:
            warnings = qmgr.manage(cluster, caller, step).warnings
        except errors.PbsError as error:
            if error.code not in _EXISTS:
                done.warnings.append(f"{place}: {_spelled(step)} is left out: {error}")
                continue
            warnings = []
        done.warnings += (f"{place}: {it}" for it in warnings)
        touched[step.kind].update(step.names or [it[0] for it in step.assignments if not warnings])
    done.results += (
        f"{counted(len(names), kind)}: {listed(names, _MOST_NAMED)}"
        for kind in ("queue", "node")
        if (names := sorted(touched[kind]))
    )
    if touched["server"]:
        done.results.append(f"the server's {', '.join(sorted(touched['server']))}")
    if touched["queue"]:
        done.warnings += (
            f"queue {name} is not among the site's, and stays; `qmgr -c 'delete queue {name}'`"
            " removes it"
            for name in sorted(cluster.queues.keys() - touched["queue"])
        )
        done.warnings += (
            f"queue {name} is {off}, as it was at the site; `{command} {name}` {mends} it"
            for name in sorted(touched["queue"] & cluster.queues.keys())
            for setting, off, command, mends in _SWITCHES
            if not getattr(cluster.queues[name], setting)
        )
    if request.policy:
        loaded = scheduler_config.configure(cluster, caller, replace(request.policy, trial=False))
        done.warnings += loaded.warnings
        done.results += (it.removeprefix("loaded ") for it in loaded.results)
    if next_number > cluster.server.next_job_number:
        numbering = [("next_job_number", "=", str(next_number))]
        qmgr.manage(cluster, caller, Manage("set", "server", [], numbering))
        done.results.append(f"job numbers from {next_number}")
    if request.usage:
        _seed_fairshare(cluster, request, done)
    return done


def _seed_fairshare(cluster: Cluster, request: Import, done: Done) -> None:
    spans = [
        (cluster.terms(RequestGroup(*names, ResourceRequest((Chunk(1),)))).ledgers, *span)
        for names, spans in request.usage
        for span in spans
    ]
    if slot_s := cluster.scheduler.seed_fairshare(spans, cluster.now.wall):
        done.results.append(f"{slot_s / 3600:.0f} core-hours of fairshare usage")
    else:
        done.warnings.append("no job in the accounting records ran within FSDEPTH windows of now")


def _spelled(step: Manage) -> str:
    words = [step.verb, step.kind, ",".join(step.names), *map(" ".join, step.assignments)]
    return one_line(" ".join(filter(None, words))[:200])

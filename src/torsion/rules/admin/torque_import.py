"""Importing a TORQUE site's settings, policy and fairshare usage, all in one commit."""

import re
from collections.abc import Iterator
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

_ALREADY_EXISTS_CODES = (errors.QUEUE_EXISTS[0], errors.NODE_EXISTS[0])
_MAX_NAMES_SHOWN = 20
_SETS_JOB_NUMBER = re.compile("set server next_job_number = ([0-9]{1,17})", re.IGNORECASE)


def take_over(cluster: Cluster, caller: Caller, request: Import) -> Done:
    """Imports a site. A trial on a copy comes first, so a bad maui.cfg leaves nothing half done."""
    permissions.require(caller, manager=True)
    done = _apply(_copy_of_settings(cluster), caller, request)
    if request.trial:
        return done
    first_effect = len(cluster.effects)
    done = _apply(cluster, caller, request)
    # There may be thousands of commands, so one line in the log replaces theirs.
    cluster.effects[first_effect:] = [
        effect for effect in cluster.effects[first_effect:] if not isinstance(effect, LogNotice)
    ]
    text = f"imported, at request of {caller.title}: {'; '.join(done.results)}"
    cluster.effects.append(LogNotice(one_line(text)))
    return done


def _copy_of_settings(cluster: Cluster) -> Cluster:
    """Returns a cluster with the same settings, queues and hosts, but no jobs or connections."""
    configuration = cluster.scheduler.policy.configuration
    zone = cluster.scheduler.settings.zone
    scratch = Cluster(copy(cluster.server), configuration, {}, zone, cluster.now)
    scratch.queues.update(cluster.queues)
    for host in cluster.hosts.values():
        node_state.define(scratch, host.record)
    return scratch


def _apply(cluster: Cluster, caller: Caller, request: Import) -> Done:
    # The next job number is set last, and is only ever raised, because the accounting records may
    # know of later jobs than the site's settings do.
    next_job_number = request.next_job_number
    commands = []
    for origin, command in request.steps:
        if match := _SETS_JOB_NUMBER.fullmatch(_as_text(command)):
            next_job_number = max(next_job_number, int(match[1]))
        else:
            commands.append((origin, command))

    done = Done()
    _run_commands(cluster, caller, commands, done)
    if request.policy:
        loaded = scheduler_config.configure(cluster, caller, replace(request.policy, trial=False))
        done.warnings += loaded.warnings
        done.results += [result.removeprefix("loaded ") for result in loaded.results]
    if next_job_number > cluster.server.next_job_number:
        assignment = ("next_job_number", "=", str(next_job_number))
        qmgr.manage(cluster, caller, Manage("set", "server", [], [assignment]))
        done.results.append(f"job numbers from {next_job_number}")
    if request.usage:
        _seed_fairshare(cluster, request, done)
    return done


def _run_commands(
    cluster: Cluster, caller: Caller, commands: list[tuple[str, Manage]], done: Done
) -> None:
    """Runs the site's qmgr commands, and reports in `done`. A refused command is left out.

    Each command comes with its origin in the site's files, for the warnings.
    """
    # The names of the imported queues and nodes, and of the server's imported settings.
    imported: dict[str, set[str]] = {"queue": set(), "node": set(), "server": set()}
    for origin, command in commands:
        try:
            warnings = qmgr.manage(cluster, caller, command).warnings
        except errors.PbsError as error:
            if error.code not in _ALREADY_EXISTS_CODES:
                done.warnings.append(f"{origin}: {_as_text(command)} is left out: {error}")
                continue
            warnings = []
        done.warnings += [f"{origin}: {warning}" for warning in warnings]
        if command.names:
            imported[command.kind].update(command.names)
        elif not warnings:
            imported[command.kind].update(attribute for attribute, _, _ in command.assignments)

    for kind in ("queue", "node"):
        if names := sorted(imported[kind]):
            done.results.append(f"{counted(len(names), kind)}: {listed(names, _MAX_NAMES_SHOWN)}")
    if imported["server"]:
        done.results.append(f"the server's {', '.join(sorted(imported['server']))}")
    if imported["queue"]:
        done.warnings += _queue_warnings(cluster, imported["queue"])


def _queue_warnings(cluster: Cluster, imported: set[str]) -> Iterator[str]:
    """Yields warnings about queues that the site does not have, or that it had switched off."""
    for name in sorted(cluster.queues.keys() - imported):
        remedy = f"`qmgr -c 'delete queue {name}'` removes it"
        yield f"queue {name} is not among the site's, and stays; {remedy}"
    for name in sorted(cluster.queues.keys() & imported):
        queue = cluster.queues[name]
        if not queue.enabled:
            yield f"queue {name} is closed, as it was at the site; `qenable {name}` opens it"
        if not queue.started:
            yield f"queue {name} is stopped, as it was at the site; `qstart {name}` starts it"


def _seed_fairshare(cluster: Cluster, request: Import, done: Done) -> None:
    """Charges the jobs in the site's accounting records to their users' fairshare."""
    charges = []
    for credentials, spans in request.usage:
        # The accounts that are charged depend only on the credentials, so any request will do.
        group = RequestGroup(*credentials, ResourceRequest((Chunk(1),)))
        ledgers = cluster.effective_policy(group).ledgers
        charges += [(ledgers, *span) for span in spans]
    if slot_s := cluster.scheduler.seed_fairshare(charges, cluster.now.wall):
        done.results.append(f"{slot_s / 3600:.0f} core-hours of fairshare usage")
    else:
        done.warnings.append("no job in the accounting records ran within FSDEPTH windows of now")


def _as_text(command: Manage) -> str:
    """Returns a command as it would be typed at qmgr, cut to 200 characters."""
    assignments = [" ".join(assignment) for assignment in command.assignments]
    words = [command.verb, command.kind, ",".join(command.names), *assignments]
    return one_line(" ".join(filter(None, words))[:200])

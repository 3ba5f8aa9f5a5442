"""torsion simulate: try policies on a log of past jobs."""

import json
import os
import sys
import time
from collections.abc import Callable
from itertools import chain, islice

from torsion.commands.common.command import say
from torsion.commands.common.log_files import days_in, describe_others, lines_of
from torsion.commands.torsion import simulate_report
from torsion.commands.torsion.policy import read_file
from torsion.model.scheduler_records import SchedulerConfig
from torsion.pbs.errors import PbsError, UsageError
from torsion.pbs.escaping import counted, listed
from torsion.scheduler.config import validate
from torsion.scheduler.config.policy import PRESETS, Policy
from torsion.scheduler.config.unknown_names import Inventory
from torsion.simulator import replay, workload_logs
from torsion.simulator.workload_logs import WorkloadLog

# A log that was cut by size, or by hand, starts in the middle of a record.
_LINES_SAMPLED = 10
_MOST_SLOTS = 10**7
_PROGRESS_EVERY_S = {True: 0.1, False: 5.0}


def simulate(
    path: str,
    policies: list[str],
    slots: int | None,
    nodes: tuple[int, int] | None,
    plot: str | None,
    *,
    as_json: bool,
) -> int:
    if plot:
        simulate_report.check_can_plot(plot)
    trace = read_trace(path)
    queues = {job.shape.queue for job in trace.jobs}
    configurations = {name: _configuration(name, queues) for name in policies}
    machine = _machine(trace, path, slots, nodes)
    for why, count in trace.dropped.items():
        _note(f"left out {counted(count, 'record')} {why}")
    if trace.exact_walltimes:
        _note("it has no requested times, so each job is taken to ask for its runtime")
    results = {}
    for name, configuration in configurations.items():
        if replay.POOL in machine and (unfit := replay.needs_nodes(configuration)):
            _note(
                f"{name}: without --nodes the machine is one pool, so {listed(unfit)} cannot apply"
            )
        if (policy := Policy(configuration)).preempts and "PREEMPTEE" in policy.flags:
            say("torsion", f"warning: {name}: the server would preempt jobs, but a replay does not")
        with_progress = _progress(name, len(trace.jobs))
        results[name] = result = replay.replay(
            trace.jobs, machine, configuration, _zone, with_progress
        )
        if sys.stderr.isatty():
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        if result.too_large:
            _note(f"{name}: left out {counted(result.too_large, 'job')} too large for the machine")
        if result.never_started:
            _note(f"{name}: {counted(result.never_started, 'job')} never started")
        if not result.started:
            raise PbsError(1, f"no job of {path} could run under {name}")
    figures = {name: result.figures() for name, result in results.items()}
    if as_json:
        print(json.dumps(figures if len(figures) > 1 else figures[policies[0]], indent=2))
    else:
        simulate_report.print_table(figures)
    if plot:
        simulate_report.plot(results, os.path.basename(path.rstrip("/")), plot)
    return 0


def _note(text: str) -> None:
    say("torsion", f"note: {text}")


def _zone(moment: float) -> int:
    return time.localtime(moment).tm_gmtoff


def _configuration(name: str, queues: set[str]) -> SchedulerConfig:
    if name in PRESETS:
        return PRESETS[name]
    if not os.path.exists(name):
        raise UsageError(f"--policy {name} is not a file, nor one of {', '.join(PRESETS)}")
    configuration, remarks = validate.load(read_file(name)[0], name, Inventory(queues))
    for remark in remarks:
        say("torsion", f"warning: {remark}")
    return configuration


def read_trace(path: str) -> WorkloadLog:
    try:
        if os.path.isdir(path):
            days, others = days_in(path)
            if others:
                say("torsion", f"warning: {describe_others(others)}")
            trace = workload_logs.read_accounting(line for day in days for line in lines_of(day))
        else:
            lines = lines_of(path)
            first = list(islice(lines, _LINES_SAMPLED))
            read = (
                workload_logs.read_accounting
                if any(map(workload_logs.is_accounting, first))
                else workload_logs.read_swf
            )
            trace = read(chain(first, lines))
    except ValueError as error:
        raise PbsError(1, f"cannot replay {path}", str(error)) from None
    if not trace.jobs:
        dropped = "; ".join(
            f"{counted(count, 'record')} {why}" for why, count in trace.dropped.items()
        )
        raise PbsError(1, f"{path} has no job that can be replayed", dropped)
    return trace


def _machine(
    trace: WorkloadLog, path: str, slots: int | None, nodes: tuple[int, int] | None
) -> dict[str, int]:
    if (nodes[0] * nodes[1] if nodes else slots or trace.slots) > _MOST_SLOTS:
        raise UsageError(f"a machine of more than {_MOST_SLOTS} processors cannot be simulated")
    if nodes:
        width = len(str(nodes[0]))
        return {f"node{number:0{width}}": nodes[1] for number in range(1, nodes[0] + 1)}
    if trace.nodes and not slots:
        size = counted(sum(trace.nodes.values()), "slot")
        _note(f"its jobs ran on {counted(len(trace.nodes), 'node')} with {size} in all")
        return trace.nodes
    if not (slots or trace.slots):
        raise UsageError(f"{path} has no MaxProcs header; give --procs or --nodes")
    return {replay.POOL: slots or trace.slots}


def _progress(name: str, total: int) -> Callable[[int], None]:
    on_terminal, shown_at = sys.stderr.isatty(), time.monotonic()

    def show(started: int) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= _PROGRESS_EVERY_S[on_terminal]:
            shown_at, text = (
                time.monotonic(),
                f"{name}: {started} of {total} jobs ({started / total:.0%})",
            )
            print(
                f"\r\x1b[K{text}" if on_terminal else f"{text}\n",
                end="",
                file=sys.stderr,
                flush=True,
            )

    return show

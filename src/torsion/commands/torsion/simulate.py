"""`torsion simulate`: try scheduling policies on a log of past jobs."""

import json
import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from itertools import chain, islice

from torsion.commands.common import log_files, policy_files
from torsion.commands.torsion import simulate_report
from torsion.commands.torsion.support.messages import say, warn
from torsion.model.scheduler_records import SchedulerConfig
from torsion.pbs.errors import PbsError, UsageError
from torsion.pbs.escaping import counted, listed
from torsion.scheduler.config import validate
from torsion.scheduler.config.policy import PRESETS, Policy
from torsion.scheduler.config.unknown_names import Inventory
from torsion.simulator import replay, workload_logs
from torsion.simulator.replay import Replayed
from torsion.simulator.workload_logs import WorkloadLog

# More than the first line tells a log's format, because a log that was cut by size, or by hand,
# starts in the middle of a record.
_SAMPLE_LINES = 10
_MAX_SLOTS = 10**7
_PROGRESS_INTERVAL_ON_TERMINAL_S = 0.1
_PROGRESS_INTERVAL_ELSEWHERE_S = 5.0
_CLEAR_LINE = "\r\x1b[K"

_Machine = dict[str, int]  # The slots of each simulated node, by the node's name.


def main(arguments: Namespace) -> int:
    path = arguments.trace
    policy_names = _policy_names(arguments)
    if arguments.plot:
        simulate_report.check_can_plot(arguments.plot)
    log = read_trace(path)
    queues = {job.request_group.queue for job in log.jobs}
    config_by_name = {name: _load_config(name, queues) for name in policy_names}
    machine = _choose_machine(log, path, arguments.procs, arguments.nodes)
    for description in _dropped_records(log):
        _note(f"left out {description}")
    if log.exact_walltimes:
        _note("the log has no requested times, so each job is taken to ask for its runtime")

    results = {}
    for name, config in config_by_name.items():
        results[name] = _replay(log, machine, name, config)
        if not results[name].started:
            raise PbsError(1, f"no job of {path} could run under {name}")

    figures = {name: result.figures() for name, result in results.items()}
    if arguments.json:
        print(json.dumps(figures if len(figures) > 1 else figures[policy_names[0]], indent=2))
    else:
        simulate_report.print_table(figures)
    if arguments.plot:
        simulate_report.plot(results, os.path.basename(path.rstrip("/")), arguments.plot)
    return 0


def read_trace(path: str) -> WorkloadLog:
    """Reads a log of past jobs, from one file or from a directory of accounting files."""
    try:
        log = _read_directory(path) if os.path.isdir(path) else _read_file(path)
    except ValueError as error:
        raise PbsError(1, f"cannot replay {path}", str(error)) from None
    if not log.jobs:
        cause = "; ".join(_dropped_records(log))
        raise PbsError(1, f"{path} has no job that can be replayed", cause)
    return log


def _read_directory(path: str) -> WorkloadLog:
    daily_paths, other_paths = log_files.find_daily_files(path)
    if other_paths:
        warn(log_files.skipped_files_warning(other_paths))
    return workload_logs.read_accounting(
        chain.from_iterable(map(log_files.file_lines, daily_paths))
    )


def _read_file(path: str) -> WorkloadLog:
    lines = log_files.file_lines(path)
    sample = list(islice(lines, _SAMPLE_LINES))
    if any(map(workload_logs.is_accounting, sample)):
        return workload_logs.read_accounting(chain(sample, lines))
    return workload_logs.read_swf(chain(sample, lines))


def _dropped_records(log: WorkloadLog) -> list[str]:
    return [f"{counted(count, 'record')} {reason}" for reason, count in log.dropped.items()]


def _policy_names(arguments: Namespace) -> list[str]:
    """The presets and files to compare. One --policy may list several, with commas between."""
    default = "default" if arguments.json else "easy,default"
    names: list[str] = []
    for text in arguments.policy or [default]:
        names += [text] if os.path.exists(text) else text.split(",")
    return names


def _load_config(name: str, queues: set[str]) -> SchedulerConfig:
    if name in PRESETS:
        return PRESETS[name]
    if not os.path.exists(name):
        raise UsageError(f"--policy {name} is not a file, nor one of {', '.join(PRESETS)}")
    text, _ = policy_files.read_file(name)
    config, warnings = validate.load(text, name, Inventory(queues))
    for warning in warnings:
        warn(warning)
    return config


def _choose_machine(
    log: WorkloadLog, path: str, processors: int | None, nodes: tuple[int, int] | None
) -> _Machine:
    """The machine that --nodes or --procs gives, or else the one that the log describes."""
    if nodes:
        node_count, slots_per_node = nodes
        _check_size(node_count * slots_per_node)
        digits = len(str(node_count))
        return {f"node{number:0{digits}}": slots_per_node for number in range(1, node_count + 1)}
    pool_slots = processors or log.slots
    _check_size(pool_slots)
    if log.nodes and not processors:
        size = counted(sum(log.nodes.values()), "slot")
        _note(f"the log's jobs ran on {counted(len(log.nodes), 'node')} with {size} in all")
        return log.nodes
    if not pool_slots:
        raise UsageError(f"{path} has no MaxProcs header; give --procs or --nodes")
    return {replay.POOL: pool_slots}


def _check_size(slots: int) -> None:
    if slots > _MAX_SLOTS:
        raise UsageError(f"a machine of more than {_MAX_SLOTS} processors cannot be simulated")


def _replay(log: WorkloadLog, machine: _Machine, name: str, config: SchedulerConfig) -> Replayed:
    """Replays the log under one policy, and says what the replay had to leave out."""
    if replay.POOL in machine and (node_settings := replay.needs_nodes(config)):
        settings = listed(node_settings)
        _note(f"{name}: without --nodes the machine is one pool, so {settings} cannot apply")
    policy = Policy(config)
    if policy.preempts and "PREEMPTEE" in policy.flags:
        warn(f"{name}: the server would preempt jobs, but a replay does not")
    show_progress = _progress_printer(name, len(log.jobs))
    result = replay.replay(log.jobs, machine, config, _utc_offset_s, show_progress)
    if sys.stderr.isatty():
        print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
    if result.too_large:
        _note(f"{name}: left out {counted(result.too_large, 'job')} too large for the machine")
    if result.never_started:
        _note(f"{name}: {counted(result.never_started, 'job')} never started")
    return result


def _progress_printer(name: str, total_jobs: int) -> Callable[[int], None]:
    """Returns a function that takes the number of started jobs, and shows it now and then."""
    on_terminal = sys.stderr.isatty()
    interval_s = _PROGRESS_INTERVAL_ON_TERMINAL_S if on_terminal else _PROGRESS_INTERVAL_ELSEWHERE_S
    shown_at = time.monotonic()

    def show(started: int) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at < interval_s:
            return
        shown_at = time.monotonic()
        text = f"{name}: {started} of {total_jobs} jobs ({started / total_jobs:.0%})"
        line = _CLEAR_LINE + text if on_terminal else f"{text}\n"
        print(line, end="", file=sys.stderr, flush=True)

    return show


def _utc_offset_s(moment: float) -> int:
    return time.localtime(moment).tm_gmtoff


def _note(text: str) -> None:
    say(f"note: {text}")

"""Running the cases on one site."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from benchmarks.growth import meters
from benchmarks.growth.cases import IDLE, Case
from benchmarks.growth.dimensions import Dimension
from benchmarks.growth.site import Site, site


class Cost(NamedTuple):
    server_cpu_s: float
    stall_s: float
    client_cpu_s: float
    client_memory_mb: float


def measure_all(dimension: Dimension, size: int, cases: Iterable[Case]) -> dict[Case, Cost | str]:
    """Returns each case's cost on a new site, or why it failed."""
    costs: dict[Case, Cost | str] = {}
    with site(dimension.emulated_nodes(size)) as made:
        dimension.fill(made, size)
        meters.await_quiet(made.head.daemon().pid)
        began = time.monotonic()
        costs[IDLE] = idle = _measure_running(made, IDLE, IDLE.line, idle_share=0)
        idle_share = idle.server_cpu_s / (time.monotonic() - began)
        for case in cases:
            try:
                if case is not IDLE:
                    costs[case] = _measure(made, case, idle_share)
            except RuntimeError as error:
                costs[case] = str(error)
    return costs


def _measure(made: Site, case: Case, idle_share: float) -> Cost:
    names = made.quoted_names()
    if "{new}" in case.line:
        names["new"] = made.new_waiting()
    if "{started}" in case.line:
        names["started"] = made.new_running()
    # A change, so that a case seldom finds a forecast which an earlier one has paid for.
    made.client.delete(made.new_waiting())
    if case.before:
        names["made"] = made.shell(case.before.format_map(names))
    try:
        if case.interrupts:
            return _measure_interruption(made, case)
        return _measure_running(made, case, case.line.format_map(names), idle_share)
    finally:
        if case.after:
            made.shell(case.after.format_map(names))


def _measure_running(made: Site, case: Case, line: str, idle_share: float) -> Cost:
    """`idle_share` is the share of a core that the server uses when it is only probed."""
    pid = made.head.daemon().pid
    meters.await_quiet(pid)
    began, before_s = time.monotonic(), meters.cpu_s(pid)
    with meters.probing(made, pid) as waits_s:
        if case.is_request:
            client = meters.run_request(made, line, case.body)
        else:
            client = meters.run_command(made, line, case.statuses)
        meters.await_quiet(pid)
    used_s = meters.cpu_s(pid) - before_s
    # While the server is busy, it does not get round to its idle work.
    idle_s = idle_share * max(0.0, time.monotonic() - began - used_s)
    return Cost(max(0.0, used_s - idle_s), max(waits_s), *client)


def _measure_interruption(made: Site, case: Case) -> Cost:
    """The server's time is that of a server which the case has started, until it is quiet."""
    client = meters.run_command(made, case.line, case.statuses)
    if case.line != "torsion up":
        return Cost(0.0, 0.0, *client)
    made.await_nodes()
    meters.await_quiet(pid := made.head.daemon().pid)
    return Cost(meters.cpu_s(pid), 0.0, *client)

"""Runs the cases on one site, and measures the cost of each."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from benchmarks.growth import meters
from benchmarks.growth.cases import IDLE, Case
from benchmarks.growth.dimensions import Dimension
from benchmarks.growth.site import CaseFailed, Site, started_site


class Cost(NamedTuple):
    """What one case costs."""

    server_cpu_s: float
    stall_s: float  # The longest time for which another client had to wait.
    client_cpu_s: float
    client_memory_mb: float


class Results(NamedTuple):
    """The costs of the cases that succeeded, and the reasons why the others failed."""

    costs: dict[Case, Cost]
    failures: dict[Case, str]


def measure_all(dimension: Dimension, size: int, cases: Iterable[Case]) -> Results:
    """Starts a site of the given size, and measures the cases on it."""
    results = Results({}, {})
    with started_site(dimension.emulated_node_count(size)) as site:
        dimension.fill(site, size)
        meters.wait_until_quiet(site.head.server_process().pid)
        began = time.monotonic()
        idle_cost = _measure_with_probes(site, IDLE, IDLE.line, idle_share=0)
        idle_share = idle_cost.server_cpu_s / (time.monotonic() - began)
        results.costs[IDLE] = idle_cost
        for case in cases:
            if case is IDLE:
                continue
            try:
                results.costs[case] = _measure(site, case, idle_share)
            except CaseFailed as error:
                results.failures[case] = str(error)
    return results


def _measure(site: Site, case: Case, idle_share: float) -> Cost:
    placeholders = site.quoted_placeholders()
    if "{new}" in case.line:
        placeholders["new"] = site.new_waiting_job()
    if "{started}" in case.line:
        placeholders["started"] = site.new_running_job()
    # After this change, a case seldom finds a forecast that an earlier case has paid for.
    site.client.delete(site.new_waiting_job())
    if case.before:
        placeholders["made"] = site.shell(case.before.format_map(placeholders))
    try:
        if case.stops_server:
            return _measure_stop_or_start(site, case)
        # A body is JSON, whose own braces would confuse `format_map`.
        case = case._replace(body=case.body.replace("{node}", "{node}".format_map(placeholders)))
        return _measure_with_probes(site, case, case.line.format_map(placeholders), idle_share)
    finally:
        if case.after:
            site.shell(case.after.format_map(placeholders))


def _measure_with_probes(site: Site, case: Case, line: str, idle_share: float) -> Cost:
    """Measures a case while another client probes the server.

    `idle_share` is the share of a core that the server uses when it is only being probed.
    """
    pid = site.head.server_process().pid
    meters.wait_until_quiet(pid)
    began = time.monotonic()
    before_s = meters.cpu_s(pid)
    with meters.probing(site, pid) as waits_s:
        if case.is_request:
            client = meters.run_request(site, line, case.body)
        else:
            client = meters.run_command(site, line, case.statuses)
        meters.wait_until_quiet(pid)
    used_s = meters.cpu_s(pid) - before_s
    # The server does its idle work only in the time in which it is not busy.
    idle_s = idle_share * max(0.0, time.monotonic() - began - used_s)
    return Cost(max(0.0, used_s - idle_s), max(waits_s), client.cpu_s, client.memory_mb)


def _measure_stop_or_start(site: Site, case: Case) -> Cost:
    """Measures a case that stops or starts the server. Only a new server's CPU time counts."""
    client = meters.run_command(site, case.line, case.statuses)
    server_cpu_s = 0.0
    if case.line == "torsion up":
        site.wait_for_nodes()
        pid = site.head.server_process().pid
        meters.wait_until_quiet(pid)
        server_cpu_s = meters.cpu_s(pid)
    return Cost(server_cpu_s, 0.0, client.cpu_s, client.memory_mb)

"""Runs benchmarks: `python -m benchmarks [NAME...]`. Use a machine that is otherwise idle."""

import os
import platform
import sys

from benchmarks import (
    checkpoints,
    commands,
    many_clients,
    many_hosts,
    many_jobs,
    scheduling,
    sweeps,
    throughput,
)
from benchmarks.growth.report import growth

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        throughput.array,
        throughput.profile,
        throughput.shared,
        throughput.separate,
        throughput.qsubs,
        throughput.logins,
        throughput.seconds,
        sweeps.sweep,
        sweeps.big_sweep,
        commands.qsub,
        commands.start,
        commands.listing,
        commands.burst,
        checkpoints.cycle,
        scheduling.job_end,
        scheduling.trace,
        many_hosts.nodes,
        many_hosts.failover,
        many_clients.crowd,
        many_jobs.waiting,
        many_jobs.big_array,
        many_jobs.endurance,
        growth,
    )
}


def main(words: list[str]) -> int:
    """Runs the benchmarks that are named, or all of them, and returns the exit status.

    Each word is a benchmark's name, or `growth:DIMENSION`, or `growth:DIMENSION:TEXT`.
    """
    chosen = [_parse(word) for word in words or BENCHMARKS]
    cores = len(os.sched_getaffinity(0))
    print(f"{cores} cores, Linux {platform.release()}, Python {platform.python_version()}")
    status = 0
    for name, arguments in chosen:
        for row in BENCHMARKS[name](*arguments):
            print(row, flush=True)
            # The other benchmarks' targets depend on the machine, so missing them is no failure.
            if name == "growth" and not row.meets_target:
                status = 1
    return status


def _parse(word: str) -> tuple[str, list[str]]:
    """Returns a benchmark's name and arguments."""
    if word.startswith("growth:"):
        return "growth", [word.removeprefix("growth:")]
    if word not in BENCHMARKS:
        raise SystemExit(f"there is no benchmark {word}; there are {', '.join(BENCHMARKS)}")
    return word, []


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""`python -m benchmarks [NAME...]`. Run it on a machine that is otherwise idle."""

import os
import platform
import sys

from benchmarks import checkpoints, commands, crowd, many_hosts, many_jobs, scheduling, throughput
from benchmarks.growth.report import growth

MEASURES = {
    measure.__name__: measure
    for measure in (
        *(
            throughput.array,
            throughput.profile,
            throughput.shared,
            throughput.separate,
            throughput.qsubs,
            throughput.logins,
            throughput.seconds,
        ),
        *(commands.qsub, commands.start, commands.listing, commands.burst, checkpoints.cycle),
        *(scheduling.job_end, scheduling.trace),
        *(many_hosts.nodes, many_hosts.failover, crowd.crowd),
        *(many_jobs.waiting, many_jobs.big_array, many_jobs.endurance),
        growth,
    )
}


def main(words: list[str]) -> int:
    """A word is a benchmark's name, or `growth:DIMENSION`, or `growth:DIMENSION:TEXT`."""
    chosen = [word.split(":", 1) if word.startswith("growth:") else [word] for word in words]
    if unknown := {name for name, *_ in chosen} - MEASURES.keys():
        raise SystemExit(f"no benchmark {unknown.pop()}; there are {', '.join(MEASURES)}")
    cores = len(os.sched_getaffinity(0))
    print(f"{cores} cores, Linux {platform.release()}, Python {platform.python_version()}")
    grows_too_fast = False
    for name, *arguments in chosen or [[name] for name in MEASURES]:
        for row in MEASURES[name](*arguments):
            target = f"{'>=' if row.higher_is_better else '<='} {row.target}"
            verdict = "met" if row.met else "MISSED"
            print(f"{row.what:42}{row.value:6.2f}  {target:8}{verdict:8}{row.figures}", flush=True)
            # The other benchmarks' targets depend on the machine, so they fail nothing.
            grows_too_fast |= name == "growth" and not row.met
    return int(grows_too_fast)


sys.exit(main(sys.argv[1:]))

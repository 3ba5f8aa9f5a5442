"""`python -m benchmarks [NAME...]`. Run it on a machine that is otherwise idle."""

import os
import platform
import sys

from benchmarks import checkpoints, commands, crowd, many_hosts, many_jobs, scheduling, throughput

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
    )
}


def main(names: list[str]) -> None:
    if unknown := set(names) - MEASURES.keys():
        raise SystemExit(f"no benchmark {unknown.pop()}; there are {', '.join(MEASURES)}")
    cores = len(os.sched_getaffinity(0))
    print(f"{cores} cores, Linux {platform.release()}, Python {platform.python_version()}")
    for name in names or MEASURES:
        for row in MEASURES[name]():
            target = f"{'>=' if row.higher_is_better else '<='} {row.target}"
            verdict = "met" if row.met else "MISSED"
            print(f"{row.what:42}{row.value:6.2f}  {target:8}{verdict:8}{row.figures}", flush=True)


main(sys.argv[1:])

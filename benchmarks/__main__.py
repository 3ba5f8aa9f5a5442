"""`python -m benchmarks [NAME...]`. Run it on a machine that is otherwise idle."""

import os
import platform
import sys

from benchmarks import checkpoints, measures, scheduling

MEASURES = {
    measure.__name__: measure
    for measure in (
        measures.array,
        measures.shared,
        measures.qsub,
        measures.start,
        measures.listing,
        measures.burst,
        checkpoints.cycle,
        scheduling.job_end,
        scheduling.trace,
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
            print(f"{row.what:36}{row.value:6.2f}  {target:8}{verdict:8}{row.figures}", flush=True)


main(sys.argv[1:])

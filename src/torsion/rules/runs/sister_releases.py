"""Storing that a sister node is done with a run, without storing the whole run again."""

from torsion.model.ranges import Ranges
from torsion.model.run import Run
from torsion.model.sister_release import SisterRelease
from torsion.rules.state import Cluster
from torsion.rules.tables.runs import RunPart


def save(cluster: Cluster, part: RunPart) -> None:
    """Stores the release of a part, unless the whole run is in the batch anyway.

    Nothing else in the run's record may have changed since it was last saved.
    """
    run = part.live.record
    if (run.number, run.attempt) not in cluster.changes.runs:
        release = SisterRelease(run.number, run.attempt, part.rank, part.usage)
        cluster.changes.releases[release.key] = release
        part.live.releases.append(release)


def drop(cluster: Cluster, releases: list[SisterRelease]) -> None:
    """Deletes releases whose run is stored whole in this batch, or is gone."""
    for release in releases:
        cluster.changes.releases[release.key] = None
    releases.clear()


def recover(cluster: Cluster, runs: list[Run], releases: list[SisterRelease]) -> None:
    """Applies the stored releases to their runs. Call it before the runs are adopted."""
    by_run: dict[tuple[int, int], list[SisterRelease]] = {}
    for release in releases:
        by_run.setdefault((release.number, release.attempt), []).append(release)
    for run in runs:
        _apply(cluster, run, by_run.get((run.number, run.attempt), []))
    drop(cluster, releases)


def _apply(cluster: Cluster, run: Run, releases: list[SisterRelease]) -> None:
    # If the run was stored whole after some of these releases, it includes those already.
    uncounted = [release for release in releases if release.rank not in run.released.ranks]
    if not uncounted:
        return
    ranks = Ranges.of((release.rank, release.rank + 1) for release in uncounted)
    run.released = run.released.with_ranks(ranks)
    for release in uncounted:
        if release.usage:
            run.released = run.released.with_usage(release.usage)
    cluster.save_run(run)

"""Storing that a sister node is done with a run, without storing the whole run again."""

from torsion.model.ranges import Ranges
from torsion.model.run import Run, Usage
from torsion.model.sister_release import SisterRelease
from torsion.rules.state import Cluster, RunPart


def save(cluster: Cluster, part: RunPart) -> None:
    """Stores a part that was just released. Nothing else of its run may have changed."""
    run = part.live.record
    if (run.number, run.attempt) not in cluster.changes.runs:
        release = SisterRelease(run.number, run.attempt, part.rank, part.usage)
        cluster.changes.releases[release.key] = release
        part.live.releases.append(release)


def drop(cluster: Cluster, releases: list[SisterRelease]) -> None:
    """Deletes records whose run is stored whole in this batch, or is gone."""
    for release in releases:
        cluster.changes.releases[release.key] = None
    releases.clear()


def recover(cluster: Cluster, runs: list[Run], releases: list[SisterRelease]) -> None:
    """Applies the stored releases to their runs. Call it before the runs are adopted."""
    by_run: dict[tuple[int, int], list[SisterRelease]] = {}
    for release in releases:
        by_run.setdefault((release.number, release.attempt), []).append(release)
    for run in runs:
        own = by_run.get((run.number, run.attempt), [])
        # The run may have been stored whole since, and then it has counted some already.
        uncounted = [release for release in own if release.rank not in run.released]
        if uncounted:
            run.released |= Ranges.of((release.rank, release.rank + 1) for release in uncounted)
            cluster.save_run(run)
        for release in uncounted:
            if release.usage:
                run.sisters_usage = (run.sisters_usage or Usage()).plus(release.usage)
    drop(cluster, releases)

"""Answers that show the scheduler's plans, which are empty until it has reviewed every request."""

from collections.abc import Callable, Generator
from typing import TypeVar

from torsion.rules.state import Cluster

Answer = TypeVar("Answer")


def when_reviewed(
    cluster: Cluster, answer: Callable[[], Answer]
) -> Answer | Generator[None, None, Answer]:
    """Answers at once, or in steps that first finish the review after a change of settings."""
    if cluster.scheduler.has_applied_settings(cluster.now.wall):
        return answer()
    return _review_first(cluster, answer)


def _review_first(cluster: Cluster, answer: Callable[[], Answer]) -> Generator[None, None, Answer]:
    scheduler = cluster.scheduler
    while not scheduler.has_applied_settings(cluster.now.wall):
        scheduler.continue_review(cluster.now.wall)
        yield
    return answer()

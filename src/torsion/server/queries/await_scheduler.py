"""Delaying an answer that shows the scheduler's plans until those plans exist.

After a change of settings, the plans are empty until every request group has been reviewed.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

from torsion.rules.state import Cluster

Answer = TypeVar("Answer")


def after_review(
    cluster: Cluster, answer: Callable[[], Answer]
) -> Answer | Generator[None, None, Answer]:
    """Calls `answer` at once, or returns the steps that finish the review and then call it."""
    if cluster.scheduler.has_applied_settings(cluster.now.wall):
        return answer()
    return _review_first(cluster, answer)


def _review_first(cluster: Cluster, answer: Callable[[], Answer]) -> Generator[None, None, Answer]:
    scheduler = cluster.scheduler
    while not scheduler.has_applied_settings(cluster.now.wall):
        scheduler.continue_review(cluster.now.wall)
        yield
    return answer()

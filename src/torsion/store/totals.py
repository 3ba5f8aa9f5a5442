"""The rows of the table `totals`: labelling them, and working them out from the other tables."""

from collections import defaultdict
from collections.abc import Iterable

from torsion.model import totals
from torsion.model.changes import Changes
from torsion.model.clock import period_of
from torsion.model.job import Job
from torsion.model.outcome_kind import kind_of
from torsion.model.run import Run
from torsion.model.totals import Totals
from torsion.store.interface import Store


def label_totals(store: Store, changes: Changes) -> None:
    """Completes a batch, so that all the totals of its jobs get those jobs' present credentials.

    No other batch may be committing at the time.
    """
    purged = [job.number for job in changes.jobs.values() if job.purged]
    for number in (*changes.reassigned, *purged):
        for period in store.totals_by_period(number):
            # Adding nothing to a row still writes its labels.
            changes.add_totals(period, number, Totals())
    for period, number in list(changes.totals):
        # A run that was given up may still report its usage, after its job has left memory.
        if number not in changes.jobs:
            if job := store.job(number):
                changes.labelling_jobs[number] = job
            else:
                del changes.totals[period, number]


def totals_from_records(job: Job, runs: Iterable[Run]) -> dict[int, Totals]:
    """Returns a job's totals by period, as the rules would have added them up."""
    by_period: dict[int, Totals] = defaultdict(Totals)

    def count(at: float, more: Totals) -> None:
        by_period[period_of(at)] = by_period[period_of(at)].plus(more)

    for run in runs:
        if run.outcome:
            count(run.outcome.at, totals.of_run(run, job.created_at))
    if job.array:
        for cancellation in job.array.cancellations:
            count(cancellation.at, Totals(deleted=len(cancellation.positions)))
    elif job.outcome and not by_period:
        count(job.outcome.at, totals.without_run(kind_of(job.outcome, None)))
    return by_period

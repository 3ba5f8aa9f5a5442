"""`torsion wait`: wait for jobs to end, and exit with the status of the first that failed."""

import sys
import time
from argparse import Namespace
from contextlib import suppress

from torsion.client.api import Client
from torsion.commands.torsion.support.messages import say
from torsion.pbs.exit_status import as_exit_code
from torsion.protocol.api_types import Elements

_EXIT_TIMED_OUT = 124  # The program `timeout` exits with this code too.
_REDRAW_S = 0.25


def main(arguments: Namespace) -> int:
    client = Client()
    give_up_at = time.monotonic() + (arguments.timeout or float("inf"))
    jobs = [client.job(job_id) for job_id in arguments.jobs]
    array_ids = [job.id for job in jobs if job.elements]
    if array_ids and sys.stderr.isatty():
        _show_progress(client, array_ids, give_up_at)
    try:
        jobs = client.wait_all([job.id for job in jobs], give_up_at - time.monotonic())
    except TimeoutError as error:
        say(f"no longer waiting, and {error}")
        return _EXIT_TIMED_OUT
    for job in jobs:
        if not job.succeeded or job.output_trouble:
            say(client.why(job.id).summary)
    failed_jobs = [job for job in jobs if not job.succeeded]
    return as_exit_code(failed_jobs[0].exit_status) if failed_jobs else 0


def _show_progress(client: Client, array_ids: list[str], give_up_at: float) -> None:
    """Shows a progress bar for each array, until all are complete or the time is up."""
    # These imports are late because rich is slow to import.
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[counts]}", markup=False),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=Console(stderr=True)) as display:
        bar_by_unfinished_id = {job_id: display.add_task(job_id, counts="") for job_id in array_ids}
        while bar_by_unfinished_id and time.monotonic() < give_up_at:
            with suppress(TimeoutError):
                client.wait(next(iter(bar_by_unfinished_id)), _REDRAW_S)
            for job_id, bar in list(bar_by_unfinished_id.items()):
                array = client.job(job_id)
                elements = array.elements
                assert elements is not None
                ended = elements.succeeded + elements.failed
                display.update(bar, total=elements.total, completed=ended, counts=_counts(elements))
                if array.state == "complete":
                    del bar_by_unfinished_id[job_id]


def _counts(elements: Elements) -> str:
    counts = {"running": elements.running, "failed": elements.failed}
    return ", ".join(f"{count} {state}" for state, count in counts.items() if count)

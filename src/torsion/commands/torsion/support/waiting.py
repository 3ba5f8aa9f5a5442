"""Waiting for jobs, for `torsion wait` and for the option --wait."""

import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from shlex import quote
from threading import Thread

from torsion.client.api import Client
from torsion.client.api_arguments import Stream
from torsion.client.session import Unreachable
from torsion.client.task_client import write_out
from torsion.commands.torsion.support.messages import say
from torsion.pbs.errors import PbsError
from torsion.pbs.exit_status import as_exit_code
from torsion.protocol.api_types import Elements, Job

_EXIT_TIMED_OUT = 124  # The program `timeout` exits with this code too.
_REDRAW_S = 0.25


def wait_for(client: Client, job_ids: Sequence[str], timeout_s: float | None = None) -> int:
    """Waits for the jobs, says what went wrong, and returns the first failed job's exit code."""
    give_up_at = time.monotonic() + (timeout_s or float("inf"))
    jobs = [client.job(job_id) for job_id in job_ids]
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
            say_what_happened(client, job)
    failed_jobs = [job for job in jobs if not job.succeeded]
    return as_exit_code(failed_jobs[0].exit_status) if failed_jobs else 0


def print_id_and_wait(client: Client, job_ids: Sequence[str]) -> int:
    """Does what --wait asks for after a submission, and returns the exit code.

    The output of a single job is relayed. Its id then goes to standard error, to stay out of that.
    """
    job_id = job_ids[0]
    try:
        if len(job_ids) == 1 and client.job(job_id).elements is None:
            say(f"submitted {job_id}")
            _relay_output(client, job_id)
        else:
            print(job_id, flush=True)
        return wait_for(client, job_ids)
    except (KeyboardInterrupt, BrokenPipeError, Unreachable):
        say(f"no longer waiting, but {job_id} goes on; `qdel {quote(job_id)}` ends it")
        raise


def say_what_happened(client: Client, job: Job) -> None:
    summary = client.why(job.id, failures=False).summary
    has_failures = job.elements and job.elements.unsuccessful
    say(f"{summary} `torsion why {quote(job.id)}` says more." if has_failures else summary)


def _relay_output(client: Client, job_id: str) -> None:
    """Copies both of a job's streams to this process's own, until the job ends."""
    job = client.job(job_id)

    def relay(stream: Stream, descriptor: int) -> None:
        if (job.output_path if stream == "output" else job.error_path).endswith(":/dev/null"):
            return
        # If the output cannot be read, the job's reason says why, and its exit status still counts.
        try:
            for data in client.output(job_id, stream, follow=True):
                write_out(descriptor, data)
        except Unreachable:
            raise
        except PbsError as error:
            say(error)

    def relay_errors() -> None:
        with suppress(OSError, Unreachable):
            relay("error", sys.stderr.fileno())

    if not job.starts and job.state != "complete":
        say(f"{job_id} is waiting: {job.reason}")
    errors = Thread(target=relay_errors, daemon=True)
    if not client.show(job_id, use=False).joins_streams:
        errors.start()
    relay("output", sys.stdout.fileno())
    if errors.ident:
        errors.join()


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
                ended = elements.succeeded + elements.unsuccessful
                display.update(bar, total=elements.total, completed=ended, counts=_counts(elements))
                if array.state == "complete":
                    del bar_by_unfinished_id[job_id]


def _counts(elements: Elements) -> str:
    counts = {"running": elements.running, "failed": elements.failed, "deleted": elements.deleted}
    return ", ".join(f"{count} {state}" for state, count in counts.items() if count)

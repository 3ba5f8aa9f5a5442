"""`torsion wait` and `torsion logs`."""

import sys
import time
from argparse import Namespace
from contextlib import suppress

from torsion.client.api import Client
from torsion.client.task_client import write_out
from torsion.commands.common.command import say
from torsion.pbs.exit_status import as_exit_code
from torsion.protocol.api_types import Job

_TIMED_OUT = 124
_REDRAW_S = 0.25


def wait(arguments: Namespace) -> int:
    client = Client()
    give_up_at = time.monotonic() + (arguments.timeout or float("inf"))
    jobs = [client.job(it) for it in arguments.jobs]
    if sys.stderr.isatty() and any(it.elements for it in jobs):
        _show_progress(client, [it.id for it in jobs if it.elements], give_up_at)
    try:
        jobs = client.wait_all([it.id for it in jobs], give_up_at - time.monotonic())
    except TimeoutError as error:
        say("torsion", f"no longer waiting, and {error}")
        return _TIMED_OUT
    failed = [it for it in jobs if not it.succeeded]
    for job in jobs:
        if not job.succeeded or job.output_trouble:
            say("torsion", client.why(job.id).summary)
    return as_exit_code(failed[0].exit_status) if failed else 0


def logs(arguments: Namespace) -> int:
    client = Client()
    job = client.job(arguments.job)
    if not job.starts and not job.elements:
        say("torsion", client.why(job.id).summary)
    for piece in client.output(
        job.id, "error" if arguments.error else "output", follow=arguments.follow
    ):
        write_out(sys.stdout.fileno(), piece)
    return 0


def _show_progress(client: Client, arrays: list[str], give_up_at: float) -> None:
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[rest]}", markup=False),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with progress.Progress(*columns, console=Console(stderr=True)) as bars:
        tasks = {it: bars.add_task(it, rest="") for it in arrays}
        while tasks and time.monotonic() < give_up_at:
            with suppress(TimeoutError):
                client.wait(next(iter(tasks)), _REDRAW_S)
            for job in [client.job(it) for it in tasks]:
                assert job.elements is not None
                done = job.elements.succeeded + job.elements.failed
                bars.update(
                    tasks[job.id], total=job.elements.total, completed=done, rest=_rest(job)
                )
                if job.state == "complete":
                    del tasks[job.id]


def _rest(job: Job) -> str:
    assert job.elements is not None
    counts = {"running": job.elements.running, "failed": job.elements.failed}
    return ", ".join(f"{count} {what}" for what, count in counts.items() if count)

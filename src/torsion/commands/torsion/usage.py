"""`torsion usage`: add up the core-hours and the efficiency of finished jobs."""

import time
from argparse import Namespace

from msgspec.structs import asdict

from torsion.client.api import Client
from torsion.client.spreadsheet import USAGE_FIGURES
from torsion.commands.common.tables import Column
from torsion.commands.torsion.support import finished_jobs
from torsion.model.clock import period_of
from torsion.pbs.units import format_duration

_DEFAULT_PERIOD_S = 30 * 24 * 3600
_FIGURE_COLUMNS = (
    Column("jobs", "JOBS", numeric=True),
    Column("failed", "FAILED", numeric=True),
    Column("deleted", "DELETED", numeric=True),
    *finished_jobs.EFFICIENCY_COLUMNS,
    Column("gpu_hours", "GPU-H", "{:.2f}".format, numeric=True),
    Column("mean_wait_s", "MEAN WAIT", format_duration, numeric=True),
    Column("utilisation", "OF CAPACITY", "{:.1%}".format, numeric=True),
)


def main(arguments: Namespace) -> int:
    if arguments.since is None:
        # From the start of a period, the answer comes from the stored totals, which is far quicker.
        arguments.since = period_of(time.time() - _DEFAULT_PERIOD_S)
    by = list(dict.fromkeys(arguments.by or ["user"]))
    report = Client().usage(by, **finished_jobs.filters(arguments))
    keys = (*by, *USAGE_FIGURES)
    rows = [{key: getattr(row, key) for key in keys} for row in report.rows]
    if arguments.format == "table" and len(rows) > 1:
        rows.append(asdict(report.total) | {by[0]: "total"})
    columns = (*(Column(key, key.upper()) for key in by), *_FIGURE_COLUMNS)
    finished_jobs.print_rows(arguments.format, columns, keys, rows)
    return 0

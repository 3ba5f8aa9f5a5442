"""The routes that describe the cluster as a whole."""

from typing import Annotated

from litestar import get
from litestar.params import QueryParameter

from torsion.protocol import api_types
from torsion.web.routes.parameters import BLOCKING, Client


@get("/me", **BLOCKING)
def get_identity(client: Client) -> api_types.Identity:
    """Returns the token's user, and that user's rights."""
    return client.identity()


@get("/summary", **BLOCKING)
def get_summary(client: Client) -> api_types.Summary:
    """Returns the figures for the whole cluster, from which /metrics is made."""
    return client.summary()


@get("/findings", **BLOCKING)
def list_findings(client: Client) -> list[api_types.Finding]:
    """Lists the problems that `torsion doctor` gets from the server."""
    return client.findings()


@get("/trend", **BLOCKING)
def list_samples(
    client: Client, since: Annotated[int, QueryParameter(ge=0, le=2**53)] = 0
) -> list[api_types.Sample]:
    """Lists samples of how busy the cluster has been, going back up to a week."""
    return client.trend(since)


@get("/schedule", **BLOCKING)
def get_schedule(client: Client) -> list[api_types.Planned]:
    """Lists the hundred largest runs, the next jobs to start, and the reservations."""
    return client.schedule()


@get("/counts", **BLOCKING)
def count_jobs(client: Client) -> api_types.JobCounts:
    """Counts the unfinished jobs and elements by state, as `qstat -t` lists them."""
    return client.counts()


HANDLERS = [get_identity, get_summary, list_findings, list_samples, get_schedule, count_jobs]

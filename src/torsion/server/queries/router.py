"""Which module answers each request that changes nothing."""

import asyncio
import logging
import time
from collections.abc import Callable, Generator
from typing import NamedTuple, assert_never

from torsion.protocol import requests
from torsion.protocol.replies import Done, Reply
from torsion.protocol.requests import Await, Follow, Query, Wait
from torsion.rules import permissions
from torsion.rules.events import Caller
from torsion.server.backup.on_request import Backups
from torsion.server.commit.pipeline import Pipeline
from torsion.server.queries import (
    event_stream,
    explain_job,
    job_history,
    list_jobs,
    scheduler_status,
    search_jobs,
    show_config,
    wait,
)
from torsion.server.queries.cluster_summary import Inquiries

log = logging.getLogger(__name__)
HISTORY = (-1, False)  # What those wait for who follow the events.
# A query that is worked out a step at a time, so that others' requests can come between.
QuerySteps = Generator[None, None, Reply]


class NotYet(NamedTuple):
    """The request is to be asked again when there is news of this."""

    awaited: list_jobs.Awaited
    request: Wait | Await | Follow


class Queries:
    def __init__(
        self, pipeline: Pipeline, inquiries: Inquiries, terminate: Callable[[], None]
    ) -> None:
        self._pipeline, self._inquiries, self._terminate = pipeline, inquiries, terminate
        self._backups = Backups(pipeline.store)

    def answer(
        self, caller: Caller, request: Query, directions: tuple[list[str], bytes]
    ) -> Reply | QuerySteps | NotYet:
        """`directions` are the server's addresses and its authority's fingerprint."""
        engine, now = self._pipeline.engine, time.time()
        match request:
            case requests.ListJobs():
                return list_jobs.list_jobs(engine, caller, request, now)
            case requests.Describe():
                return show_config.describe(engine, request, now)
            case requests.Survey():
                return scheduler_status.survey(engine.cluster, caller, request)
            case requests.ListTokens():
                return show_config.tokens(engine.cluster, caller, *directions)
            case requests.Trace():
                return job_history.trace(engine, caller, request, now)
            case requests.Explain():
                return explain_job.explain(engine, caller, request, now)
            case requests.Inquire():
                return self._inquiries.answer(caller, request)
            case requests.Search():
                return search_jobs.search(engine, caller, request, now)
            case requests.Backup():
                return self._backups.check(caller, request)
            case requests.Terminate():
                permissions.require(caller, manager=False)
                log.info("stopping at request of %s", caller.title)
                asyncio.get_running_loop().call_soon(self._terminate)
                return Done()
            case requests.Follow():
                events = event_stream.follow(engine, caller, request, now)
                return NotYet(HISTORY, request) if events.resume == request.after else events
            case requests.Await():
                awaited, reply = wait.check(engine, caller, request, now)
                return reply if reply.complete else NotYet(awaited, request)
            case requests.Wait():
                awaited, reply = list_jobs.check_wait(engine, caller, request.job, now)
                return reply if reply.complete else NotYet(awaited, request)
            case _:
                assert_never(request)

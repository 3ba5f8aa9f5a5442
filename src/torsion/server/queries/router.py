"""Which module answers each request that changes nothing."""

import asyncio
import logging
import time
from collections.abc import Callable, Generator
from typing import NamedTuple, assert_never

from torsion.protocol import requests
from torsion.protocol.replies import Done, Reply
from torsion.protocol.requests import FollowEvents, Query, WaitForJob, WaitForRunChange
from torsion.rules import permissions
from torsion.rules.events import Caller
from torsion.server.backup.on_request import RequestedBackups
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
from torsion.server.queries.cluster_summary import ClusterInfo

log = logging.getLogger(__name__)
HISTORY = (-1, False)  # What those wait for who follow the events.
# A query that is worked out a step at a time, so that others' requests can come between.
QuerySteps = Generator[None, None, Reply]


class AnswerNotReady(NamedTuple):
    """The request is to be asked again when there is news of this."""

    awaited: list_jobs.Awaited
    request: WaitForJob | WaitForRunChange | FollowEvents


class QueryRouter:
    def __init__(
        self, pipeline: Pipeline, inquiries: ClusterInfo, terminate: Callable[[], None]
    ) -> None:
        self._pipeline, self._inquiries, self._terminate = pipeline, inquiries, terminate
        self._backups = RequestedBackups(pipeline.store)

    def answer(
        self, caller: Caller, request: Query, directions: tuple[list[str], bytes]
    ) -> Reply | QuerySteps | AnswerNotReady:
        """`directions` are the server's addresses and its authority's fingerprint."""
        engine, now = self._pipeline.engine, time.time()
        match request:
            case requests.ListJobs():
                return list_jobs.list_jobs(engine, caller, request, now)
            case requests.GetAttributes():
                return show_config.describe(engine, request, now)
            case requests.GetSchedulerStatus():
                return scheduler_status.survey(engine.cluster, caller, request)
            case requests.ListTokens():
                return show_config.tokens(engine.cluster, caller, *directions)
            case requests.GetJobHistory():
                return job_history.trace(engine, caller, request, now)
            case requests.ExplainJob():
                return explain_job.explain(engine, caller, request, now)
            case requests.GetClusterInfo():
                return self._inquiries.answer(caller, request)
            case requests.SearchJobs():
                return search_jobs.search(engine, caller, request, now)
            case requests.Backup():
                return self._backups.check(caller, request)
            case requests.Terminate():
                permissions.require(caller, manager=False)
                log.info("stopping at request of %s", caller.title)
                asyncio.get_running_loop().call_soon(self._terminate)
                return Done()
            case requests.FollowEvents():
                events = event_stream.follow(engine, caller, request, now)
                return (
                    AnswerNotReady(HISTORY, request) if events.resume == request.after else events
                )
            case requests.WaitForRunChange():
                awaited, reply = wait.check(engine, caller, request, now)
                return reply if reply.complete else AnswerNotReady(awaited, request)
            case requests.WaitForJob():
                awaited, reply = list_jobs.check_wait(engine, caller, request.job, now)
                return reply if reply.complete else AnswerNotReady(awaited, request)
            case _:
                assert_never(request)

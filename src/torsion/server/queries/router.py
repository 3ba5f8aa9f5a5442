"""The table of queries: which function answers each request that changes nothing.

To add a query, add its class to the `Query` union in `protocol/requests.py`, write its function in
this package, and add a case to `QueryRouter.answer`. mypy reports a query that has no case.

A query runs on the event loop, so it must be quick. It can raise PbsError, or return one of these:

- A reply. A long listing returns one page at a time, with the place from which to resume.
- A generator that yields between steps and returns the reply. Other requests run between the steps.
- `AnswerNotReady`, to be run again when there is news.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Generator
from typing import NamedTuple, assert_never

from torsion.protocol import requests
from torsion.protocol.replies import Done, Reply
from torsion.rules import permissions
from torsion.rules.events import Caller
from torsion.server.backup.on_request import RequestedBackups
from torsion.server.commit.pipeline import Pipeline
from torsion.server.queries import (
    describe_job,
    event_stream,
    explain_job,
    job_history,
    list_jobs,
    list_results,
    list_totals,
    map_array,
    scheduler_status,
    search_jobs,
    server_queue_node_attributes,
    sweep_rows,
    wait,
)
from torsion.server.queries.cluster_summary import ClusterInfo

log = logging.getLogger(__name__)
QuerySteps = Generator[None, None, Reply]
# What a join token tells a host: the server's addresses, and the fingerprint of its CA.
JoinDirections = tuple[list[str], bytes]


class AnswerNotReady(NamedTuple):
    """The query is to be run again when there is news of what `key` stands for."""

    key: wait.WaitKey


class QueryRouter:
    """Calls the function that answers a query."""

    def __init__(
        self, pipeline: Pipeline, cluster_info: ClusterInfo, terminate: Callable[[], None]
    ) -> None:
        self._pipeline = pipeline
        self._cluster_info = cluster_info
        self._terminate = terminate
        self._backups = RequestedBackups(pipeline.store)

    def answer(
        self, caller: Caller, request: requests.Query, join_directions: JoinDirections
    ) -> Reply | QuerySteps | AnswerNotReady:
        engine = self._pipeline.engine
        now = time.time()
        match request:
            case requests.ListJobs():
                return list_jobs.list_jobs(engine, caller, request, now)
            case requests.GetAttributes():
                return server_queue_node_attributes.get_attributes(engine, request, now)
            case requests.GetSchedulerStatus():
                return scheduler_status.get_scheduler_status(engine.cluster, caller, request)
            case requests.ListTokens():
                return server_queue_node_attributes.list_tokens(
                    engine.cluster, caller, *join_directions
                )
            case requests.GetJobHistory():
                return job_history.get_job_history(engine, caller, request, now)
            case requests.ExplainJob():
                return explain_job.explain_job(engine, caller, request, now)
            case requests.DescribeJob():
                return describe_job.describe_job(engine, caller, request, now)
            case requests.ListResults():
                return list_results.list_results(engine, caller, request, now)
            case requests.ListRows():
                return sweep_rows.list_rows(engine, caller, request, now)
            case requests.FindSweeps():
                return sweep_rows.find_sweeps(engine, caller, request, now)
            case requests.GetClusterInfo():
                return self._cluster_info.answer(caller, request)
            case requests.SearchJobs():
                return search_jobs.search_jobs(engine, caller, request, now)
            case requests.MapArray():
                return map_array.map_array(engine, caller, request, now)
            case requests.ListTotals():
                return list_totals.list_totals(engine, caller, request)
            case requests.GetCapacity():
                return list_totals.get_capacity(engine, self._cluster_info.capacity, request, now)
            case requests.Backup():
                return self._backups.start_or_poll(caller, request)
            case requests.Terminate():
                return self._stop_server(caller)
            case requests.FollowEvents():
                events = event_stream.follow_events(engine, caller, request, now)
                return AnswerNotReady(wait.HISTORY) if events.resume == request.after else events
            case requests.WaitForRunChange():
                key, result = wait.check_run_change(engine, caller, request, now)
                return result if result.complete else AnswerNotReady(key)
            case requests.WaitForJob():
                key, result = wait.check_job(engine, caller, request, now)
                return result if result.complete else AnswerNotReady(key)
            case _:
                assert_never(request)

    def _stop_server(self, caller: Caller) -> Done:
        permissions.require(caller, manager=False)
        log.info("stopping at request of %s", caller.title)
        asyncio.get_running_loop().call_soon(self._terminate)
        return Done()

"""Commands' listings, answered in this process by a rig's server."""

from collections.abc import Generator

import msgspec

from torsion.protocol import requests
from torsion.rules.events import Caller
from torsion.server.capacity_history import CapacityHistory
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
)
from torsion.server.queries.cluster_summary import ClusterInfo

CALLER = Caller("ada", 1000, "lab", "head", manager=True, operator=True)


class RigSession:
    """Replaces a command's Session, and answers its queries from a rig."""

    def __init__(self, rig):
        self._rig = rig

    def ask(self, fields, request_id=b""):
        reply = self._answer(msgspec.convert(fields, requests.Query))
        while isinstance(reply, Generator):
            try:
                next(reply)
            except StopIteration as finished:
                reply = finished.value
        return msgspec.to_builtins(reply)

    def pages(self, fields):
        yield (page := self.ask(fields))
        while page["resume"] is not None:
            yield (page := self.ask(fields | {"resume": page["resume"]}))

    def rows(self, **fields):
        return [row for page in self.pages({"type": "listjobs", **fields}) for row in page["rows"]]

    def _answer(self, request):
        engine, now = self._rig.engine, self._rig.now.wall
        match request:
            case requests.ListJobs():
                return list_jobs.list_jobs(engine, CALLER, request, now)
            case requests.SearchJobs():
                return search_jobs.search_jobs(engine, CALLER, request, now)
            case requests.GetJobHistory():
                return job_history.get_job_history(engine, CALLER, request, now)
            case requests.ExplainJob():
                return explain_job.explain_job(engine, CALLER, request, now)
            case requests.DescribeJob():
                return describe_job.describe_job(engine, CALLER, request, now)
            case requests.ListResults():
                return list_results.list_results(engine, CALLER, request, now)
            case requests.MapArray():
                return map_array.map_array(engine, CALLER, request, now)
            case requests.ListTotals():
                return list_totals.list_totals(engine, CALLER, request)
            case requests.GetCapacity():
                return list_totals.get_capacity(engine, CapacityHistory(self._rig), request, now)
            case requests.GetClusterInfo():
                return ClusterInfo(self._rig, None, None).answer(CALLER, request)
            case requests.FollowEvents():
                return event_stream.follow_events(engine, CALLER, request, now)
            case requests.GetSchedulerStatus():
                return scheduler_status.get_scheduler_status(engine.cluster, CALLER, request)
            case requests.GetAttributes():
                return server_queue_node_attributes.get_attributes(engine, request, now)
        raise NotImplementedError(request)

"""Which module answers each request that changes nothing."""

import asyncio
import logging
import time
from collections.abc import Callable, Generator
from typing import NamedTuple, assert_never

from torsion.cluster import rights
from torsion.cluster.events import Caller
from torsion.server import (
    awaiting,
    describing,
    explaining,
    following,
    listing,
    searching,
    surveying,
    tracing,
)
from torsion.server.backups import Backups
from torsion.server.inquiring import Inquiries
from torsion.server.pipeline import Pipeline
from torsion.wire import requests
from torsion.wire.replies import Done, Reply
from torsion.wire.requests import Await, Follow, Query, Wait

log = logging.getLogger(__name__)
HISTORY = (-1, False)  # What those wait for who follow the events.
# A query that is worked out a step at a time, so that others' requests can come between.
QuerySteps = Generator[None, None, Reply]


class NotYet(NamedTuple):
    """The request is to be asked again when there is news of this."""

    awaited: listing.Awaited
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
                return listing.list_jobs(engine, caller, request, now)
            case requests.Describe():
                return describing.describe(engine, request, now)
            case requests.Survey():
                return surveying.survey(engine.cluster, caller, request)
            case requests.ListTokens():
                return describing.tokens(engine.cluster, caller, *directions)
            case requests.Trace():
                return tracing.trace(engine, caller, request, now)
            case requests.Explain():
                return explaining.explain(engine, caller, request, now)
            case requests.Inquire():
                return self._inquiries.answer(caller, request)
            case requests.Search():
                return searching.search(engine, caller, request, now)
            case requests.Backup():
                return self._backups.check(caller, request)
            case requests.Terminate():
                rights.require(caller, manager=False)
                log.info("stopping at request of %s", caller.title)
                asyncio.get_running_loop().call_soon(self._terminate)
                return Done()
            case requests.Follow():
                events = following.follow(engine, caller, request, now)
                return NotYet(HISTORY, request) if events.resume == request.after else events
            case requests.Await():
                awaited, reply = awaiting.check(engine, caller, request, now)
                return reply if reply.complete else NotYet(awaited, request)
            case requests.Wait():
                awaited, reply = listing.check_wait(engine, caller, request.job, now)
                return reply if reply.complete else NotYet(awaited, request)
            case _:
                assert_never(request)

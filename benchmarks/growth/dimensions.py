"""Defines the dimensions: the ways in which a cluster can be large.

Each public function fills a site to a given size in one dimension, and gives that dimension its
name. The function also points the cases' placeholders at what it has made.
"""

import math
import os
import time
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.growth.site import (
    LONG_SCRIPT,
    RUNNING_WALLTIME_S,
    SHORT_SCRIPT,
    WAITING_WALLTIME_S,
    Site,
    waiting_job,
)
from tests.support.shell import wait_until
from torsion import JobRequest
from torsion.client.api_session import ApiSession
from torsion.protocol.requests import Submit
from torsion.rules.events import Caller, Now
from torsion.server.commit.engine import Engine
from torsion.store import location

_FEW_NODES = 10
_FIRST_UID = 2_000_000


class Dimension(NamedTuple):
    """One way in which a cluster can be large."""

    fill: Callable[[Site, int], None]
    small_size: int  # The large size is ten times this.

    def emulated_node_count(self, size: int) -> int:
        return size if self.fill is nodes else _FEW_NODES


def jobs(site: Site, size: int) -> None:
    """Submits separate waiting jobs that form one request group."""
    _point_cases_at(site, site.submit([waiting_job() for _ in range(size)]))


def request_groups(site: Site, size: int) -> None:
    """Submits waiting jobs that each have a walltime of their own."""
    _point_cases_at(site, site.submit([waiting_job(extra_s) for extra_s in range(size)]))


def elements(site: Site, size: int) -> None:
    """Submits one waiting array."""
    (array,) = site.submit([waiting_job(array=f"1-{size}")])
    site.placeholders |= {
        "array": array,
        "waiting": array.replace("[]", f"[{size}]"),
        "many": array,
    }


def gaps(site: Site, size: int) -> None:
    """Submits one array with scattered indices. The cases name every second element by its id."""
    indices = [3 * position + position % 2 for position in range(size)]
    (array,) = site.submit([waiting_job(array=",".join(map(str, indices)))])
    _point_cases_at(site, [array.replace("[]", f"[{index}]") for index in indices[::2]])
    site.placeholders["array"] = array


def edges(site: Site, size: int) -> None:
    """Submits as many parents as children, and makes each child depend on every parent."""
    count = math.isqrt(size)
    parents = site.submit([waiting_job() for _ in range(count)])
    depend = f"afterany:{':'.join(parents)}"
    children = site.submit([waiting_job(depend=depend) for _ in range(count)])
    site.placeholders |= {"waiting": children[-1], "many": " ".join(parents)}


def queues(site: Site, size: int) -> None:
    """Creates queues that each have a setting in the policy, a limit and a waiting job."""
    names = [f"q{number}" for number in range(size)]
    settings = "queue_type = e, enabled = true, started = true, max_running = 100"
    site.head.write("site.qmgr", "".join(f"set queue {name} max_running = 99\n" for name in names))
    site.shell(f"qmgr -c 'create queue {','.join(names)} {settings}'")
    _load_policy(site, [f"CLASSCFG[{name}] PRIORITY=1" for name in names])
    _point_cases_at(site, site.submit([waiting_job(queue=name) for name in names]))
    site.placeholders |= {"queue": names[-1], "queues": " ".join(names)}


def users(site: Site, size: int) -> None:
    """Adds users who each have limits, a fairshare target, past usage and a waiting job.

    The machine has no such accounts, so their jobs are written to the store while the server is
    stopped.
    """
    names = [f"user{number}" for number in range(size)]
    policy = ["FSPOLICY DEDICATEDPS", "FSWEIGHT 1", "FSUSERWEIGHT 1"]
    policy += (f"USERCFG[{name}] FSTARGET=1 MAXJOB=10 MAXIJOB=10" for name in names)
    _load_policy(site, policy)
    usage = [((name, "lab", "", "batch"), [(int(time.time()) - 60, 60)]) for name in names]
    _send_requests(site, [{"type": "import", "usage": usage}])
    site.shell("torsion down")
    job_ids = _store_a_job_for_each(site, names)
    site.shell("torsion up")
    site.wait_for_nodes()
    _point_cases_at(site, job_ids)


def nodes(site: Site, size: int) -> None:
    """Puts the nodes in a partition, and gives them work.

    One job runs on half of the nodes, an element runs on each, and a job that needs them all waits.
    """
    names = [f"e{number:04}" for number in range(size)]
    on_half_of_nodes = {"nodes": f"{size // 2}:ppn=16", "walltime": RUNNING_WALLTIME_S}
    on_one_node = {"nodes": "1:ppn=16", "walltime": RUNNING_WALLTIME_S}
    _load_policy(site, [f"NODECFG[{name}] PARTITION=emulated" for name in names])
    running, array, waiting = site.submit(
        [
            JobRequest(LONG_SCRIPT, resources=on_half_of_nodes),
            JobRequest(LONG_SCRIPT, resources=on_one_node, array=f"1-{size}"),
            JobRequest(
                LONG_SCRIPT, resources={"nodes": f"{size}:ppn=32", "walltime": WAITING_WALLTIME_S}
            ),
        ]
    )
    wait_until(lambda: site.client.job(array).elements.running == size, "the elements to start")
    site.head.write("site.qmgr", "".join(f"set node {name} note = imported\n" for name in names))
    site.placeholders |= {"node": names[-1], "nodes": " ".join(names), "array": array}
    site.placeholders |= {"waiting": waiting, "many": f"{running} {array} {waiting}"}


def reservations(site: Site, size: int) -> None:
    """Reserves a node for a minute for each of many users, from tomorrow on."""
    tomorrow = int(time.time()) + 24 * 3600
    requests = [
        {
            "type": "reserve",
            "hosts": [f"e{number % _FEW_NODES:04}"],
            "start": tomorrow + 120 * number,
            "duration_s": 60,
            "access": {"user": [f"user{number}"]},
        }
        for number in range(size)
    ]
    _send_requests(site, requests)
    request_groups(site, 10)


def standing(site: Site, size: int) -> None:
    """Reserves a node for a minute of every day for each of many users."""
    policy = [
        f"SRCFG[daily{number}] HOSTLIST=e{number % _FEW_NODES:04} USERLIST=user{number}"
        f" STARTTIME={120 * number} ENDTIME={120 * number + 60}"
        for number in range(size)
    ]
    _load_policy(site, policy)
    request_groups(site, 10)


def history(site: Site, size: int) -> None:
    """Runs jobs that qstat does not list once they have finished."""
    site.shell("qmgr -c 'set queue other keep_completed = 0'")
    resources = {"nodes": "1:ppn=16", "walltime": 60}  # Only the emulated nodes are so large.
    ids = site.submit(
        [JobRequest(SHORT_SCRIPT, queue="other", resources=resources) for _ in range(size)]
    )
    site.client.wait(ids[-1])


def _store_a_job_for_each(site: Site, user_names: list[str]) -> list[str]:
    """Submits jobs through the engine of a stopped server, and returns their ids."""
    job = Submit(LONG_SCRIPT.encode(), "job", b"/", resources={"walltime": str(WAITING_WALLTIME_S)})
    with location.opened(site.head.state_dir, None, to_change=True) as store:
        now = Now(time.time(), 0.0)
        engine = Engine(store, store.load(), now)
        first = engine.cluster.server.next_job_number
        for uid, name in enumerate(user_names, _FIRST_UID):
            caller = Caller(name, uid, "lab", engine.cluster.server.name, manager=False)
            engine.take_request(0, caller, os.urandom(16), job, now)
        write_batch = engine.close_batch(now)
        write_batch()
    return [str(number) for number in range(first, first + len(user_names))]


def _point_cases_at(site: Site, ids: list[str]) -> None:
    site.placeholders |= {"waiting": ids[-1], "many": " ".join(ids)}


def _load_policy(site: Site, lines: list[str]) -> None:
    site.head.write("maui.cfg", "\n".join(lines) + "\n")
    site.shell("torsion policy load maui.cfg")


def _send_requests(site: Site, requests: list[dict[str, object]]) -> None:
    """Sends requests over one connection, which is far quicker than a command for each."""
    session = ApiSession(site.head.state_dir, 600, None)
    for request in requests:
        session.ask(request)
    session.close()


DIMENSIONS = {
    fill.__name__: Dimension(fill, small_size)
    for fill, small_size in (
        (jobs, 5000),
        (request_groups, 2000),
        (elements, 10_000),
        (gaps, 1000),
        (edges, 10_000),
        (queues, 200),
        (users, 500),
        (nodes, 100),
        (reservations, 200),
        (standing, 40),
        (history, 2000),
    )
}

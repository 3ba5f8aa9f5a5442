"""The ways in which a cluster can be large. Each function makes a site so along one of them."""

import math
import os
import time
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.growth.site import (
    LONG_SCRIPT,
    RUNNING_S,
    SHORT_SCRIPT,
    WAITING_S,
    Site,
    waiting_job,
)
from tests.support.shell import wait_until
from torsion import JobRequest
from torsion.client.api_session import ApiSession
from torsion.protocol.requests import Submit
from torsion.rules.events import Caller, Now
from torsion.server.commit.engine import Engine
from torsion.state_directory import StateDirectory
from torsion.store import location

_FEW_NODES = 10
_FIRST_UID = 2_000_000


class Dimension(NamedTuple):
    fill: Callable[[Site, int], None]
    small: int  # The large size is ten times this.

    def emulated_nodes(self, size: int) -> int:
        return size if self.fill is nodes else _FEW_NODES


def jobs(site: Site, size: int) -> None:
    """Separate waiting jobs of one shape."""
    _name_jobs(site, site.submit([waiting_job() for _ in range(size)]))


def shapes(site: Site, size: int) -> None:
    """Waiting jobs that each have a walltime of their own."""
    _name_jobs(site, site.submit([waiting_job(more_s) for more_s in range(size)]))


def elements(site: Site, size: int) -> None:
    """One waiting array."""
    (array,) = site.submit([waiting_job(array=f"1-{size}")])
    site.names |= {"array": array, "waiting": array.replace("[]", f"[{size}]"), "many": array}


def gaps(site: Site, size: int) -> None:
    """One waiting array of scattered indices. Every other element is named by its own id."""
    indices = [3 * position + position % 2 for position in range(size)]
    (array,) = site.submit([waiting_job(array=",".join(map(str, indices)))])
    _name_jobs(site, [array.replace("[]", f"[{index}]") for index in indices[::2]])
    site.names["array"] = array


def edges(site: Site, size: int) -> None:
    """As many jobs that wait as jobs that are awaited. Each of the former awaits all the latter."""
    count = math.isqrt(size)
    parents = site.submit([waiting_job() for _ in range(count)])
    depend = f"afterany:{':'.join(parents)}"
    children = site.submit([waiting_job(depend=depend) for _ in range(count)])
    site.names |= {"waiting": children[-1], "many": " ".join(parents)}


def queues(site: Site, size: int) -> None:
    """Queues that each have a setting in the policy, a limit and a waiting job."""
    names = [f"q{number}" for number in range(size)]
    settings = "queue_type = e, enabled = true, started = true, max_running = 100"
    site.write("site.qmgr", "".join(f"set queue {name} max_running = 99\n" for name in names))
    site.shell(f"qmgr -c 'create queue {','.join(names)} {settings}'")
    _load_policy(site, [f"CLASSCFG[{name}] PRIORITY=1" for name in names])
    _name_jobs(site, site.submit([waiting_job(queue=name) for name in names]))
    site.names |= {"queue": names[-1], "queues": " ".join(names)}


def users(site: Site, size: int) -> None:
    """Users who each have limits, a fairshare target, past usage and a waiting job.

    The machine has no such accounts, so the server's rules write their jobs while it is stopped.
    """
    names = [f"user{number}" for number in range(size)]
    policy = ["FSPOLICY DEDICATEDPS", "FSWEIGHT 1", "FSUSERWEIGHT 1"]
    policy += (f"USERCFG[{name}] FSTARGET=1 MAXJOB=10 MAXIJOB=10" for name in names)
    _load_policy(site, policy)
    usage = [((name, "lab", "", "batch"), [(int(time.time()) - 60, 60)]) for name in names]
    _ask(site, [{"type": "import", "usage": usage}])
    site.shell("torsion down")
    with location.opened(StateDirectory(str(site.head.home)), None, to_change=True) as store:
        now = Now(time.time(), 0.0)
        engine = Engine(store, store.load(), now)
        first = engine.cluster.server.next_job_number
        job = Submit(LONG_SCRIPT.encode(), "job", b"/", resources={"walltime": str(WAITING_S)})
        for uid, name in enumerate(names, _FIRST_UID):
            caller = Caller(name, uid, "lab", engine.cluster.server.name, manager=False)
            engine.ask(0, caller, os.urandom(16), job, now)
        engine.close_batch(now)()
    site.shell("torsion up")
    site.await_nodes()
    _name_jobs(site, [str(number) for number in range(first, first + size)])


def nodes(site: Site, size: int) -> None:
    """Nodes in a partition. A job runs on half, an element runs on each, and a wide job waits."""
    names = [f"e{number:04}" for number in range(size)]
    wide = {"nodes": f"{size // 2}:ppn=16", "walltime": RUNNING_S}
    whole = {"nodes": "1:ppn=16", "walltime": RUNNING_S}
    _load_policy(site, [f"NODECFG[{name}] PARTITION=emulated" for name in names])
    running, array, waiting = site.submit(
        [
            JobRequest(LONG_SCRIPT, resources=wide),
            JobRequest(LONG_SCRIPT, resources=whole, array=f"1-{size}"),
            JobRequest(LONG_SCRIPT, resources={"nodes": f"{size}:ppn=32", "walltime": WAITING_S}),
        ]
    )
    wait_until(lambda: site.client.job(array).elements.running == size, "the elements to start")
    site.write("site.qmgr", "".join(f"set node {name} note = imported\n" for name in names))
    site.names |= {"node": names[-1], "nodes": " ".join(names), "array": array}
    site.names |= {"waiting": waiting, "many": f"{running} {array} {waiting}"}


def reservations(site: Site, size: int) -> None:
    """Reservations of one node for a minute, each for another user, from tomorrow on."""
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
    _ask(site, requests)
    shapes(site, 10)


def standing(site: Site, size: int) -> None:
    """Standing reservations of one node for a minute of every day, each for another user."""
    policy = [
        f"SRCFG[daily{number}] HOSTLIST=e{number % _FEW_NODES:04} USERLIST=user{number}"
        f" STARTTIME={120 * number} ENDTIME={120 * number + 60}"
        for number in range(size)
    ]
    _load_policy(site, policy)
    shapes(site, 10)


def history(site: Site, size: int) -> None:
    """Jobs that have run, and that qstat no longer lists."""
    site.shell("qmgr -c 'set queue other keep_completed = 0'")
    resources = {"nodes": "1:ppn=16", "walltime": 60}  # Only the emulated nodes are so large.
    ids = site.submit(
        [JobRequest(SHORT_SCRIPT, queue="other", resources=resources) for _ in range(size)]
    )
    site.client.wait(ids[-1])


def _name_jobs(site: Site, ids: list[str]) -> None:
    site.names |= {"waiting": ids[-1], "many": " ".join(ids)}


def _load_policy(site: Site, lines: list[str]) -> None:
    site.write("maui.cfg", "\n".join(lines) + "\n")
    site.shell("torsion policy load maui.cfg")


def _ask(site: Site, requests: list[dict[str, object]]) -> None:
    """Far quicker than a command for each."""
    session = ApiSession(StateDirectory(str(site.head.home)), 600, None)
    for request in requests:
        session.ask(request)
    session.close()


DIMENSIONS = {
    fill.__name__: Dimension(fill, small)
    for fill, small in (
        (jobs, 5000),
        (shapes, 2000),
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

"""`torsion up`, `down` and `status`."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, NamedTuple

from torsion.client.thin import Session, Unreachable
from torsion.commands.command import say
from torsion.daemon import homes, lock, shims
from torsion.home import Home
from torsion.pbs.errors import PbsError
from torsion.pbs.text import counted
from torsion.shepherd import processes

NOT_ALL_UP = 3
_START_WITHIN_S = 120.0
_STOP_WITHIN_S = 20.0
_ANSWER_WITHIN_S = 3.0
_POLL_S = 0.01


class _Daemon(NamedTuple):
    name: str
    lock: str
    logs: str


def up(home: Home, slots: int | None) -> int:
    homes.claim(home)
    with lock.in_turn(home.lifecycle_lock):
        return _up(home, slots)


def _up(home: Home, slots: int | None) -> int:
    with suppress(FileNotFoundError):
        os.unlink(home.stopped_file)
    server, mom = _daemons(home)
    _ensure(home, server, lambda: _nodes(home) is not None)
    name = homes.node_name(home)
    if slots:
        # Before pbs_mom starts, so that no job starts under the old number.
        verb = "set" if name in (_nodes(home) or {}) else "create"
        _ask(
            home,
            "manage",
            verb=verb,
            kind="node",
            names=[name],
            assignments=[("np", "=", str(slots))],
        )

    def node_is_up() -> bool:
        node = (_nodes(home) or {}).get(name, {})
        return f"pid={lock.holder(mom.lock)}" in node.get("status", "").split(",")

    _ensure(home, mom, node_is_up)
    usable = int((_nodes(home) or {})[name]["np"])
    if slots and usable < slots:
        say("torsion", f"warning: the hard limit on open files allows only {usable} slots")
    print(f"Torsion is up in {home.path}, with {counted(usable, 'slot')}.")
    return 0


def down(home: Home, *, kill_jobs: bool) -> int:
    if home.owning_host() is None:
        print(f"There is no cluster in {home.path}.")
        return 0
    homes.check_ownership(home)
    with lock.in_turn(home.lifecycle_lock):
        return _down(home, kill_jobs)


def _down(home: Home, kill_jobs: bool) -> int:
    server, mom = _daemons(home)
    if kill_jobs:
        _kill_jobs(home)
    running = _running_jobs(home)
    with suppress(OSError), open(home.stopped_file, "w"):
        pass
    for daemon in (server, mom):
        _stop(daemon)
    print("Torsion is down.")
    if running:
        print(
            f"{counted(running, 'job')} still running will be picked up by `torsion up`."
            " To end them, use `torsion down --kill-jobs`."
        )
    return 0


def status(home: Home) -> int:
    if home.owning_host() is None:
        print(f"There is no cluster in {home.path}. Start one with `torsion up`.")
        return NOT_ALL_UP
    homes.check_ownership(home)
    print(f"{'home':12}{home.path}")
    pids = {daemon.name: lock.holder(daemon.lock) for daemon in _daemons(home)}
    nodes = _nodes(home)
    for name, pid in pids.items():
        stuck = ", but not answering" if name == "pbs_server" and nodes is None else ""
        print(f"{name:12}" + (f"running, pid {pid}{stuck}" if pid else "stopped"))
    if nodes is None:
        return NOT_ALL_UP
    for name, node in nodes.items():
        facts = (name, node["state"], counted(int(node["np"]), "slot"), node.get("comment"))
        print(f"{'node':12}{', '.join(filter(None, facts))}")
    (server,) = _ask(home, "describe", kind="server")["objects"]
    counts = (pair.split(":") for pair in dict(server["attributes"])["state_count"].split())
    summary = ", ".join(f"{count} {state.lower()}" for state, count in counts if count != "0")
    print(f"{'jobs':12}{summary or 'none'}")
    return 0 if all(pids.values()) else NOT_ALL_UP


def _daemons(home: Home) -> tuple[_Daemon, _Daemon]:
    return (
        _Daemon("pbs_server", home.server_lock, home.server_logs),
        _Daemon("pbs_mom", home.mom_lock, home.mom_logs),
    )


def _ask(home: Home, request_type: str, **fields: object) -> dict[str, Any]:
    with closing(Session(home)) as session:
        return session.ask({"type": request_type, **fields})


def _nodes(home: Home) -> dict[str, dict[str, str]] | None:
    """None if the server does not answer at once."""
    try:
        with closing(Session(home, 0, _ANSWER_WITHIN_S)) as session:
            described = session.ask({"type": "describe", "kind": "node"})["objects"]
    except Unreachable:
        return None
    return {node["name"]: dict(node["attributes"]) for node in described}


def _running_jobs(home: Home) -> int:
    nodes = (_nodes(home) or {}).values()
    return sum(node.get("jobs", "").count("/") for node in nodes)


def _ensure(home: Home, daemon: _Daemon, ready: Callable[[], bool]) -> None:
    """Starts the daemon unless it runs. One that holds its lock now may be dying, so look again."""
    started: subprocess.Popen[bytes] | None = None
    give_up_at = time.monotonic() + _START_WITHIN_S
    with tempfile.TemporaryFile() as complaints:
        while not (lock.holder(daemon.lock) and ready()):
            if started is None and not lock.holder(daemon.lock):
                started = subprocess.Popen(
                    shims.command_line(daemon.name),
                    env=os.environ | {"TORSION_HOME": home.path},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=complaints,
                    start_new_session=True,
                )
            elif started and started.poll() is not None and not lock.holder(daemon.lock):
                complaints.seek(0)
                last_words = complaints.read().decode(errors="replace").strip().splitlines()[-1:]
                raise PbsError(1, f"{daemon.name} did not start", *last_words)
            if time.monotonic() > give_up_at:
                complaint = f"{daemon.name} is not ready after {_START_WITHIN_S:.0f} s"
                raise PbsError(1, complaint, f"see its log in {daemon.logs}")
            time.sleep(_POLL_S)


def _kill_jobs(home: Home) -> None:
    """Only the daemons can do it, so any that is down is started for the purpose."""
    server, mom = _daemons(home)
    _ensure(home, server, lambda: _nodes(home) is not None)
    _ask(home, "delete", jobs=[], everything=True)
    if _running_jobs(home):
        _ensure(home, mom, lambda: True)
    give_up_at = time.monotonic() + _START_WITHIN_S
    while running := _running_jobs(home):
        if time.monotonic() > give_up_at:
            complaint = f"{counted(running, 'job')} did not end in {_START_WITHIN_S:.0f} s"
            raise PbsError(1, complaint, "the daemons are left running; see `qstat -f`")
        # Until they are gone, they could still submit more.
        _ask(home, "delete", jobs=[], everything=True)
        time.sleep(5 * _POLL_S)


def _stop(daemon: _Daemon) -> None:
    pid = lock.holder(daemon.lock)
    process = processes.read(pid) if pid else None
    if process is None:
        return
    for numbers in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)):
        for number in numbers:
            processes.send(process, number)
        give_up_at = time.monotonic() + _STOP_WITHIN_S
        while time.monotonic() < give_up_at:
            if not processes.find(process.pid, process.start_ticks):
                return
            time.sleep(_POLL_S)
    raise PbsError(1, f"{daemon.name} (pid {pid}) cannot be stopped")

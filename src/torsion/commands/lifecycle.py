"""`torsion up`, `down` and `status`. What is slow to import is imported where it is needed."""

import json
import os
import re
import time
from contextlib import closing, suppress
from typing import Any

from torsion.client.thin import Session, Unreachable, peers_of
from torsion.commands import booting, daemons
from torsion.commands.command import say
from torsion.daemon import homes, lock, relics
from torsion.home import Home
from torsion.pbs import errors
from torsion.pbs.errors import PbsError
from torsion.pbs.text import counted

NOT_ALL_UP = 3
_ANSWER_WITHIN_S = 3.0
# A host may well be started before its server, and then goes on trying by itself.
_SERVER_PATIENCE_S = 8.0
_MOST_NODES_SHOWN = 20

_Hosts = dict[str, dict[str, str]]


def up(home: Home, slots: int | None, *, at_boot: bool | None = None) -> int:
    """`at_boot` is None to leave that as it is."""
    homes.claim(home)
    with lock.in_turn(home.lifecycle_lock):
        if at_boot:
            _hand_to_boot(home)
        elif at_boot is not None:
            booting.cancel(home)
            print("Torsion will not start at boot.")
        return start(home, slots)


def start(home: Home, slots: int | None = None) -> int:
    """The caller has its turn."""
    code = _start(home, slots)
    pids = (lock.holder(it.lock) for it in daemons.held_in(home))
    if threat := next(filter(None, map(booting.why_logout_kills, filter(None, pids))), ""):
        remedy = "`torsion up --at-boot` prevents that"
        if booting.arrangement_of(home):
            remedy = "ask root for `loginctl enable-linger`, then run `torsion up --at-boot`"
        say("torsion", f"warning: {threat}, and with them Torsion and its jobs; {remedy}")
    return code


def _hand_to_boot(home: Home) -> None:
    held = daemons.held_in(home)
    print(f"Torsion will start at boot, {booting.arrange(home, [it.name for it in held])}.")
    strays = [
        it
        for it in held
        if (pid := lock.holder(it.lock))
        and booting.start_command(home, it.name)
        and not booting.is_supervised(home, it.name, pid)
    ]
    mom_pid = lock.holder(home.mom_lock)
    if mom_pid and booting.why_logout_kills(mom_pid) and (running := _running_jobs(home)):
        jobs = counted(len(running), "job")
        say("torsion", f"warning: {jobs} began in your session, and will not outlast it")
    for daemon in strays:
        daemons.stop(daemon)


def _start(home: Home, slots: int | None) -> int:
    roles, held = home.roles(), daemons.held_in(home)
    if slots and roles:
        remedy = "use `torsion join --slots`, or `qmgr -c 'set node NAME np = N'`"
        raise errors.UsageError("a shared cluster's slots are set on its server", remedy)
    for notice in relics.notices(home):
        say("torsion", f"warning: {notice}")
    with suppress(FileNotFoundError):
        os.unlink(home.stopped_file)
    if (server := daemons.server_of(home)) in held:
        if obstacle := _start_server(home, server):
            print(f"pbs_server is up in {home.path}, and goes on trying: {obstacle}.")
            if slots:
                raise PbsError(1, "the slots were not set", "try again once the server answers")
            if (mom := daemons.mom_of(home)) in held:
                daemons.ensure(home, mom, lambda: True)
            return 0
        if daemons.mom_of(home) not in held:
            print(f"Torsion's server is up in {home.path}.")
    if daemons.mom_of(home) not in held:
        return 0
    name = _own_name(home)
    if slots:
        # Before pbs_mom starts, so that no job starts under the old number.
        verb = "set" if name in (_hosts(home) or {}) else "create"
        request = {"verb": verb, "kind": "node", "names": [name]}
        ask(home, "manage", **request, assignments=[("np", "=", str(slots))])
    host = _start_mom(home, name)
    if host is None:
        print(f"pbs_mom is up in {home.path}, and will join the server when it can reach it.")
    elif "np" not in host:
        print(f"Torsion is up in {home.path}, as the login host {name}.")
    else:
        usable = int(host["np"])
        if slots and usable < slots:
            say("torsion", f"warning: the hard limit on open files allows only {usable} slots")
        role = f"as the node {name}, " if roles else ""
        print(f"Torsion is up in {home.path}, {role}with {counted(usable, 'slot')}.")
    return 0


def down(home: Home, *, kill_jobs: bool) -> int:
    if home.owning_host() is None:
        print(f"There is no cluster in {home.path}.")
        return 0
    homes.check_ownership(home)
    with lock.in_turn(home.lifecycle_lock):
        if kill_jobs:
            _kill_jobs(home)
        running = len(_running_jobs(home))
        with suppress(OSError), open(home.stopped_file, "w"):
            pass
        for daemon in daemons.held_in(home):
            daemons.stop(daemon)
        saved = running and _saved_at_shutdown(home)
    print("Torsion is down.")
    if saved:
        print(f"{counted(saved, 'job')} checkpointed, to be restarted by `torsion up`.")
    if (running := running - saved) > 0 and peers_of(home):
        print(f"{counted(running, 'job')} still running will go on, under whichever server is up.")
    elif running > 0:
        print(
            f"{counted(running, 'job')} still running will be picked up by `torsion up`."
            " To end them, use `torsion down --kill-jobs`."
        )
    return 0


def status(home: Home) -> int:
    if home.owning_host() is None:
        print(f"There is no cluster in {home.path}. Start one with `torsion up`.")
        return NOT_ALL_UP
    visitor = bool(home.roles()) and os.stat(home.host_file).st_uid != os.geteuid()
    if not visitor:
        homes.check_ownership(home)
    print(f"{'home':12}{home.path}")
    pids = {it.name: lock.holder(it.lock) for it in ([] if visitor else daemons.held_in(home))}
    for name, pid in pids.items():
        print(f"{name:12}" + (f"running, pid {pid}" if pid else "stopped"))
    if arrangement := booting.arrangement_of(home):
        print(f"{'at boot':12}started by {'cron' if arrangement == 'cron' else 'systemd'}")
    try:
        hosts = _describe_hosts(home)
        with closing(Session(home, 0, _ANSWER_WITHIN_S, detours=False)) as session:
            servers = session.ask({"type": "inquire", "topic": "servers"})["lines"]
            reply = session.ask({"type": "describe", "kind": "server"})
    except PbsError as error:
        cause = re.sub(r"^gave up after \d+ s; |; see `torsion status`$", "", error.cause)
        if pids.get("pbs_server") and cause.startswith("pbs_server is not running"):
            cause = "it is reading its store"
        if pids.get(home.front_daemon(), True):
            print(f"{'server':12}not answering: {cause}")
        return NOT_ALL_UP
    for it in map(json.loads, servers):
        state = "leads" if it["leads"] else "stands by" if it["silent_s"] < 5 else "is silent"
        print(f"{'server':12}{it['host']}, {it['addresses'][0]}, {state}")
    _show_hosts(hosts)
    counts = (
        it.split(":") for it in dict(reply["objects"][0]["attributes"])["state_count"].split()
    )
    summary = ", ".join(f"{count} {state.lower()}" for state, count in counts if count != "0")
    print(f"{'jobs':12}{summary or 'none'}")
    for warning in (*reply["warnings"], *relics.notices(home)):
        print(f"{'warning':12}{warning}")
    return 0 if all(pids.values()) else NOT_ALL_UP


def ask(home: Home, request_type: str, **fields: object) -> dict[str, Any]:
    with closing(Session(home)) as session:
        return session.ask({"type": request_type, **fields})


def _show_hosts(hosts: _Hosts) -> None:
    """Of many, only those that need attention."""
    shown = {
        it: host
        for it, host in hosts.items()
        if len(hosts) <= _MOST_NODES_SHOWN or "comment" in host
    }
    for name, host in shown.items():
        slots = counted(int(host["np"]), "slot") if "np" in host else ""
        facts = (name, host["state"], slots, host.get("comment"))
        print(f"{'node' if slots else 'login host':12}{', '.join(filter(None, facts))}")
    if len(shown) < len(hosts):
        print(f"{'hosts':12}{len(hosts) - len(shown)} are well")


def _own_name(home: Home) -> str:
    if not home.roles():
        return homes.node_name(home)
    from torsion.daemon.membership import Membership

    return Membership.load(home).name


def _start_server(home: Home, server: daemons.Daemon) -> str:
    """Returns why it does not answer, if it waits for PostgreSQL or for another server."""
    give_up_at, obstacle = time.monotonic() + _SERVER_PATIENCE_S, ""

    def is_ready() -> bool:
        nonlocal obstacle
        try:
            _describe_hosts(home)
        except Unreachable as error:
            obstacle = error.cause.partition("; ")[2]
            return (
                error.in_doubt
                and time.monotonic() > give_up_at
                and os.path.exists(home.store_location)
            )
        obstacle = ""
        return True

    daemons.ensure(home, server, is_ready)
    return obstacle


def _start_mom(home: Home, name: str) -> dict[str, str] | None:
    """How the server describes this host, or None if the server is elsewhere and out of reach."""
    mom, host = daemons.mom_of(home), None
    remote, give_up_at = home.front_daemon() == mom.name, time.monotonic() + _SERVER_PATIENCE_S

    def is_ready() -> bool:
        nonlocal host
        host = (_hosts(home, name) or {}).get(name)
        if host and f"pid={lock.holder(mom.lock)}" in host.get("status", "").split(","):
            return (
                "first health check" not in host.get("comment", "") or time.monotonic() > give_up_at
            )
        host = None
        return remote and time.monotonic() > give_up_at

    daemons.ensure(home, mom, is_ready)
    return host


def _describe_hosts(home: Home, name: str | None = None) -> _Hosts:
    requests = (
        [{"kind": "node", "names": [name]}] if name else [{"kind": "node"}, {"kind": "login"}]
    )
    with closing(Session(home, 0, _ANSWER_WITHIN_S, detours=False)) as session:
        replies = [session.ask({"type": "describe", **request}) for request in requests]
    return {it["name"]: dict(it["attributes"]) for reply in replies for it in reply["objects"]}


def _hosts(home: Home, name: str | None = None) -> _Hosts | None:
    """None if the server does not answer at once."""
    try:
        return _describe_hosts(home, name)
    except Unreachable:
        return None
    except PbsError as error:
        if error.code != errors.UNKNOWN_NODE[0] or home.roles():
            raise
        return {}


def _running_jobs(home: Home) -> set[str]:
    """On any node, if the server is here, and otherwise on this one."""
    try:
        hosts = _hosts(home, None if home.front_daemon() == "pbs_server" else _own_name(home))
    except PbsError:
        return set()
    entries = (
        entry for host in (hosts or {}).values() for entry in host.get("jobs", "").split(",")
    )
    return {entry.partition("/")[2] for entry in entries if "/" in entry}


def _saved_at_shutdown(home: Home) -> int:
    from torsion.model.run import Ending
    from torsion.node.claims import Claims

    if not os.path.isdir(home.journal):
        return 0
    ends = (it.end for _, _, it in Claims(home.journal).recover() if it.claim.saves_at_shutdown)
    return sum(end is not None and end.ending is Ending.CHECKPOINTED for end in ends)


def _kill_jobs(home: Home) -> None:
    """Only the daemons can do it, so any that is down is started for the purpose."""
    server, mom = daemons.server_of(home), daemons.mom_of(home)
    if server not in daemons.held_in(home):
        _kill_jobs_here(home)
        return
    daemons.ensure(home, server, lambda: _hosts(home) is not None)
    ask(home, "delete", jobs=[], everything=True)
    if _running_jobs(home) and mom in daemons.held_in(home):
        daemons.ensure(home, mom, lambda: True)
    give_up_at = time.monotonic() + daemons.START_WITHIN_S
    while running := _jobs_that_can_end(home):
        if time.monotonic() > give_up_at:
            complaint = f"{counted(running, 'job')} did not end in {daemons.START_WITHIN_S:.0f} s"
            raise PbsError(1, complaint, "the daemons are left running; see `qstat -f`")
        # Until they are gone, they could still submit more.
        ask(home, "delete", jobs=[], everything=True)
        time.sleep(5 * daemons.POLL_S)


def _jobs_that_can_end(home: Home) -> int:
    """Those on a shared cluster's silent nodes are killed when the nodes return."""
    hosts = (_hosts(home) or {}).values()
    return sum(it.get("jobs", "").count("/") for it in hosts if "status" in it or not home.roles())


def _kill_jobs_here(home: Home) -> None:
    """This host has no right to delete others' jobs. It reports them lost when it is next up."""
    import asyncio

    from torsion.node import census
    from torsion.node.claims import Claims

    # First, or each job that ends would be followed by another.
    daemons.stop(daemons.mom_of(home))
    claims = Claims(home.journal)
    for _, boot, progress in claims.recover():
        if boot == claims.boot and progress.end is None:
            census.stop_shepherd(progress.claim)
            asyncio.run(census.kill_run(progress.claim, progress.leader))

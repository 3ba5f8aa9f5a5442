"""`torsion up`."""

import json
import os
import time
from contextlib import closing, suppress

from torsion.client.session import Session, Unreachable
from torsion.commands.common.command import say
from torsion.commands.torsion.service import autostart, process_control
from torsion.commands.torsion.service.server_probe import (
    ANSWER_WITHIN_S,
    ask,
    describe_hosts,
    hosts_now,
    own_name,
    running_jobs,
)
from torsion.daemon import pid_lock, state_directory_setup, unused_torque_files
from torsion.pbs import errors
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import counted
from torsion.state_directory import StateDirectory

# A host may well be started before its server, and then goes on trying by itself.
_SERVER_PATIENCE_S = 8.0


def up(home: StateDirectory, slots: int | None, *, at_boot: bool | None = None) -> int:
    """`at_boot` is None to leave that as it is."""
    if slots and home.roles():
        remedy = "use `torsion join --slots`, or `qmgr -c 'set node NAME np = N'`"
        raise errors.UsageError("a shared cluster's slots are set on its server", remedy)
    state_directory_setup.claim(home)
    if not home.roles() and os.path.exists(home.host_identity):
        remedy = f"run that again or, for a personal cluster, delete {home.host_identity}"
        raise PbsError(1, f"a `torsion join` in {home.path} did not succeed", remedy)
    with pid_lock.in_turn(home.lifecycle_lock):
        if at_boot:
            _hand_to_boot(home)
        elif at_boot is not None:
            autostart.cancel(home)
            print("Torsion will not start at boot.")
        return start(home, slots)


def start(home: StateDirectory, slots: int | None = None) -> int:
    """The caller has its turn."""
    code = _start(home, slots)
    if shortage := state_directory_setup.why_cramped(home):
        say("torsion", f"warning: {shortage}")
    pids = (pid_lock.holder(it.lock) for it in process_control.held_in(home))
    if threat := next(filter(None, map(autostart.why_logout_kills, filter(None, pids))), ""):
        remedy = "`torsion up --at-boot` prevents that"
        if autostart.arrangement_of(home):
            remedy = "ask root for `loginctl enable-linger`, then run `torsion up --at-boot`"
        say("torsion", f"warning: {threat}, and with them Torsion and its jobs; {remedy}")
    return code


def _hand_to_boot(home: StateDirectory) -> None:
    held = process_control.held_in(home)
    print(f"Torsion will start at boot, {autostart.arrange(home, [it.name for it in held])}.")
    strays = [
        it
        for it in held
        if (pid := pid_lock.holder(it.lock))
        and autostart.start_command(home, it.name)
        and not autostart.is_supervised(home, it.name, pid)
    ]
    mom_pid = pid_lock.holder(home.mom_lock)
    if mom_pid and autostart.why_logout_kills(mom_pid) and (running := running_jobs(home)):
        jobs = counted(len(running), "job")
        say("torsion", f"warning: {jobs} began in your session, and will not outlast it")
    for daemon in strays:
        process_control.stop(daemon)


def _start(home: StateDirectory, slots: int | None) -> int:
    roles, held = home.roles(), process_control.held_in(home)
    for notice in unused_torque_files.notices(home):
        say("torsion", f"warning: {notice}")
    with suppress(FileNotFoundError):
        os.unlink(home.stopped_file)
    if (server := process_control.server_of(home)) in held:
        if obstacle := _start_server(home, server):
            print(f"pbs_server is up in {home.path}, and goes on trying: {obstacle}.")
            if slots:
                raise PbsError(1, "the slots were not set", "try again once the server answers")
            if (mom := process_control.mom_of(home)) in held:
                process_control.ensure(home, mom, lambda: True)
            return 0
        _require_writable_store(home)
        if process_control.mom_of(home) not in held:
            print(f"Torsion's server is up in {home.path}.")
    if process_control.mom_of(home) not in held:
        return 0
    name = own_name(home)
    if slots:
        # Before pbs_mom starts, so that no job starts under the old number.
        verb = "set" if name in (hosts_now(home) or {}) else "create"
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


def _start_server(home: StateDirectory, server: process_control.Daemon) -> str:
    """Returns why it does not answer, if it waits for PostgreSQL or for another server."""
    give_up_at, obstacle = time.monotonic() + _SERVER_PATIENCE_S, ""

    def is_ready() -> bool:
        nonlocal obstacle
        try:
            describe_hosts(home)
        except Unreachable as error:
            obstacle = error.cause.partition("; ")[2]
            return (
                error.in_doubt
                and time.monotonic() > give_up_at
                and os.path.exists(home.store_location)
            )
        obstacle = ""
        return True

    process_control.ensure(home, server, is_ready)
    return obstacle


def _require_writable_store(home: StateDirectory) -> None:
    """A server that cannot write takes no nodes, so waiting for one would be in vain."""
    if os.path.exists(home.store_location):
        return  # PostgreSQL may be back in a moment.
    if not (refusal := _why_changes_are_refused(home)):
        return
    if (mom := process_control.mom_of(home)) in process_control.held_in(home):
        process_control.ensure(home, mom, lambda: True)
    raise PbsError(
        1, f"pbs_server is up, but {refusal}", "it goes on by itself once that is mended"
    )


def _why_changes_are_refused(home: StateDirectory) -> str:
    with (
        suppress(Unreachable),
        closing(Session(home, 0, ANSWER_WITHIN_S, detours=False)) as session,
    ):
        (summary,) = session.ask({"type": "inquire", "topic": "summary"})["lines"]
        if not json.loads(summary)["accepts_changes"]:
            lines = session.ask({"type": "inquire", "topic": "findings"})["lines"]
            causes = (json.loads(line)["cause"] for line in lines)
            return next((cause for cause in causes if cause.startswith("changes are refused")), "")
    return ""


def _start_mom(home: StateDirectory, name: str) -> dict[str, str] | None:
    """How the server describes this host, or None if the server is elsewhere and out of reach."""
    mom, host = process_control.mom_of(home), None
    remote, give_up_at = home.front_daemon() == mom.name, time.monotonic() + _SERVER_PATIENCE_S

    def is_ready() -> bool:
        nonlocal host
        host = (hosts_now(home, name) or {}).get(name)
        if host and f"pid={pid_lock.holder(mom.lock)}" in host.get("status", "").split(","):
            return (
                "first health check" not in host.get("comment", "") or time.monotonic() > give_up_at
            )
        host = None
        if not remote:
            if fault := process_control.store_fault_of(process_control.server_of(home)):
                raise PbsError(1, "pbs_server has stopped", fault)
            _require_writable_store(home)
        return remote and time.monotonic() > give_up_at

    process_control.ensure(home, mom, is_ready)
    return host

"""`torsion retire-standby` and `torsion replace-authority`."""

import os
from contextlib import suppress

from torsion.commands.torsion import up
from torsion.commands.torsion.service import process_control
from torsion.commands.torsion.service.server_probe import ask
from torsion.commands.torsion.why import paragraph
from torsion.daemon import cluster_membership, pid_lock, state_directory_setup
from torsion.model.changes import Changes
from torsion.model.revocations import Revocations
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import counted, listed
from torsion.protocol.tls import certificates
from torsion.rules.admin import revocations
from torsion.server.backup import revocation_record
from torsion.state_directory import StateDirectory
from torsion.store.interface import StoreError
from torsion.store.location import PostgresLocation, opened, other_running_servers

_MOST_NAMES = 20
_WHAT_IT_KNOWS = (
    "It still knows the database's password, and has seen the certificate authority's key. With"
    " either, root there can take over the cluster. Unless you trust that host and whoever gets its"
    " disks, change the password in PostgreSQL, give each server the new URL with `torsion init`,"
    " and then run `torsion replace-authority`."
)


def retire_standby(home: StateDirectory, name: str) -> int:
    reply = ask(home, "retirestandby", name=name)
    (standby,), absent = reply["results"], reply["warnings"]
    _tell(f"Retired {standby}. Its certificates no longer count, and hosts no longer try it.")
    if absent:
        _tell(f"These hosts learn that when they next connect: {listed(absent, _MOST_NAMES)}.")
    _tell(_WHAT_IT_KNOWS)
    return 0


def replace_authority(home: StateDirectory, *, start: bool) -> int:
    if "server" not in home.roles():
        raise PbsError(1, f"{home.path} holds no server of a shared cluster", "run this on one")
    state_directory_setup.check_ownership(home)
    server = process_control.server_of(home)
    with pid_lock.in_turn(home.lifecycle_lock):
        was_running = pid_lock.holder(server.lock)
        try:
            location = PostgresLocation.of(home)
            if location is None and not os.path.exists(home.store):
                raise StoreError(f"{home.path} holds no store")
            # The store would refuse as well, but only after stopping here had caused a failover.
            if location and (others := other_running_servers(location)):
                raise StoreError(f"first run `torsion down` on {listed(others)}; jobs go on")
            process_control.stop(server)
            names = _replace_in_store(home, location)
        except (StoreError, OSError) as error:
            if was_running and not pid_lock.holder(server.lock):
                up.start(home)
            raise PbsError(1, "the authority was not replaced", str(error)) from None
        _describe_replacement(names)
        return up.start(home) if start else 0


def _replace_in_store(home: StateDirectory, location: PostgresLocation | None) -> list[str]:
    """Returns the hosts that must join again."""
    with opened(home, location, to_change=True) as store:
        if (snapshot := store.load()) is None:
            raise StoreError(f"{store.title} holds no cluster")
        try:
            old = certificates.Authority(store.authority())
        except (TypeError, ValueError):
            raise StoreError(f"the one in {store.title} is damaged; restore a backup") from None
        changes = Changes()
        names = revocations.replace_authority(snapshot, changes, old.successor())
        revocation_record.add(home.revocations, Revocations(authorities={old.fingerprint}))
        store.prepare(changes)()
    own_name = None
    with suppress(OSError, PbsError):
        own_name = cluster_membership.Membership.load(
            home
        ).name  # The server certifies it as it starts.
    return [name for name in names if name != own_name]


def _describe_replacement(names: list[str]) -> None:
    _tell(
        "The certificate authority is replaced, and all join tokens and API tokens are revoked."
        " Take a new backup, because the earlier ones hold the old authority."
    )
    if names:
        _tell(
            f"{counted(len(names), 'host')} must join again: {listed(names, _MOST_NAMES)}."
            " Their jobs go on and their settings stay, but they trust the old authority until"
            " then. Make a token with `torsion token --uses unlimited`, and run"
            " `torsion join TOKEN` on each, with `--submit-only` on a login host."
            " `torsion doctor` lists those that are left."
        )


def _tell(text: str) -> None:
    print(paragraph(text, "", ""), flush=True)

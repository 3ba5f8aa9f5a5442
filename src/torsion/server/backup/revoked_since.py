"""What was revoked since a backup, as far as the records and the replaced store can tell."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from torsion.model.changes import Changes, Snapshot
from torsion.model.revocations import Revocations
from torsion.model.settings import ApiToken, Node, Server, Token
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import counted, describe_error
from torsion.rules.admin import revocations
from torsion.server.backup import revocation_record
from torsion.state_directory import StateDirectory
from torsion.store.interface import Store
from torsion.store.stored_objects import StoreContents


def revoke_again(
    home: StateDirectory,
    backup: Store,
    snapshot: Snapshot,
    changes: Changes,
    replaced: StoreContents | None,
    records: Sequence[str] = (),
) -> list[str]:
    """Adds to the changes that are to be made to a backup, and returns what to tell the admin.

    `records` are the paths of other homes' files of revocations.
    """
    news = Revocations()
    for path in records:
        news.add(_read_given(path))
    given_began_at, news.began_at = news.began_at, None
    authority = backup.authority() if snapshot.server.shared else b""
    compared = False
    if replaced and (compared := _is_later(replaced, backup, snapshot, authority)):
        news.add(_differences(snapshot, replaced))
    elif replaced and authority and _authorities_between(authority, replaced) is not None:
        news.retired_servers.update(replaced.server.retired_servers)
    had_record = os.path.exists(home.revocations)
    try:
        # The next restore may be of this backup again, when the replaced store is gone.
        known = revocation_record.add(home.revocations, news)
    except OSError as error:
        raise PbsError(1, "cannot use the record of revocations", describe_error(error)) from None
    lines = list(_describe(revocations.revoke_again(snapshot, changes, known)))
    if authority:
        lines += _keep_authority_replaced(snapshot, changes, authority, known, replaced)
    began_at = min(filter(None, (had_record and known.began_at, given_began_at)), default=None)
    lines = lines or ["Nothing in the backup is known to have been revoked since."]
    return [*lines, *_describe_gaps(snapshot.server, known, began_at, compared=compared)]


def _read_given(path: str) -> Revocations:
    try:
        given = revocation_record.read(path)
    except OSError as error:
        raise PbsError(1, f"cannot read {path}", str(error.strerror)) from None
    if given.began_at is None:
        remedy = "give a copy of a server's server_priv/revocations"
        raise PbsError(1, f"{path} is not a record of revocations", remedy)
    return given


def _is_later(replaced: StoreContents, backup: Store, snapshot: Snapshot, authority: bytes) -> bool:
    """Whether it is a later state of the backup's cluster, so that what it lacks was revoked."""
    if authority and (later_by := _authorities_between(authority, replaced)) != 0:
        return later_by is not None and later_by > 0
    if replaced.server.incarnation == snapshot.server.incarnation:
        return replaced.last_sequence >= backup.last_sequence()
    # It comes from an earlier restore, perhaps of an older backup that never had what it lacks.
    return False


def _authorities_between(authority: bytes, replaced: StoreContents) -> int | None:
    """How often the authority was replaced in between. None if it is another cluster's."""
    from torsion.protocol.tls.certificates import Authority

    with suppress(TypeError, ValueError):
        earlier, later = Authority(authority), Authority(replaced.authority)
        if earlier.cluster == later.cluster:
            differs = later.fingerprint != earlier.fingerprint
            # Two have the same generation if one was lost, and a restore made another.
            return later.generation - earlier.generation or int(differs)
    return None


def _differences(snapshot: Snapshot, replaced: StoreContents) -> Revocations:
    """A record that cannot be read counts as deleted, which is the safe mistake."""
    nodes, tokens, api_tokens = snapshot.nodes, snapshot.tokens, snapshot.api_tokens
    since = Changes(
        server=replaced.server,
        nodes={node.name: replaced.record("node", node.name, Node) for node in nodes},
        tokens={token.name: replaced.record("token", token.name, Token) for token in tokens},
        api_tokens={
            token.name: replaced.record("api_token", token.name, ApiToken) for token in api_tokens
        },
    )
    trusted = revocations.Trusted(snapshot.server, nodes, tokens, api_tokens)
    return trusted.follow(since) or Revocations()


def _keep_authority_replaced(
    snapshot: Snapshot,
    changes: Changes,
    stored: bytes,
    known: Revocations,
    replaced: StoreContents | None,
) -> list[str]:
    from torsion.protocol.tls.certificates import Authority

    try:
        authority = Authority(stored)
    except (TypeError, ValueError):
        raise PbsError(1, "the backup's certificate authority is damaged", "use another") from None
    successor = b""
    if replaced and (_authorities_between(stored, replaced) or 0) > 0:
        successor = replaced.authority
    if successor and Authority(successor).fingerprint not in known.authorities:
        outcome = "The newer one stays, so hosts that have joined it need do nothing."
    elif successor or authority.fingerprint in known.authorities:
        successor = authority.successor()
        outcome = "The newer one is lost, so another was made, and every host must join again."
    else:
        return []
    revocations.replace_authority(snapshot, changes, successor)
    return [
        f"The backup's certificate authority has been replaced since. {outcome}"
        " All the backup's join tokens and API tokens are revoked."
    ]


def _describe(done: revocations.RevokedAgain) -> Iterator[str]:
    api_tokens = [f"{token.name} ({token.user})" for token in done.api_tokens]
    for heading, names in (
        ("Hosts deleted again", done.deleted_hosts),
        ("Hosts whose keys are revoked again, to delete or to join again", done.keyless_hosts),
        ("Join tokens revoked or used up again", done.tokens),
        ("API tokens revoked again", api_tokens),
        ("Standby servers retired again", [server.host for server in done.servers]),
    ):
        if names:
            yield f"{heading}: {', '.join(names)}."


def _describe_gaps(
    server: Server, known: Revocations, began_at: float | None, *, compared: bool
) -> Iterator[str]:
    if not compared:
        if began_at is None:
            gap = "there is no record of revocations here, so all that was revoked is valid again"
        else:
            moment = time.strftime("%Y-%m-%d %H:%M", time.localtime(began_at))
            gap = f"the record of revocations lacks what was revoked before {moment}"
            if server.shared:
                gap += ", or while another server led"
            if known.unreadable_lines:
                gap += f", and {counted(known.unreadable_lines, 'line')} of it cannot be read"
        listings = "`pbsnodes -a`, `torsion token --list` and " if server.shared else ""
        yield (
            f"Not known: there is no later store to compare the backup with, and {gap}."
            f" Check {listings}`torsion api-token --list`."
        )
    if server.shared:
        yield "Settings are the backup's, also managers, operators and ACLs that were cut since."

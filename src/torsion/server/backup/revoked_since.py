"""Revoking again, in a backup that is being restored, whatever was revoked after it was taken.

There are two sources: the files of revocations, and the store that the backup replaces.
"""

import os
import time
from collections.abc import Iterator, Sequence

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
    state_dir: StateDirectory,
    backup: Store,
    snapshot: Snapshot,
    changes: Changes,
    replaced: StoreContents | None,
    other_records: Sequence[str] = (),
) -> list[str]:
    """Adds the revocations to `changes`, and returns the lines to show to the admin.

    `snapshot` is the backup's state. `replaced` is what can be read of the store that the backup
    replaces. `other_records` are the paths of other servers' files of revocations.
    """
    revoked = Revocations()
    for path in other_records:
        revoked.add(_read_other_record(path))
    others_began_at = revoked.began_at
    revoked.began_at = None

    authority = backup.authority() if snapshot.server.shared else b""
    has_later_store = False
    if replaced:
        has_later_store = _is_later_state(replaced, backup, snapshot, authority)
        if has_later_store:
            revoked.add(_revoked_between(snapshot, replaced))
        elif authority and _authority_replacements(authority, replaced) is not None:
            revoked.retired_servers.update(replaced.server.retired_servers)

    had_own_record = os.path.exists(state_dir.revocations)
    try:
        # This is recorded because the same backup may be restored again, without the later store.
        recorded = revocation_record.add(state_dir.revocations, revoked)
    except OSError as error:
        raise PbsError(1, "cannot use the record of revocations", describe_error(error)) from None

    lines = list(_describe(revocations.revoke_again(snapshot, changes, recorded)))
    if authority:
        lines += _replace_authority_again(snapshot, changes, authority, recorded, replaced)
    if not lines:
        lines.append("Nothing in the backup is known to have been revoked since.")
    if not has_later_store:
        own_began_at = recorded.began_at if had_own_record else None
        began_at = min(filter(None, (own_began_at, others_began_at)), default=None)
        lines.append(_describe_gap(snapshot.server, recorded, began_at))
    if snapshot.server.shared:
        lines.append(
            "The settings are those of the backup."
            " That includes managers, operators and ACL entries that were removed since."
        )
    return lines


def _read_other_record(path: str) -> Revocations:
    try:
        recorded = revocation_record.read(path)
    except OSError as error:
        raise PbsError(1, f"cannot read {path}", str(error.strerror)) from None
    if recorded.began_at is None:
        remedy = "give a copy of a server's server_priv/revocations"
        raise PbsError(1, f"{path} is not a record of revocations", remedy)
    return recorded


def _is_later_state(
    replaced: StoreContents, backup: Store, snapshot: Snapshot, authority: bytes
) -> bool:
    """Whether `replaced` is a later state of the backup's cluster, so what it lacks was revoked."""
    if authority:
        replacements = _authority_replacements(authority, replaced)
        if replacements is None:
            return False
        if replacements != 0:
            return replacements > 0
    if replaced.server.incarnation == snapshot.server.incarnation:
        return replaced.last_sequence >= backup.last_sequence()
    # The store comes from an earlier restore, perhaps of a backup that never had what it lacks.
    return False


def _authority_replacements(authority: bytes, replaced: StoreContents) -> int | None:
    """Returns how often the CA was replaced between the backup and the replaced store.

    It returns None if either CA is unreadable, or if they belong to different clusters.
    """
    from torsion.protocol.tls.certificates import Authority

    try:
        earlier = Authority(authority)
        later = Authority(replaced.authority)
        if earlier.cluster != later.cluster:
            return None
        if later.generation != earlier.generation:
            return later.generation - earlier.generation
        # Two CAs have the same generation if one was lost, and a restore made the other.
        return 1 if later.fingerprint != earlier.fingerprint else 0
    except (TypeError, ValueError):
        return None


def _revoked_between(snapshot: Snapshot, replaced: StoreContents) -> Revocations:
    """Compares the two stores. An unreadable record counts as deleted, which is the safe error."""
    differences = Changes(server=replaced.server)
    for node in snapshot.nodes:
        differences.nodes[node.name] = replaced.record("node", node.name, Node)
    for token in snapshot.tokens:
        differences.tokens[token.name] = replaced.record("token", token.name, Token)
    for api_token in snapshot.api_tokens:
        name = api_token.name
        differences.api_tokens[name] = replaced.record("api_token", name, ApiToken)
    trusted = revocations.Trusted(
        snapshot.server, snapshot.nodes, snapshot.tokens, snapshot.api_tokens
    )
    return trusted.follow(differences) or Revocations()


def _replace_authority_again(
    snapshot: Snapshot,
    changes: Changes,
    encoded_authority: bytes,
    recorded: Revocations,
    replaced: StoreContents | None,
) -> list[str]:
    """Replaces the backup's CA if it has been replaced since, and returns a line that says so."""
    from torsion.protocol.tls.certificates import Authority

    try:
        authority = Authority(encoded_authority)
    except (TypeError, ValueError):
        raise PbsError(1, "the backup's certificate authority is damaged", "use another") from None
    successor = b""
    if replaced and (_authority_replacements(encoded_authority, replaced) or 0) > 0:
        successor = replaced.authority
    if successor and Authority(successor).fingerprint not in recorded.authorities:
        outcome = "The newer one stays, so hosts that have joined it need do nothing."
    elif successor or authority.fingerprint in recorded.authorities:
        successor = authority.successor()
        outcome = "The newer one is lost, so another was made, and every host must join again."
    else:
        return []
    revocations.replace_authority(snapshot, changes, successor)
    return [
        f"The backup's certificate authority has been replaced since. {outcome}"
        " All the backup's join tokens and API tokens are revoked."
    ]


def _describe(revoked: revocations.RevokedAgain) -> Iterator[str]:
    api_tokens = [f"{token.name} ({token.user})" for token in revoked.api_tokens]
    for heading, names in (
        ("Hosts deleted again", revoked.deleted_hosts),
        ("Hosts whose keys are revoked again, to delete or to join again", revoked.keyless_hosts),
        ("Join tokens revoked or used up again", revoked.tokens),
        ("API tokens revoked again", api_tokens),
        ("Standby servers retired again", [server.host for server in revoked.servers]),
    ):
        if names:
            yield f"{heading}: {', '.join(names)}."


def _describe_gap(server: Server, recorded: Revocations, began_at: float | None) -> str:
    """Says which revocations may be missing. `began_at` is when the oldest record was begun."""
    if began_at is None:
        gap = "there is no record of revocations here, so all that was revoked is valid again"
    else:
        moment = time.strftime("%Y-%m-%d %H:%M", time.localtime(began_at))
        gap = f"the record of revocations lacks what was revoked before {moment}"
        if server.shared:
            gap += ", or while another server led"
        if recorded.unreadable_lines:
            gap += f", and {counted(recorded.unreadable_lines, 'line')} of it cannot be read"
    listings = "`pbsnodes -a`, `torsion token --list` and " if server.shared else ""
    return (
        f"Not known: there is no later store to compare the backup with, and {gap}."
        f" Check {listings}`torsion api-token --list`."
    )

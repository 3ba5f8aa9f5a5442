"""Revoked hosts, tokens and servers stay revoked when an older backup is restored."""

import os
from contextlib import closing
from hashlib import sha256
from itertools import count
from pathlib import Path

import pytest

from torsion.model.changes import Changes
from torsion.model.revocations import Revocations
from torsion.model.settings import ApiToken
from torsion.pbs.errors import PbsError
from torsion.protocol import requests
from torsion.protocol.addresses import token_name
from torsion.protocol.api_types import ServerHost
from torsion.protocol.handshake import Join
from torsion.protocol.replies import Joined, Problem
from torsion.protocol.tls.certificates import Authority, new_authority
from torsion.rules.admin import restore_backup, revocations
from torsion.rules.events import Caller, JoinRequested, Now, SendReply
from torsion.rules.nodes import join_cluster, node_state
from torsion.server.backup import revocation_record, revoked_since
from torsion.server.commit.engine import Engine, create_cluster
from torsion.state_directory import StateDirectory
from torsion.store.sqlite import IN_MEMORY, SqliteStore
from torsion.store.stored_objects import StoreContents

NOW = Now(1_800_000_000.0, 100.0)
SERVERS = [
    ServerHost("head", ["10.0.0.1:1"], True, 0, "a"),
    ServerHost("spare", ["10.0.0.2:1"], False, 0, "b"),
    ServerHost("twin", ["10.0.0.3:1"], False, 0, "c"),
    ServerHost("twin", ["10.0.0.3:2"], False, 0, "d"),
]


def id_of(secret):
    return token_name(sha256(secret).digest())


class Site:
    """A shared cluster's rules and store, and its record of revocations."""

    def __init__(self, directory):
        self.state_dir = StateDirectory(str(directory))
        self._ids = count()
        os.makedirs(self.state_dir.server_priv)
        self.store = SqliteStore(IN_MEMORY)
        create_cluster(self.store, "head", "0", new_authority(str(directory)[-20:]))
        self.start()

    def start(self):
        self.engine = Engine(self.store, self.store.load(), Now(NOW.wall, 0))
        self.cluster = self.engine.cluster
        node_state.note_servers(self.cluster, SERVERS)
        self._recorder = revocation_record.RevocationRecorder(
            self.state_dir.revocations, self.cluster
        )

    def ask(self, request, *, manager=True, **origin):
        caller = Caller("ada", 1000, "lab", "head", manager, manager, **origin)
        self.engine.take_request(0, caller, b"%d" % next(self._ids), request, NOW)
        return self._commit()

    def make_token(self, secret, **limits):
        self.ask(requests.MakeToken(sha256(secret).digest(), **limits))

    def make_api_token(self, secret, **origin):
        self.ask(requests.MakeApiToken(sha256(secret).digest(), 3600), **origin)

    def join(self, name, key, secret=b"for all"):
        self.engine.apply(JoinRequested(0, Join(secret, name, key), key, "10.0.0.9"), NOW)
        assert self._commit() == Joined()

    def delete(self, name):
        self.ask(requests.Manage("delete", "node", [name]))

    def backup(self):
        copy = SqliteStore(IN_MEMORY)
        copy.fill(self.store)
        return copy

    def restore(self, backup, *, store_survives, records=()):
        """Restores a backup, and returns the report that the admin would see."""
        if os.path.exists(self.state_dir.store):
            os.unlink(self.state_dir.store)
        if store_survives:
            with closing(SqliteStore(self.state_dir.store)) as replaced:
                replaced.fill(self.store)
        self.store = SqliteStore(IN_MEMORY)
        self.store.fill(backup)
        snapshot = self.store.load()
        changes = restore_backup.renew(snapshot, str(next(self._ids)), 0, NOW.wall)
        replaced = StoreContents.of(self.state_dir)
        report = revoked_since.revoke_again(
            self.state_dir, self.store, snapshot, changes, replaced, records
        )
        self.store.prepare(changes)()
        self.start()
        return "\n".join(report)

    def host_keys(self):
        return {name: host.record.key for name, host in self.cluster.hosts.items()}

    def _commit(self):
        changes = self.cluster.changes
        commit = self.engine.close_batch(NOW)
        for write in (self._recorder.write_ahead(changes), commit):
            if write:
                write()
        (reply,) = (
            effect.reply for effect in self.engine.finish_commit() if type(effect) is SendReply
        )
        return reply


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path / "state")
    site.make_token(b"for all", uses=None, rejoin=True)
    for name in ("kept", "deleted", "reinstalled", "returned"):
        site.join(name, name.encode())
    return site


@pytest.mark.parametrize("source", ["record", "copied record", "store", "both"])
def test_a_restore_revokes_again_what_was_revoked_and_nothing_else(site, source, tmp_path):
    for secret, uses in ((b"revoked", None), (b"spent", 1), (b"partly spent", 3), (b"unused", 1)):
        site.make_token(secret, uses=uses)
    site.make_api_token(b"kept")
    site.make_api_token(b"revoked")
    site.make_api_token(b"of a deleted host", via="deleted")
    backup = site.backup()

    site.delete("deleted")
    site.delete("returned")
    site.join("reinstalled", b"new key")
    site.start()
    site.join("returned", b"returned")
    site.join("new1", b"1", b"spent")
    site.join("new2", b"2", b"partly spent")
    site.ask(requests.RevokeToken(id_of(b"revoked")))
    site.ask(requests.RevokeApiToken(id_of(b"revoked")))
    site.ask(requests.RetireStandby("spare"))
    if source in ("copied record", "store"):
        os.rename(site.state_dir.revocations, tmp_path / "copy")
    records = [str(tmp_path / "copy")] if source == "copied record" else []
    store_survives = source in ("store", "both")
    report = site.restore(backup, store_survives=store_survives, records=records)
    assert "Hosts deleted again: deleted." in report and "retired again: spare." in report
    assert "to join again: reinstalled." in report and f"{id_of(b'revoked')} (ada)" in report
    assert ("Not known" in report) != store_survives

    for _ in range(2):  # The second time, only the first restore's record can tell.
        assert site.host_keys() == {"kept": b"kept", "reinstalled": None, "returned": b"returned"}
        assert {name: token.uses for name, token in site.cluster.tokens.items()} == {
            id_of(b"for all"): None,
            id_of(b"partly spent"): 2,
            id_of(b"unused"): 1,
        }
        assert list(site.cluster.api_tokens) == [id_of(b"kept")]
        assert [server.id for server in site.cluster.server.retired_servers] == ["b"]
        site.restore(backup, store_survives=False)


def test_a_restore_says_what_it_cannot_know(site, tmp_path):
    backup, record = site.backup(), Path(site.state_dir.revocations)
    site.delete("kept")
    site.delete("deleted")
    record.write_bytes(record.read_bytes().replace(b'"kept"', b"\xff"))
    report = site.restore(backup, store_survives=False)
    assert "deleted again: deleted." in report and "1 line of it cannot be read" in report
    record.unlink()
    assert "all that was revoked is valid again" in site.restore(backup, store_survives=False)
    (tmp_path / "other").write_text("hello\n")
    for name, complaint in (("other", "is not a record"), ("absent", "cannot read")):
        with pytest.raises(PbsError, match=complaint):
            site.restore(backup, store_survives=False, records=[str(tmp_path / name)])


def test_a_host_that_only_the_backup_knows_does_not_count_as_revoked(site, tmp_path):
    older = site.backup()
    site.join("later", b"later")
    newer, keys = site.backup(), site.host_keys()
    site.restore(older, store_survives=True)
    site.restore(newer, store_survives=True)
    assert site.host_keys() == keys
    other_site = Site(tmp_path / "other_site")
    other_site.restore(newer, store_survives=True)
    assert other_site.host_keys() == keys and other_site.store.authority() == newer.authority()


@pytest.mark.parametrize("store_survives", [True, False])
def test_a_restore_never_brings_a_replaced_authority_back(site, store_survives):
    backup, changes = site.backup(), Changes()
    old = Authority(backup.authority())
    successor = old.successor()
    revocations.replace_authority(site.store.load(), changes, successor)
    site.store.prepare(changes)()
    revocation_record.add(site.state_dir.revocations, Revocations(authorities={old.fingerprint}))
    report = site.restore(backup, store_survives=store_survives)
    assert site.store.authority() != backup.authority() and not site.cluster.tokens
    assert (site.store.authority() == successor) == store_survives
    assert ("every host must join again" in report) != store_survives
    assert all(host.record.must_rejoin for host in site.cluster.hosts.values())


def test_revoking_works_while_the_record_cannot_be_written_and_the_record_catches_up(site, caplog):
    backup, directory = site.backup(), Path(site.state_dir.server_priv)
    moved = directory.rename(directory.with_name("away"))
    site.delete("deleted")
    assert "deleted" not in site.host_keys() and "cannot record revocations" in caplog.text
    moved.rename(directory)
    site.make_api_token(b"any other change")
    assert "deleted again: deleted." in site.restore(backup, store_survives=False)


def test_one_user_cannot_make_the_record_grow_without_end(tmp_path):
    def make_token(number, user):
        return ApiToken(f"{user}{number}", b"", user, 0, "", None, "", 1000.0 + number)

    revoked = [make_token(number, "ada") for number in range(3000)]
    entries = {token.name: (token.user, token.expires_at) for token in revoked}
    revocation_record.add(str(tmp_path / "record"), Revocations(api_tokens=entries))
    known = revocation_record.read(str(tmp_path / "record"))
    assert len(known.api_tokens) == 1000 and all(map(known.has_api_token, revoked))
    assert not known.has_api_token(make_token(3000, "ada"))
    assert not known.has_api_token(make_token(0, "bob"))


def test_a_deleted_host_that_returns_does_not_bring_its_api_tokens_back(site):
    site.make_api_token(b"secret", via="returned")
    site.delete("returned")
    site.join("returned", b"returned")
    assert not site.cluster.api_tokens
    assert not join_cluster.why_unknown(site.cluster, "returned", b"returned")


def test_only_a_manager_can_retire_and_only_one_standby_at_a_time(site):
    def refusal(name, **caller):
        reply = site.ask(requests.RetireStandby(name), **caller)
        assert isinstance(reply, Problem)
        return f"{reply.text} {reply.cause}"

    assert "Unauthorized" in refusal("spare", manager=False)
    assert "head leads" in refusal("head")
    assert "id c) or twin (10.0.0.3:2, id d); give its id" in refusal("twin")
    assert "the standbys are spare (10.0.0.2:1, id b)" in refusal("nobody")
    for name in ("spare", "10.0.0.3:1"):
        site.ask(requests.RetireStandby(name))
    assert "retired already" in refusal("b")
    site.start()
    assert site.cluster.standby_addresses == ("10.0.0.3:2",)

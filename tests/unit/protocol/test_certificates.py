"""Join tokens, the CA, and the checks that hosts and servers make of certificates."""

import ssl
import time
from contextlib import suppress

import pytest
from cryptography import x509
from hypothesis import given
from hypothesis import strategies as st

from torsion.daemon.cluster_membership import Membership
from torsion.protocol.addresses import JoinToken, parse_token
from torsion.protocol.tls import certificates, tls_context
from torsion.protocol.tls.server_certificates import ServerCertificate
from torsion.server.net.identity_files import IdentityFile


@given(st.binary(min_size=32, max_size=32), st.binary(min_size=20, max_size=20))
def test_tokens_round_trip(fingerprint, secret):
    token = JoinToken(["10.0.0.1:1", "[::1]:15001", "head.example.org:9"], fingerprint, secret)
    assert parse_token(token.text()) == token


def shake_hands(server_context, host_context):
    """Does a handshake in memory, and returns the host's name as the server sees it."""
    to_server = ssl.MemoryBIO()
    to_host = ssl.MemoryBIO()
    server = server_context.wrap_bio(to_server, to_host, server_side=True)
    host = host_context.wrap_bio(to_host, to_server, server_hostname=tls_context.SERVER_NAME)
    for end in (host, server) * 3:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return certificates.read_certificate(server.getpeercert(binary_form=True))[0]


def test_only_the_clusters_own_certificates_pass_and_each_only_in_its_own_role(tmp_path):
    ours = certificates.Authority(certificates.new_authority("0"))
    theirs = certificates.Authority(certificates.new_authority("0"))

    def write_pem(name, pem):
        (tmp_path / name).write_bytes(pem)
        return str(tmp_path / name)

    def host_identity(authority, name):
        key = certificates.new_key()
        return write_pem(
            name, key + authority.certify_host(name, certificates.public_key_of(key), 9)
        )

    server = tls_context.server_context(
        ours.certificate, write_pem("server", ours.server_identity("a"))
    )
    host = tls_context.host_context(ours.certificate, host_identity(ours, "n1"))
    assert shake_hands(server, host) == "n1"

    foreign_host = tls_context.host_context(ours.certificate, host_identity(theirs, "n1"))
    with pytest.raises(ssl.SSLError):
        shake_hands(server, foreign_host)

    host_posing_as_server = tls_context.server_context(
        ours.certificate, host_identity(ours, tls_context.SERVER_NAME)
    )
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands(host_posing_as_server, host)


def test_a_host_refuses_a_server_that_is_retired_or_has_expired_by_two_clocks(monkeypatch):
    """The two clocks are the host's own, and that of the last server that the host accepted."""
    day = 24 * 3600
    host = Membership("n1", [], "", server_issued_at=1000 * day)

    def refusal(server_id, issued_on, own_clock=1000):
        monkeypatch.setattr(time, "time", lambda: own_clock * day)
        return host.why_refused(ServerCertificate(server_id, issued_on * day))

    assert refusal("a", 911) == refusal("", 1000) == refusal("a", 5000) == ""
    assert "expired" in refusal("a", 909) and "expired" in refusal("", 909)
    assert refusal("a", 1000, own_clock=9000) == refusal("a", 1000, own_clock=0) == ""
    host.server_issued_at = 9000 * day  # The last server's clock was wrong.
    assert refusal("a", 1000) == ""
    host.retired_ids = frozenset("b")
    assert "retired" in refusal("b", 1000) and "retired" in refusal("", 1000)
    assert refusal("a", 1000) == ""


def test_a_server_renews_its_certificate_at_half_its_life_or_when_it_is_invalid(
    tmp_path, monkeypatch
):
    authority = certificates.Authority(certificates.new_authority("0"))
    path = tmp_path / "identity"

    def renews(server_id="a", issuer=authority):
        identity = IdentityFile(str(path), server_id, certificates.Authority.server_identity)
        return identity.renew_if_due(issuer)

    assert renews() and not renews()
    certificate = x509.load_pem_x509_certificate(path.read_bytes())
    assert (certificate.not_valid_after_utc - certificate.not_valid_before_utc).days == 90
    now = time.time()
    for days, expected in ((-400, False), (44, False), (46, True)):
        with monkeypatch.context() as patch:
            patch.setattr(time, "time", lambda days=days: now + days * 24 * 3600)
            assert renews() == expected
    path.write_bytes(path.read_bytes()[100:])
    assert renews() and renews("b")
    assert renews("b", certificates.Authority(authority.successor()))

import ssl
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torsion.wire import certificates, tls
from torsion.wire.addresses import JoinToken, parse_token


@given(st.binary(min_size=32, max_size=32), st.binary(min_size=20, max_size=20))
def test_tokens_round_trip(fingerprint, secret):
    token = JoinToken(["10.0.0.1:1", "[::1]:15001", "head.example.org:9"], fingerprint, secret)
    assert parse_token(token.text()) == token


def shake_hands(server_context, host_context):
    to_server, to_host = ssl.MemoryBIO(), ssl.MemoryBIO()
    server = server_context.wrap_bio(to_server, to_host, server_side=True)
    host = host_context.wrap_bio(to_host, to_server, server_hostname=tls.SERVER_NAME)
    for end in (host, server) * 3:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return certificates.read_certificate(server.getpeercert(binary_form=True))[0]


def test_only_the_clusters_own_certificates_pass_and_each_only_in_its_own_role(tmp_path):
    ours, theirs = (certificates.Authority(certificates.new_authority("0")) for _ in range(2))

    def stored(name, pem):
        (tmp_path / name).write_bytes(pem)
        return str(tmp_path / name)

    def host_identity(authority, name):
        key = certificates.new_key()
        return stored(name, key + authority.certify_host(name, certificates.public_key_of(key), 9))

    server = tls.server_context(ours.certificate, stored("server", ours.server_identity("a")))
    host = tls.host_context(ours.certificate, host_identity(ours, "n1"))
    assert shake_hands(server, host) == "n1"
    with pytest.raises(ssl.SSLError):
        shake_hands(server, tls.host_context(ours.certificate, host_identity(theirs, "n1")))
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands(
            tls.server_context(ours.certificate, host_identity(ours, tls.SERVER_NAME)), host
        )

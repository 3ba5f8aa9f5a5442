"""The cluster's certificate authority (CA), and the keys and certificates of hosts and servers.

Keys and certificates are stored and sent as PEM. An identity is a private key followed by its
certificate.
"""

from datetime import UTC, datetime, timedelta
from hashlib import sha256

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from torsion.protocol.addresses import SERVER_NAME
from torsion.protocol.tls.server_certificates import LIFETIME_S
from torsion.protocol.tls.tls_context import PEER_NAME

_CA_LIFETIME_S = 100 * 365 * 24 * 3600


def new_key() -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption())


def public_key_of(key: bytes) -> bytes:
    return _public_pem(_load_private_key(key).public_key())


def key_digest(public_key: bytes) -> bytes:
    """Returns a public key's SHA-256. Raises ValueError unless it is an elliptic-curve key."""
    return sha256(_public_pem(_load_public_key(public_key))).digest()


def fingerprint(certificate: bytes) -> bytes:
    return x509.load_pem_x509_certificate(certificate).fingerprint(hashes.SHA256())


def only_certificate(pem: bytes) -> bytes:
    """Returns the first certificate in the text, which is the one that `fingerprint` covers."""
    return x509.load_pem_x509_certificate(pem).public_bytes(Encoding.PEM)


def read_certificate(der: bytes) -> tuple[str, bytes, float]:
    """Returns the host's name, the host's public key, and the certificate's expiry time."""
    certificate = x509.load_der_x509_certificate(der)
    (name,) = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    key = certificate.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    return str(name.value), key, certificate.not_valid_after_utc.timestamp()


def new_authority(incarnation: str) -> bytes:
    """Returns the key and certificate of the CA for a new cluster."""
    return _new_self_signed(_subject_name(f"Torsion CA {incarnation}"))


class Authority:
    """The cluster's CA, which signs the certificates of servers and hosts."""

    def __init__(self, key_and_certificate: bytes) -> None:
        self._key = _load_private_key(key_and_certificate)
        self._parsed_certificate = x509.load_pem_x509_certificate(key_and_certificate)
        self._subject = self._parsed_certificate.subject
        self.certificate = only_certificate(key_and_certificate)
        self.fingerprint = fingerprint(self.certificate)
        # A CA that replaces this one has the same common name, and the next generation number.
        self.cluster = _attribute(self._subject, NameOID.COMMON_NAME)
        self.generation = int(_attribute(self._subject, NameOID.SERIAL_NUMBER) or 0)

    def successor(self) -> bytes:
        """Returns the key and certificate of a new CA for the same cluster."""
        return _new_self_signed(_subject_name(self.cluster, str(self.generation + 1)))

    def succeeds(self, certificate: bytes) -> bool:
        """Returns whether the certificate belongs to a different CA of the same cluster."""
        other = x509.load_pem_x509_certificate(certificate)
        is_same_cluster = _attribute(other.subject, NameOID.COMMON_NAME) == self.cluster
        return is_same_cluster and other != self._parsed_certificate

    def server_identity(self, server_id: str) -> bytes:
        """Returns a new key and certificate, with which a server accepts connections."""
        key = new_key()
        builder = self._builder_for_server(SERVER_NAME, server_id, key)
        dns_names = x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)])
        builder = builder.add_extension(dns_names, critical=False)
        return key + self._sign(builder, ExtendedKeyUsageOID.SERVER_AUTH)

    def certify_host(self, name: str, public_key: bytes, lifetime_s: int) -> bytes:
        """Returns a certificate for a host's key.

        It is valid only for a TLS client, so that no host can impersonate the server.
        """
        builder = _certificate_builder(
            _subject_name(name), self._subject, _load_public_key(public_key), lifetime_s
        )
        return self._sign(builder, ExtendedKeyUsageOID.CLIENT_AUTH)

    def peer_identity(self, server_id: str) -> bytes:
        """Returns a new identity, with which a server's host relays commands to another server."""
        key = new_key()
        builder = self._builder_for_server(PEER_NAME, server_id, key)
        return key + self._sign(builder, ExtendedKeyUsageOID.CLIENT_AUTH) + self.certificate

    def renewal_time(self, identity: bytes, server_id: str) -> float:
        """Returns the time at which a server's identity is due for renewal.

        Raises ValueError unless the identity is intact and this CA issued it to that server.
        """
        certificate = x509.load_pem_x509_certificate(identity)
        try:
            certificate.verify_directly_issued_by(self._parsed_certificate)
        except InvalidSignature:
            raise ValueError("the certificate is from another CA") from None
        if _attribute(certificate.subject, NameOID.SERIAL_NUMBER) != server_id:
            raise ValueError("the certificate belongs to another server")
        if certificate.public_key() != _load_private_key(identity).public_key():
            raise ValueError("the certificate is for another key")
        return certificate.not_valid_before_utc.timestamp() + LIFETIME_S / 2

    def _builder_for_server(self, name: str, server_id: str, key: bytes) -> x509.CertificateBuilder:
        public_key = _load_private_key(key).public_key()
        return _certificate_builder(
            _subject_name(name, server_id), self._subject, public_key, LIFETIME_S
        )

    def _sign(self, builder: x509.CertificateBuilder, purpose: x509.ObjectIdentifier) -> bytes:
        not_a_ca = x509.BasicConstraints(ca=False, path_length=None)
        builder = builder.add_extension(not_a_ca, critical=True)
        builder = builder.add_extension(x509.ExtendedKeyUsage([purpose]), critical=True)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM)


def _new_self_signed(name: x509.Name) -> bytes:
    pem = new_key()
    key = _load_private_key(pem)
    builder = _certificate_builder(name, name, key.public_key(), _CA_LIFETIME_S)
    builder = builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    return pem + builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM)


def _certificate_builder(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, lifetime_s: int
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number())
    return builder.not_valid_before(now).not_valid_after(now + timedelta(seconds=lifetime_s))


def _subject_name(name: str, serial_number: str = "") -> x509.Name:
    attributes = [x509.NameAttribute(NameOID.COMMON_NAME, name)]
    if serial_number:
        attributes.append(x509.NameAttribute(NameOID.SERIAL_NUMBER, serial_number))
    return x509.Name(attributes)


def _attribute(name: x509.Name, kind: x509.ObjectIdentifier) -> str:
    attributes = name.get_attributes_for_oid(kind)
    return str(attributes[0].value) if attributes else ""


def _public_pem(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def _load_private_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem, password=None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("the key is not an elliptic-curve key")
    return key


def _load_public_key(pem: bytes) -> ec.EllipticCurvePublicKey:
    try:
        key = serialization.load_pem_public_key(pem)
    except UnsupportedAlgorithm:
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError("the key is not an elliptic-curve key")
    return key

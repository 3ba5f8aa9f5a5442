"""The cluster's certificate authority, and hosts' keys. Everything stored or sent is PEM."""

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

_FOR_EVER_S = 100 * 365 * 24 * 3600


def new_key() -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption())


def public_key_of(key: bytes) -> bytes:
    return _public_pem(_private_key(key).public_key())


def key_digest(public_key: bytes) -> bytes:
    """Raises ValueError for anything but a key of our kind."""
    return sha256(_public_pem(_public_key(public_key))).digest()


def fingerprint(certificate: bytes) -> bytes:
    return x509.load_pem_x509_certificate(certificate).fingerprint(hashes.SHA256())


def only_certificate(pem: bytes) -> bytes:
    """The first in the text, which is the one that `fingerprint` vouches for."""
    return x509.load_pem_x509_certificate(pem).public_bytes(Encoding.PEM)


def read_certificate(der: bytes) -> tuple[str, bytes, float]:
    """The host's name, its public key, and when the certificate expires."""
    certificate = x509.load_der_x509_certificate(der)
    (name,) = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
    key = certificate.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    return str(name.value), key, certificate.not_valid_after_utc.timestamp()


def new_authority(incarnation: str) -> bytes:
    return _self_signed(_name(f"Torsion CA {incarnation}"))


class Authority:
    def __init__(self, key_and_certificate: bytes) -> None:
        self._key = _private_key(key_and_certificate)
        self._own = x509.load_pem_x509_certificate(key_and_certificate)
        self._subject = self._own.subject
        self.certificate = only_certificate(key_and_certificate)
        self.fingerprint = fingerprint(self.certificate)
        # A successor keeps the name, and counts the replacements.
        self.cluster = _attribute(self._subject, NameOID.COMMON_NAME)
        self.generation = int(_attribute(self._subject, NameOID.SERIAL_NUMBER) or 0)

    def successor(self) -> bytes:
        """The key and certificate of a new authority for the same cluster."""
        return _self_signed(_name(self.cluster, str(self.generation + 1)))

    def succeeds(self, certificate: bytes) -> bool:
        """Whether that is the certificate of another authority of the same cluster."""
        other = x509.load_pem_x509_certificate(certificate)
        return other != self._own and _attribute(other.subject, NameOID.COMMON_NAME) == self.cluster

    def server_identity(self, server_id: str) -> bytes:
        """A new key, and its certificate."""
        key = new_key()
        draft = self._draft_for_server(SERVER_NAME, server_id, key)
        draft = draft.add_extension(x509.SubjectAlternativeName([x509.DNSName(SERVER_NAME)]), False)
        return key + self._sign(draft, ExtendedKeyUsageOID.SERVER_AUTH)

    def certify_host(self, name: str, public_key: bytes, lifetime_s: int) -> bytes:
        """Good for a client alone, so that no host can pose as the server."""
        draft = _draft(_name(name), self._subject, _public_key(public_key), lifetime_s)
        return self._sign(draft, ExtendedKeyUsageOID.CLIENT_AUTH)

    def peer_identity(self, server_id: str) -> bytes:
        """A new key and certificate, with which one server's host relays commands to another."""
        key = new_key()
        draft = self._draft_for_server(PEER_NAME, server_id, key)
        return key + self._sign(draft, ExtendedKeyUsageOID.CLIENT_AUTH) + self.certificate

    def renewal_time(self, identity: bytes, server_id: str) -> float:
        """Raises ValueError unless it is whole, and this authority made it for that server."""
        certificate = x509.load_pem_x509_certificate(identity)
        try:
            certificate.verify_directly_issued_by(self._own)
        except InvalidSignature:
            raise ValueError("it is from another authority") from None
        if _attribute(certificate.subject, NameOID.SERIAL_NUMBER) != server_id:
            raise ValueError("it is another server's")
        if certificate.public_key() != _private_key(identity).public_key():
            raise ValueError("it is for another key")
        return certificate.not_valid_before_utc.timestamp() + LIFETIME_S / 2

    def _draft_for_server(self, name: str, server_id: str, key: bytes) -> x509.CertificateBuilder:
        public_key = _private_key(key).public_key()
        return _draft(_name(name, server_id), self._subject, public_key, LIFETIME_S)

    def _sign(self, draft: x509.CertificateBuilder, purpose: x509.ObjectIdentifier) -> bytes:
        draft = draft.add_extension(x509.BasicConstraints(ca=False, path_length=None), True)
        draft = draft.add_extension(x509.ExtendedKeyUsage([purpose]), critical=True)
        return draft.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM)


def _self_signed(name: x509.Name) -> bytes:
    pem = new_key()
    key = _private_key(pem)
    draft = _draft(name, name, key.public_key(), _FOR_EVER_S)
    draft = draft.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
    return pem + draft.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM)


def _draft(
    subject: x509.Name, issuer: x509.Name, key: ec.EllipticCurvePublicKey, lifetime_s: int
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    draft = x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number())
    return draft.not_valid_before(now).not_valid_after(now + timedelta(seconds=lifetime_s))


def _name(name: str, serial_number: str = "") -> x509.Name:
    attributes = [x509.NameAttribute(NameOID.COMMON_NAME, name)]
    if serial_number:
        attributes.append(x509.NameAttribute(NameOID.SERIAL_NUMBER, serial_number))
    return x509.Name(attributes)


def _attribute(name: x509.Name, kind: x509.ObjectIdentifier) -> str:
    return next((str(found.value) for found in name.get_attributes_for_oid(kind)), "")


def _public_pem(key: ec.EllipticCurvePublicKey) -> bytes:
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)


def _private_key(pem: bytes) -> ec.EllipticCurvePrivateKey:
    key = serialization.load_pem_private_key(pem, None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise ValueError("the key is not an elliptic-curve key")
    return key


def _public_key(pem: bytes) -> ec.EllipticCurvePublicKey:
    try:
        key = serialization.load_pem_public_key(pem)
    except UnsupportedAlgorithm:
        key = None
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise ValueError("the key is not an elliptic-curve key")
    return key

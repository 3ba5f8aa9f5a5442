"""qsub's end of X11 forwarding, for `qsub -I -X`.

The job's programs get a fake cookie. qsub checks that cookie on each connection, and sends the real
one to the user's X server in its place.
"""

import hmac
import ipaddress
import os
import re
import socket
import struct
from contextlib import suppress
from typing import Any, NamedTuple

from torsion.pbs.bounded_input import MEGABYTE, read_all
from torsion.pbs.errors import PbsError
from torsion.pbs.escaping import describe_error, one_line
from torsion.protocol.streams import tunnels, xauthority
from torsion.protocol.streams.resumable_stream import ResumableStream
from torsion.state_directory import host_name

_DISPLAY = re.compile(r"(?:(?:tcp|unix|inet6?)/)?\[?([^/\[\]]*)\]?:([0-9]{1,4})(?:\.[0-9]+)?")
_CONNECT_TIMEOUT_S = 5.0
_SETUP_HEADER_BYTES = 12
_REPLY_HEADER_BYTES = 8
_REFUSED = 0


class _ClientRefused(Exception):
    """An X client may not, or cannot, be connected to the display. The text says why."""


class _SetupRequest(NamedTuple):
    """The first message that an X client sends."""

    byte_order: str = "<"  # As `struct` spells it.
    version: tuple[int, int] = (11, 0)
    scheme: bytes = b""
    secret: bytes = b""

    @classmethod
    def pop_from(cls, data: bytearray) -> "_SetupRequest | None":
        """Removes the request from the start of the data, once all of it is there."""
        if len(data) < _SETUP_HEADER_BYTES:
            return None
        byte_order = ">" if data.startswith(b"B") else "<"
        major, minor, *sizes = struct.unpack_from(f"{byte_order}2x4H", data)
        layout = f"{_SETUP_HEADER_BYTES}x" + "".join(f"{size}s{-size % 4}x" for size in sizes)
        if len(data) < struct.calcsize(layout):
            return None
        scheme, secret = struct.unpack_from(layout, data)
        del data[: struct.calcsize(layout)]
        return cls(byte_order, (major, minor), scheme, secret)

    def encode(self) -> bytes:
        mark = b"B" if self.byte_order == ">" else b"l"
        sizes = (len(self.scheme), len(self.secret))
        header = struct.pack(f"{self.byte_order}cx4H2x", mark, *self.version, *sizes)
        return header + _padded(self.scheme) + _padded(self.secret)

    def encode_refusal(self, cause: str) -> bytes:
        """Returns the answer with which an X server would refuse. The client prints the cause."""
        text = f"{cause}\n".encode()[:255]
        words = len(_padded(text)) // 4
        header = struct.pack(f"{self.byte_order}2B3H", _REFUSED, len(text), *self.version, words)
        return header + _padded(text)


class Display:
    """The user's own X server, which DISPLAY names."""

    def __init__(self) -> None:
        self._name = os.environ.get("DISPLAY", "")
        if not self._name:
            raise PbsError(1, "DISPLAY not set", "-X needs an X server; log in with ssh -X")
        match = _DISPLAY.fullmatch(self._name)
        if not match:
            raise self._error("it is not HOST:NUMBER")
        self._host = "" if match[1] == "unix" else match[1]
        self._number = int(match[2])

    def check(self) -> None:
        """Raises PbsError unless the X server accepts a connection."""
        try:
            with self.connect(_SetupRequest()) as server, server.makefile("rb") as reply:
                header = reply.read(_REPLY_HEADER_BYTES)
                if len(header) < _REPLY_HEADER_BYTES:
                    raise self._error("the X server hung up")
                if header[0] == _REFUSED:
                    raise self._error(one_line(reply.read(header[1]).strip()))
        except OSError as error:
            raise self._error(describe_error(error)) from None

    def connect(self, setup: _SetupRequest) -> socket.socket:
        """Connects, and sends the client's setup request with the real cookie in it."""
        server = self._open_tcp_socket() if self._host else self._open_unix_socket()
        try:
            secret = self._find_cookie(server)
            scheme = xauthority.COOKIE_SCHEME if secret else b""
            server.sendall(setup._replace(scheme=scheme, secret=secret).encode())
        except OSError:
            server.close()
            raise
        return server

    def _open_tcp_socket(self) -> socket.socket:
        address = (self._host, xauthority.FIRST_PORT + self._number)
        try:
            server = socket.create_connection(address, _CONNECT_TIMEOUT_S)
        except UnicodeError:
            raise OSError(0, "that is no host's name") from None
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return server

    def _open_unix_socket(self) -> socket.socket:
        path = f"/tmp/.X11-unix/X{self._number}"
        server = socket.socket(socket.AF_UNIX)
        server.settimeout(_CONNECT_TIMEOUT_S)
        # The file is tried first, because any user can take an abstract name.
        code = server.connect_ex(path)
        if code:
            code = server.connect_ex(f"\0{path}")
        if code:
            server.close()
            raise OSError(code, os.strerror(code))
        return server

    def _find_cookie(self, server: socket.socket) -> bytes:
        """Returns nothing if there is no cookie. The X server may admit its own user anyway."""
        address = (xauthority.LOCAL, os.fsencode(host_name()))
        if self._host:
            peer = ipaddress.ip_address(server.getpeername()[0])
            if not peer.is_loopback:
                family = xauthority.INTERNET if peer.version == 4 else xauthority.INTERNET6
                address = (family, peer.packed)
        path = os.environ.get("XAUTHORITY") or os.path.expanduser("~/.Xauthority")
        with suppress(OSError), open(path, "rb") as file:
            for entry in xauthority.entries(read_all(file, 16 * MEGABYTE, path)):
                is_for_host = entry.family == xauthority.ANYWHERE or entry[:2] == address
                is_for_display = entry.display in (b"", b"%d" % self._number)
                if is_for_host and is_for_display and entry.scheme == xauthority.COOKIE_SCHEME:
                    return entry.secret
        return b""

    def _error(self, cause: str) -> PbsError:
        return PbsError(1, f"cannot open the display {one_line(self._name)}", cause)


class DisplayTunnels(tunnels.Tunnels):
    """Connects each tunnel that the job opens to the display, if its client has the cookie."""

    def __init__(self, stream: ResumableStream) -> None:
        super().__init__(stream)
        self._display = Display()
        self._fake_cookie = b""

    def handle(self, number: int, kind: int, value: Any = None) -> None:
        if kind == tunnels.OPEN:
            self._open[number] = tunnels.Tunnel(None)
            self._fake_cookie = value
            if len(self._open) > 2 * tunnels.MAX_TUNNELS:
                self._close(number)
            return
        super().handle(number, kind, value)
        tunnel = self._open.get(number)
        if tunnel is None or tunnel.socket:
            return
        setup = _SetupRequest.pop_from(tunnel.unwritten)
        if setup is None:
            return
        try:
            tunnel.socket = self._connect_client(setup)
        except _ClientRefused as refusal:
            self._send(number, tunnels.DATA, setup.encode_refusal(str(refusal)))
            self._close(number)

    def _connect_client(self, setup: _SetupRequest) -> socket.socket:
        has_cookie = hmac.compare_digest(setup.secret, self._fake_cookie)
        if setup.scheme != xauthority.COOKIE_SCHEME or not has_cookie:
            raise _ClientRefused("qsub refused the connection: it lacks the job's cookie")
        try:
            server = self._display.connect(setup)
        except OSError as error:
            cause = f"qsub cannot reach its display: {describe_error(error)}"
            raise _ClientRefused(cause) from None
        server.setblocking(False)
        return server


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)

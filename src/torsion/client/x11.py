"""qsub's end of `qsub -I -X`: it checks each client's made-up cookie, and shows the real one."""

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
_CONNECT_WITHIN_S = 5.0
_GREETING_BYTES = 12
_REFUSED = 0


class _Greeting(NamedTuple):
    """What an X client sends first."""

    order: str = "<"  # Of bytes, as `struct` spells it.
    version: tuple[int, int] = (11, 0)
    scheme: bytes = b""
    secret: bytes = b""

    @classmethod
    def take(cls, data: bytearray) -> "_Greeting | None":
        """Removes it from the data, once it is all there."""
        if len(data) < _GREETING_BYTES:
            return None
        order = ">" if data.startswith(b"B") else "<"
        major, minor, *sizes = struct.unpack_from(f"{order}2x4H", data)
        layout = f"{_GREETING_BYTES}x" + "".join(f"{size}s{-size % 4}x" for size in sizes)
        if len(data) < struct.calcsize(layout):
            return None
        scheme, secret = struct.unpack_from(layout, data)
        del data[: struct.calcsize(layout)]
        return cls(order, (major, minor), scheme, secret)

    def encode(self) -> bytes:
        mark, sizes = b"B" if self.order == ">" else b"l", (len(self.scheme), len(self.secret))
        head = struct.pack(f"{self.order}cx4H2x", mark, *self.version, *sizes)
        return head + _padded(self.scheme) + _padded(self.secret)

    def refusal(self, why: str) -> bytes:
        """As an X server would answer it. The client prints the reason."""
        reason = f"{why}\n".encode()[:255]
        words = len(_padded(reason)) // 4
        head = struct.pack(f"{self.order}2B3H", _REFUSED, len(reason), *self.version, words)
        return head + _padded(reason)


class Screen:
    """The user's own X server, which DISPLAY names."""

    def __init__(self) -> None:
        self._name = os.environ.get("DISPLAY", "")
        if not self._name:
            raise PbsError(1, "DISPLAY not set", "-X needs an X server; log in with ssh -X")
        if not (match := _DISPLAY.fullmatch(self._name)):
            raise self._unusable("it is not HOST:NUMBER")
        self._host, self._number = "" if match[1] == "unix" else match[1], int(match[2])

    def check(self) -> None:
        try:
            with self.connect(_Greeting()) as server, server.makefile("rb") as reading:
                head = reading.read(8)
                if len(head) < 8:
                    raise self._unusable("the X server hung up")
                if head[0] == _REFUSED:
                    raise self._unusable(one_line(reading.read(head[1]).strip()))
        except OSError as error:
            raise self._unusable(describe_error(error)) from None

    def connect(self, greeting: _Greeting) -> socket.socket:
        """Greets it in the client's manner, but with the real cookie."""
        server = self._dial()
        try:
            secret = self._cookie(server)
            scheme = xauthority.COOKIE_SCHEME if secret else b""
            server.sendall(greeting._replace(scheme=scheme, secret=secret).encode())
        except OSError:
            server.close()
            raise
        return server

    def _dial(self) -> socket.socket:
        if self._host:
            address = (self._host, xauthority.FIRST_PORT + self._number)
            try:
                server = socket.create_connection(address, _CONNECT_WITHIN_S)
            except UnicodeError:
                raise OSError(0, "that is no host's name") from None
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return server
        path, server = f"/tmp/.X11-unix/X{self._number}", socket.socket(socket.AF_UNIX)
        server.settimeout(_CONNECT_WITHIN_S)
        # The file first: anyone may take an abstract name.
        if server.connect_ex(path) and (code := server.connect_ex(f"\0{path}")):
            server.close()
            raise OSError(code, os.strerror(code))
        return server

    def _cookie(self, server: socket.socket) -> bytes:
        """Empty if there is none, as for a server that admits its user anyway."""
        place = (xauthority.LOCAL, os.fsencode(host_name()))
        if self._host:
            peer = ipaddress.ip_address(server.getpeername()[0])
            family = xauthority.INTERNET if peer.version == 4 else xauthority.INTERNET6
            place = place if peer.is_loopback else (family, peer.packed)
        path = os.environ.get("XAUTHORITY") or os.path.expanduser("~/.Xauthority")
        with suppress(OSError), open(path, "rb") as file:
            for entry in xauthority.entries(read_all(file, 16 * MEGABYTE, path)):
                here = entry.family == xauthority.ANYWHERE or entry[:2] == place
                ours = entry.display in (b"", b"%d" % self._number)
                if here and ours and entry.scheme == xauthority.COOKIE_SCHEME:
                    return entry.secret
        return b""

    def _unusable(self, cause: str) -> PbsError:
        return PbsError(1, f"cannot open the display {one_line(self._name)}", cause)


class ScreenTunnels(tunnels.Tunnels):
    def __init__(self, tether: ResumableStream) -> None:
        super().__init__(tether)
        self._screen = Screen()
        self._made_up = b""

    def obey(self, number: int, kind: int, value: Any = None) -> None:
        if kind == tunnels.OPEN:
            self._open[number], self._made_up = tunnels.Tunnel(None), value
            if len(self._open) > 2 * tunnels.MOST_TUNNELS:
                self._close(number)
            return
        super().obey(number, kind, value)
        tunnel = self._open.get(number)
        greeting = _Greeting.take(tunnel.unwritten) if tunnel and not tunnel.socket else None
        if tunnel and greeting and (why_not := self._admit(tunnel, greeting)):
            self._send(number, tunnels.DATA, greeting.refusal(why_not))
            self._close(number)

    def _admit(self, tunnel: tunnels.Tunnel, greeting: _Greeting) -> str:
        """Returns why not."""
        knows_it = hmac.compare_digest(greeting.secret, self._made_up)
        if greeting.scheme != xauthority.COOKIE_SCHEME or not knows_it:
            return "qsub refused the connection: it lacks the job's cookie"
        try:
            tunnel.socket = self._screen.connect(greeting)
        except OSError as error:
            return f"qsub cannot reach its display: {describe_error(error)}"
        tunnel.socket.setblocking(False)
        return ""


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)

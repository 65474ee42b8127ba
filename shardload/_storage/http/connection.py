"""One connection to one address, on which every wait has a deadline."""

import contextlib
import errno
import http.client
import io
import os
import select
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from email.errors import MissingHeaderBodySeparatorDefect
from typing import Any, NamedTuple

from shardload._native import tls
from shardload._native.streams import Stream

# How far http.client may read past the end of the headers.
READ_AHEAD_BYTES = 8192
# Smaller pieces of a body are joined, which is cheaper than a packet for each.
_JOINED_BYTES, _SENT_BYTES = 32 << 10, 1 << 20


class Address(NamedTuple):
    family: int
    sockaddr: tuple[Any, ...]


class Endpoint(NamedTuple):
    scheme: str
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


DEFAULT_PORTS = {"http": 80, "https": 443}


class Connection:
    """Starts to connect when it is made. Waits raise TimeoutError once `deadline` has passed."""

    def __init__(self, address: Address) -> None:
        self.address, self.deadline = address, 0.0
        self.idle_since: float | None = None  # None until it has waited in a pool
        self._sock = socket.socket(address.family, socket.SOCK_STREAM)
        self.stream = Stream(self._sock)
        self._wake_bytes = 1
        self._has_ended = False
        self._early = b""  # the start of an answer that came while the body was being sent
        self.is_body_cut = False
        self._poller = select.poll()
        self._sock.setblocking(False)
        self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._error = self._sock.connect_ex(address.sockaddr)

    def allow(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds

    def finish_connecting(self) -> None:
        if self._error == errno.EINPROGRESS:
            self._wait(select.POLLOUT)
            self._error = self._sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if self._error:
            raise OSError(self._error, os.strerror(self._error))

    def start_tls(self, wrap: tls.Wrap, host: str) -> None:
        self.stream = wrap(self._sock, host)
        self.stream.handshake()
        while self.stream.blocked_on:
            self._wait(self.stream.blocked_on)
            self.stream.handshake()

    def request(
        self,
        method: str,
        origin: Endpoint,
        target: str,
        headers: Mapping[str, str],
        body: Sequence[memoryview] = (),
    ) -> http.client.HTTPResponse:
        """Returns once the headers of the answer have arrived."""
        patience_s = self.deadline - time.monotonic()
        # http.client writes and parses the messages, and takes this object for its socket.
        client = http.client.HTTPConnection(origin.host, origin.port)
        client.default_port, client.sock = DEFAULT_PORTS[origin.scheme], self
        client.request(method, target, headers=headers)
        if body:
            self.is_body_cut = not self._send_body(body, patience_s)
            self.allow(patience_s)
        response = http.client.HTTPResponse(self, method=method)  # type: ignore[arg-type]
        response.begin()
        # http.client takes either for the end of the headers, and drops the rest of them.
        if self._has_ended:
            raise OSError(errno.EPROTO, "the reply was cut inside its headers")
        if any(isinstance(d, MissingHeaderBodySeparatorDefect) for d in response.headers.defects):
            raise OSError(errno.EPROTO, "the reply has a malformed header")
        if self.is_body_cut and response.status < 300:
            raise OSError(errno.EPROTO, "the reply came before the end of the request")
        return response

    def sendall(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest := rest[self.stream.send(rest) :]:
            if self.stream.blocked_on:
                self._wait(self.stream.blocked_on)

    def _send_body(self, body: Sequence[memoryview], patience_s: float) -> bool:
        """False if the server answered or hung up first, as it may when it refuses."""
        for block in _blocks(body):
            while block:
                try:
                    block = block[self.stream.send(block) :]
                except OSError:
                    return False
                if blocked_on := self.stream.blocked_on:
                    self.allow(patience_s)
                    self._wait(blocked_on | select.POLLIN)
                    if self._is_answered():
                        return False
        return True

    def _is_answered(self) -> bool:
        """A socket can also be readable with TLS's own messages."""
        if not any(events & select.POLLIN for _, events in self._poller.poll(0)):
            return False
        first = bytearray(1)
        self._early = bytes(first[: self.stream.receive(memoryview(first))])
        return bool(self._early) or not self.stream.blocked_on

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(_Incoming(self), READ_AHEAD_BYTES)

    def receive_some(self, buffer: memoryview) -> int:
        if self._early:
            buffer[:1], self._early = self._early, b""
            return 1
        while not (count := self.stream.receive(buffer)) and self.stream.blocked_on:
            self._wait(self.stream.blocked_on)
        self._has_ended = not count
        return count

    def is_ready(self, event: int, nbytes: int = 1) -> bool:
        """Sleep until `nbytes` have arrived, or the peer closes, or the deadline passes."""
        if nbytes != self._wake_bytes:
            self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, nbytes)
            self._wake_bytes = nbytes
        self._poller.register(self._sock, event)
        # Past the deadline, bytes that are already here still count: the delay was ours.
        return bool(self._poller.poll(max(0.0, self.deadline - time.monotonic()) * 1000))

    def _wait(self, event: int) -> None:
        if not self.is_ready(event):
            raise TimeoutError(errno.ETIMEDOUT, "timed out")

    def interrupt(self) -> None:
        """From any thread, wake the one that is waiting."""
        with contextlib.suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.stream.close()


def _blocks(body: Sequence[memoryview]) -> Iterator[memoryview]:
    joined = bytearray()
    for view in body:
        is_small = len(view) < _JOINED_BYTES
        if is_small:
            joined += view
        if joined and (not is_small or len(joined) >= _SENT_BYTES):
            yield memoryview(joined)
            joined = bytearray()
        if not is_small:
            yield from (view[at : at + _SENT_BYTES] for at in range(0, len(view), _SENT_BYTES))
    yield memoryview(joined)


class _Incoming(io.RawIOBase):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._connection.receive_some(buffer)

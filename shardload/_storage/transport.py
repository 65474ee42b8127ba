"""Kept-alive HTTP connections whose bodies go from the socket straight into tensor memory."""

import base64
import contextlib
import functools
import http.client
import os
import select
import socket
import ssl
import threading
import time
import urllib.request
from collections import defaultdict
from collections.abc import Mapping
from urllib.parse import SplitResult, unquote, urlsplit

import certifi

from shardload._base.errors import ShardloadError
from shardload._storage.store import Body, Stalled, Transient

# A thread sleeps until this much has arrived. Waking for each packet, or each 16 KiB TLS record,
# makes the threads fight over the interpreter lock, which then sets the pace.
_WAKE_BYTES = 1 << 20
# TLS may already hold part of a record, so the last bytes of a body are not waited for in bulk.
_TAIL_BYTES = 32 << 10
_FAILURES = (OSError, http.client.HTTPException)

_Origin = tuple[str, str]


@functools.cache
def _tls_context(verify: bool | str) -> ssl.SSLContext:
    if isinstance(verify, str):
        place = "capath" if os.path.isdir(verify) else "cafile"
        return ssl.create_default_context(**{place: verify})  # type: ignore[arg-type]
    context = ssl.create_default_context()
    if verify:
        context.load_verify_locations(certifi.where())
    else:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _basic_auth(header: str, url: SplitResult) -> dict[str, str]:
    if url.username is None:
        return {}
    login = f"{unquote(url.username)}:{unquote(url.password or '')}"
    return {header: f"Basic {base64.b64encode(login.encode()).decode()}"}


class Transport:
    def __init__(self, verify: bool | str = True, proxies: Mapping[str, str] | None = None) -> None:
        self._verify, self._proxies = verify, proxies
        self._idle: dict[_Origin, list[http.client.HTTPConnection]] = defaultdict(list)
        self._routes: dict[_Origin, SplitResult | None] = {}
        self._busy: set[socket.socket] = set()
        self._lock = threading.Lock()

    def get(self, url: str, headers: Mapping[str, str], timeout_s: float) -> "Reply":
        parts = urlsplit(url)
        origin = parts.scheme, parts.netloc.rpartition("@")[2]
        headers = {"Accept-Encoding": "identity", **_basic_auth("Authorization", parts), **headers}
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        with self._lock:
            proxy = self._proxy(origin)
            idle = self._idle[origin]
            connection = idle.pop() if idle else self._connection(origin, proxy)
        if proxy and parts.scheme == "http":
            target = f"http://{origin[1]}{target}"
            headers |= _basic_auth("Proxy-Authorization", proxy)
        sock = None
        try:
            if connection.sock is None:
                connection.timeout = timeout_s
                connection.connect()
            sock = connection.sock
            sock.settimeout(timeout_s)
            with self._lock:
                self._busy.add(sock)
            connection.request("GET", target, headers=headers)
            return Reply(self, origin, connection, sock, connection.getresponse())
        except BaseException as error:
            self.release(origin, connection, sock, reusable=False)
            if isinstance(error, ssl.SSLCertVerificationError):
                raise ShardloadError(
                    f"the certificate of {origin[1]} is not trusted ({error.verify_message}). "
                    "Point SSL_CERT_FILE, or for S3 AWS_CA_BUNDLE, at its CA bundle."
                ) from None
            if isinstance(error, ValueError | http.client.InvalidURL):  # these quote their input
                raise ValueError(
                    "the URL or a header holds a character that HTTP forbids"
                ) from None
            if isinstance(error, _FAILURES):
                raise _trouble(origin[1], error) from None
            raise

    def _proxy(self, origin: _Origin) -> SplitResult | None:
        if origin not in self._routes:
            scheme, host = origin
            if self._proxies is not None:
                url = self._proxies.get(scheme)
            elif urllib.request.proxy_bypass(host):
                url = None
            else:
                url = urllib.request.getproxies().get(scheme)
            self._routes[origin] = urlsplit(url if "://" in url else f"//{url}") if url else None
        return self._routes[origin]

    def _connection(self, origin: _Origin, proxy: SplitResult | None) -> http.client.HTTPConnection:
        scheme, host = origin
        peer = proxy.netloc.rpartition("@")[2] if proxy else host
        if scheme == "http":
            return http.client.HTTPConnection(peer)
        connection = http.client.HTTPSConnection(peer, context=_tls_context(self._verify))
        if proxy:
            connection.set_tunnel(host, headers=_basic_auth("Proxy-Authorization", proxy))
        return connection

    def release(
        self,
        origin: _Origin,
        connection: http.client.HTTPConnection,
        sock: socket.socket | None,
        *,
        reusable: bool,
    ) -> None:
        with self._lock:
            self._busy.discard(sock)
            if reusable:
                self._idle[origin].append(connection)
            else:
                connection.close()

    def interrupt(self) -> None:
        with self._lock:
            for sock in self._busy:
                with contextlib.suppress(OSError):
                    # Not SSLSocket.shutdown, which drops the TLS state under the reading thread.
                    socket.socket.shutdown(sock, socket.SHUT_RDWR)

    def close(self) -> None:
        with self._lock:
            for connections in self._idle.values():
                while connections:
                    connections.pop().close()


def _trouble(where: str, error: BaseException) -> Transient:
    kind = Stalled if isinstance(error, TimeoutError) else Transient
    return kind(f"{where}: {getattr(error, 'strerror', None) or type(error).__name__}")


class Reply(Body):
    def __init__(
        self,
        transport: Transport,
        origin: _Origin,
        connection: http.client.HTTPConnection,
        sock: socket.socket,
        response: http.client.HTTPResponse,
    ) -> None:
        self._transport, self._origin, self._connection = transport, origin, connection
        self._sock, self._response = sock, response
        self.status, self.headers = response.status, response.headers
        self.position = 0
        self._left = response.length  # None if chunked, or ended by closing
        self._early: memoryview | None = None
        self._wake_bytes = 1

    def text(self) -> str:
        """The start of an error page."""
        try:
            body = self._response.read(8192)
        except _FAILURES:
            return ""
        self._left = self._response.length
        return body.decode(errors="replace")

    def fill(self, buffer: memoryview, patience_s: float) -> None:
        try:
            if self._left is None:
                while buffer:
                    buffer = self._advance(buffer, self._response.readinto(buffer))
            else:
                self._fill_from_socket(buffer, time.monotonic() + patience_s)
        except _FAILURES as error:
            raise _trouble("the connection failed", error) from None

    def _advance(self, buffer: memoryview, count: int) -> memoryview:
        if not count:
            raise Transient("the connection closed in the middle of a reply")
        self.position += count
        if self._left is not None:
            self._left -= count
        return buffer[count:]

    def _fill_from_socket(self, buffer: memoryview, deadline: float) -> None:
        if self._early is None:
            # http.client read a little past the headers. After this its buffer is empty.
            self._early = memoryview(self._response.read1(256 << 10))
            if not self._response.isclosed():
                self._sock.setblocking(False)
        if self._early:
            count = min(len(buffer), len(self._early))
            buffer[:count], self._early = self._early[:count], self._early[count:]
            buffer = self._advance(buffer, count)
        sock, in_time = self._sock, True
        # TLS yields one record a call, so SSLSocket's two Python wrappers cost a tenth of a load.
        decrypt = sock._sslobj.read if isinstance(sock, ssl.SSLSocket) else None  # type: ignore[attr-defined]
        while size := len(buffer):
            done = 0
            try:
                if decrypt:
                    while done < size and (count := decrypt(size - done, buffer[done:])):
                        done += count
                else:
                    while done < size and (count := sock.recv_into(buffer[done:])):
                        done += count
            except (BlockingIOError, ssl.SSLWantReadError):
                if done:
                    buffer = self._advance(buffer, done)
                if not in_time:  # only now, so that a slow link keeps what it did deliver
                    raise Stalled("the reply stalled") from None
                in_time = self._wait(len(buffer), deadline)
            else:
                buffer = self._advance(buffer, done)

    def _wait(self, wanted: int, deadline: float) -> bool:
        self._wake_at(max(1, min(_WAKE_BYTES, wanted, (self._left or 0) - _TAIL_BYTES)))
        poller = select.poll()
        poller.register(self._sock, select.POLLIN)
        # Past the deadline, bytes that are already here still count: the delay was ours.
        return bool(poller.poll(max(0.0, deadline - time.monotonic()) * 1000))

    def _wake_at(self, nbytes: int) -> None:
        if nbytes != self._wake_bytes:
            self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, nbytes)
            self._wake_bytes = nbytes

    def close(self) -> None:
        reusable = self._left == 0 and not self._response.will_close
        if reusable:
            self._wake_at(1)
        self._response.close()
        self._transport.release(self._origin, self._connection, self._sock, reusable=reusable)

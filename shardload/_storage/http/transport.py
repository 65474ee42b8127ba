"""HTTP requests whose bodies go straight between the socket and tensor memory."""

import base64
import encodings.idna  # noqa: F401 - or the first request would wait for this import
import http.client
import ssl
import threading
import urllib.request
from collections.abc import Mapping, Sequence
from urllib.parse import SplitResult, unquote, urlsplit

from shardload._base.errors import ShardloadError
from shardload._base.text import printable
from shardload._storage.http.connection import DEFAULT_PORTS, READ_AHEAD_BYTES, Connection, Endpoint
from shardload._storage.http.pool import NETWORK_ERRORS, Pool, Proxy
from shardload._storage.store import Body, Stalled, Transient

# A thread sleeps until this much has arrived. Waking for each packet makes the threads fight over
# the interpreter lock, which then sets the pace.
_WAKE_BYTES = 1 << 20
# TLS may already hold part of a record, so the last bytes of a body are not waited for in bulk.
_TAIL_BYTES = 32 << 10


def _basic_auth(header: str, url: SplitResult) -> dict[str, str]:
    if url.username is None:
        return {}
    login = f"{unquote(url.username)}:{unquote(url.password or '')}"
    return {header: f"Basic {base64.b64encode(login.encode()).decode()}"}


def endpoint_of(url: SplitResult) -> Endpoint:
    """Raises ValueError if the host or the port is malformed."""
    if not url.hostname or not url.hostname.encode("idna"):
        raise ValueError("no host")
    return Endpoint(url.scheme, url.hostname, url.port or DEFAULT_PORTS.get(url.scheme, 80))


class Transport:
    def __init__(self, verify: bool | str = True, proxies: Mapping[str, str] | None = None) -> None:
        self._verify, self._proxies = verify, proxies
        self._pools: dict[Endpoint, Pool] = {}
        self._last_to_serve: Pool | None = None
        self._is_interrupted = False
        self._lock = threading.Lock()

    def get(self, url: str, headers: Mapping[str, str], timeout_s: float) -> "Reply":
        return self.request("GET", url, headers, timeout_s)

    def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        timeout_s: float,
        body: Sequence[memoryview] = (),
    ) -> "Reply":
        """It may be sent twice. A body may take any time, but not `timeout_s` with no progress."""
        parts = urlsplit(url)
        if method in ("PUT", "POST"):
            headers = {**headers, "Content-Length": str(sum(map(len, body)))}
        headers = {"Accept-Encoding": "identity", **_basic_auth("Authorization", parts), **headers}
        host = parts.netloc.rpartition("@")[2]
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        try:
            pool = self._pool(endpoint_of(parts), host)
            if pool.proxy and parts.scheme == "http":
                target, headers = f"http://{host}{target}", {**headers, **pool.proxy.headers}
            reply = None
            while reply is None:
                connection = pool.take_idle() or pool.open(timeout_s)
                reply = _ask(pool, connection, method, target, headers, body, timeout_s)
        except ssl.SSLCertVerificationError as error:
            raise ShardloadError(
                f"the certificate of {host} is not trusted ({error.verify_message}). "
                "Point SSL_CERT_FILE, or for S3 AWS_CA_BUNDLE, at its CA bundle."
            ) from None
        except (ValueError, http.client.InvalidURL):  # these quote their input
            raise ValueError(
                "the URL, the proxy or a header is malformed, or has a character that HTTP forbids"
            ) from None
        except NETWORK_ERRORS as error:
            raise _trouble(host, error) from None
        if reply.status < 300:
            self._last_to_serve = pool
        return reply

    def _pool(self, origin: Endpoint, host: str) -> Pool:
        with self._lock:
            if origin not in self._pools:
                self._pools[origin] = Pool(origin, self._proxy(origin.scheme, host), self._verify)
                if self._is_interrupted:
                    self._pools[origin].interrupt()
            return self._pools[origin]

    def _proxy(self, scheme: str, host: str) -> Proxy | None:
        if self._proxies is not None:
            url = self._proxies.get(scheme)
        elif urllib.request.proxy_bypass(host):
            url = None
        else:
            url = urllib.request.getproxies().get(scheme)
        if not url:
            return None
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme != "http":  # it would be sent its password, and the request, in the clear
            raise ShardloadError(
                f"the proxy for {host} is a {printable(parts.scheme)}:// one, and only http:// "
                "proxies are supported (HTTPS goes through them encrypted). Name such a proxy in "
                f"{scheme.upper()}_PROXY or the options, or list the host in NO_PROXY."
            )
        return Proxy(endpoint_of(parts), _basic_auth("Proxy-Authorization", parts))

    @property
    def is_encrypted(self) -> bool:
        return self._last_to_serve is not None and self._last_to_serve.origin.scheme == "https"

    def warm_up(self, connections: int) -> None:
        """Open this many in the background, to the host that last served something."""
        if self._last_to_serve:
            self._last_to_serve.warm_up(connections)

    def interrupt(self) -> None:
        """End every wait, now and from now on."""
        with self._lock:
            self._is_interrupted = True
            for pool in self._pools.values():
                pool.interrupt()

    def close(self) -> None:
        with self._lock:
            pools, self._pools, self._last_to_serve = self._pools, {}, None
        for pool in pools.values():
            pool.close()


def _ask(
    pool: Pool,
    connection: Connection,
    method: str,
    target: str,
    headers: Mapping[str, str],
    body: Sequence[memoryview],
    timeout_s: float,
) -> "Reply | None":
    """None if the server had closed the connection while it was idle, which is nobody's fault."""
    was_idle = connection.idle_since is not None
    connection.allow(timeout_s)
    try:
        response = connection.request(method, pool.origin, target, headers, body)
    except BaseException as error:
        had_closed = was_idle and isinstance(error, ConnectionError | ssl.SSLError)
        pool.discard(connection, has_failed=isinstance(error, NETWORK_ERRORS) and not had_closed)
        if had_closed:
            return None
        raise
    if was_idle and response.status == 408 and response.will_close:  # how some servers say goodbye
        pool.discard(connection, has_failed=False)
        return None
    return Reply(pool, connection, response, timeout_s)


def _trouble(where: str, error: BaseException) -> Transient:
    kind = Stalled if isinstance(error, TimeoutError) else Transient
    return kind(f"{where}: {getattr(error, 'strerror', None) or type(error).__name__}")


class Reply(Body):
    def __init__(
        self,
        pool: Pool,
        connection: Connection,
        response: http.client.HTTPResponse,
        timeout_s: float,
    ) -> None:
        self._pool, self._connection, self._response = pool, connection, response
        self.status, self.headers = response.status, response.headers
        self.position = 0
        self._timeout_s = timeout_s
        self._left = response.length  # None if chunked, or ended by closing
        self._early: memoryview | None = None
        self._has_failed, self._is_closed = response.status >= 500, False

    def text(self, most_bytes: int = 8192) -> str:
        """The start of an error page, or of another short answer."""
        self._connection.allow(self._timeout_s)
        try:
            body = self._response.read(most_bytes)
        except NETWORK_ERRORS:
            return ""
        self._left = self._response.length
        return body.decode(errors="replace")

    def fill(self, buffer: memoryview, patience_s: float) -> None:
        try:
            if self._left is None:
                self._connection.allow(max(patience_s, self._timeout_s))
                while buffer:
                    buffer = self._advance(buffer, self._response.readinto(buffer))
            elif len(buffer) > self._left:  # the rest would be no part of this reply
                raise Transient("the reply is shorter than the range asked for")
            else:
                self._fill_from_stream(self._fill_from_early(buffer), patience_s)
        except (Transient, *NETWORK_ERRORS) as error:
            self._has_failed = True
            if isinstance(error, Transient):
                raise
            raise _trouble("the connection failed", error) from None

    def _advance(self, buffer: memoryview, count: int) -> memoryview:
        if not count:
            raise Transient("the connection closed in the middle of a reply")
        self.position += count
        if self._left is not None:
            self._left -= count
        return buffer[count:]

    def _fill_from_early(self, buffer: memoryview) -> memoryview:
        if self._early is None:
            # http.client read a little past the headers. After this its buffer is empty.
            self._connection.allow(self._timeout_s)
            self._early = memoryview(self._response.read1(READ_AHEAD_BYTES))
        if count := min(len(buffer), len(self._early)):
            buffer[:count], self._early = self._early[:count], self._early[count:]
            return self._advance(buffer, count)
        return buffer

    def _fill_from_stream(self, buffer: memoryview, patience_s: float) -> None:
        connection, stream, in_time = self._connection, self._connection.stream, True
        connection.allow(patience_s)
        while buffer:
            if (count := stream.receive(buffer)) or not stream.blocked_on:
                buffer = self._advance(buffer, count)
            if buffer and stream.blocked_on:
                if not in_time:  # only now, so that a slow link keeps what it did deliver
                    raise Stalled("the reply stalled")
                wanted = min(_WAKE_BYTES, len(buffer), (self._left or 0) - _TAIL_BYTES)
                in_time = connection.is_ready(stream.blocked_on, max(1, wanted))

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._response.close()
        is_reusable = self._left == 0 and not self._response.will_close
        is_reusable = is_reusable and not self._connection.is_body_cut
        release = self._pool.give_back if is_reusable else self._pool.discard
        release(self._connection, has_failed=self._has_failed)

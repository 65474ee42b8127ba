"""The kept-alive connections to one origin, spread over its addresses."""

import errno
import functools
import http.client
import threading
import time
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from shardload._base.errors import ShardloadError
from shardload._base.threads import ThreadPool
from shardload._native import tls
from shardload._storage.http.addresses import Addresses
from shardload._storage.http.connection import Address, Connection, Endpoint

NETWORK_ERRORS = (OSError, http.client.HTTPException)
# Enough to open all connections in the few round trips that a manifest takes.
_WARMING_THREADS = 8
_WARMING_TIMEOUT_S = 2.0
# A NAT forgets a quiet connection without telling either end, and a request on it then stalls.
_LONGEST_IDLE_S = 30.0


class Proxy(NamedTuple):
    endpoint: Endpoint
    headers: Mapping[str, str]


class Pool:
    """Nothing under the lock lets go of the interpreter's, or all threads would wait in line."""

    def __init__(self, origin: Endpoint, proxy: Proxy | None, verify: bool | str) -> None:
        self.origin, self.proxy = origin, proxy
        self._wrap_in_tls = tls.wrapper(verify) if origin.scheme == "https" else None
        peer = proxy.endpoint if proxy else origin
        self._addresses = Addresses(peer.host, peer.port)
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()
        self._warmers: ThreadPool | None = None
        self._is_interrupted = False
        self._lock = threading.Lock()

    def take_idle(self) -> Connection | None:
        while connection := self._take_any_idle():
            if time.monotonic() - (connection.idle_since or 0.0) < _LONGEST_IDLE_S:
                return connection
            self.discard(connection, has_failed=False)
        return None

    def _take_any_idle(self) -> Connection | None:
        with self._lock:
            usable = [c for c in reversed(self._idle) if not self._addresses.is_avoided(c.address)]
            if not usable or self._is_interrupted:
                return None
            in_use = Counter(connection.address for connection in self._busy)
            connection = min(usable, key=lambda c: in_use[c.address])
            self._idle.remove(connection)
            self._busy.add(connection)
            return connection

    def open(self, timeout_s: float) -> Connection:
        """A new connection. If an address does not answer, the others are tried."""
        self._addresses.refresh()
        tried: set[Address] = set()
        failure: Exception = InterruptedError(errno.EINTR, "interrupted")
        while address := self._reserve(tried):
            tried.add(address)
            connection = None
            try:
                connection = Connection(address)
                self._establish(connection, timeout_s)
                return connection
            except BaseException as error:
                self._forget(address, connection, has_failed=True)
                if not isinstance(error, NETWORK_ERRORS):
                    raise
                failure = error
        raise failure

    def _reserve(self, tried: set[Address]) -> Address | None:
        with self._lock:
            if self._is_interrupted or not (address := self._addresses.best(tried)):
                return None
            self._addresses.connections[address] += 1
            return address

    def _establish(self, connection: Connection, timeout_s: float) -> None:
        with self._lock:
            self._busy.add(connection)
            if self._is_interrupted:
                raise InterruptedError(errno.EINTR, "interrupted")
        connection.allow(timeout_s)
        connection.finish_connecting()
        if self._wrap_in_tls:
            if self.proxy:
                connection.allow(timeout_s)
                self._tunnel(connection, self.proxy)
            connection.allow(timeout_s)
            connection.start_tls(self._wrap_in_tls, self.origin.host)

    def _tunnel(self, connection: Connection, proxy: Proxy) -> None:
        target = str(self.origin._replace(host=self.origin.host.encode("idna").decode()))
        headers = {**proxy.headers, "Host": target}
        with connection.request("CONNECT", self.origin, target, headers) as answer:
            cause = f"the proxy {proxy.endpoint} answered HTTP {answer.status}"
        if answer.status >= 500 or answer.status in (408, 429):
            raise ConnectionError(errno.ECONNREFUSED, cause)
        if answer.status >= 300:
            raise ShardloadError(
                f"{cause} when asked for {self.origin}. Check the proxy's login and rules, or "
                "list the host in NO_PROXY."
            )

    def give_back(self, connection: Connection, *, has_failed: bool) -> None:
        """Keep a connection on which a whole answer has been read."""
        with self._lock:
            addresses = self._addresses
            (addresses.note_failure if has_failed else addresses.note_success)(connection.address)
        self._keep(connection)

    def _keep(self, connection: Connection) -> None:
        with self._lock:
            self._busy.remove(connection)
            connection.idle_since = time.monotonic()
            self._idle.append(connection)

    def discard(self, connection: Connection, *, has_failed: bool) -> None:
        self._forget(connection.address, connection, has_failed=has_failed)

    def _forget(self, address: Address, connection: Connection | None, *, has_failed: bool) -> None:
        with self._lock:
            if has_failed:
                self._addresses.note_failure(address)
            self._addresses.connections[address] -= 1
            self._busy.discard(connection)
        if connection:
            connection.close()

    def warm_up(self, count: int) -> None:
        """Open connections in the background, until there are `count`."""
        if self._warmers is None:
            self._warmers = ThreadPool(_WARMING_THREADS, "shardload-connect")
        for _ in range(count):
            self._warmers.submit(functools.partial(self._open_spare, count))

    def _open_spare(self, count: int) -> None:
        """A failure stays in its future. A read will meet it too, and say what is wrong."""
        with self._lock:
            is_wanted = self._addresses.connections.total() < count
        if is_wanted:
            self._keep(self.open(_WARMING_TIMEOUT_S))

    def interrupt(self) -> None:
        """End every wait, now and from now on."""
        with self._lock:
            self._is_interrupted = True
            for connection in self._busy:
                connection.interrupt()

    def close(self) -> None:
        self.interrupt()
        if self._warmers:
            self._warmers.close()
        with self._lock:
            idle, self._idle = self._idle, []
        for connection in idle:
            connection.close()

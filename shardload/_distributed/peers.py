"""Questions from any rank to any other, over connections that are made when they are needed.

Unlike a process group, it connects no pair in advance, and any thread may use it at any time.
"""

import contextlib
import hmac
import os
import pickle
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any

from shardload._base.errors import WorldError
from shardload._distributed import links
from shardload._distributed.channel import Channel

_LENGTH = struct.Struct("<Q")
_CONNECT_S = 10.0
# Covers a node's ranks and more. Each idle connection costs its other end a thread.
_MOST_IDLE = 32


class Connection:
    """A lost peer is an OSError, and a message that fails its CRC is `Garbled`."""

    def __init__(self, link: socket.socket) -> None:
        self.link = link

    def send(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.link.sendall(links.sealed(_LENGTH.pack(len(data))) + links.sealed(data))

    def receive(self) -> Any:
        [nbytes] = _LENGTH.unpack(self._unsealed(_LENGTH.size))
        return pickle.loads(self._unsealed(nbytes))

    def _unsealed(self, nbytes: int) -> bytearray:
        self.receive_bytes(data := bytearray(links.sealed_size(nbytes)))
        return links.unsealed(data)

    def send_bytes(self, data: memoryview) -> None:
        """As they are. Their CRC is the caller's to send."""
        self.link.sendall(data)

    def receive_bytes(self, into: memoryview | bytearray) -> None:
        rest = memoryview(into)
        while rest:
            if not (count := self.link.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise ConnectionError("the connection was closed")
            rest = rest[count:]


class Peers:
    """Every rank makes one, calls `meet`, and closes it once no rank has a question left.

    `answer` runs on a thread for each connection. No wait has a limit, since a dead rank is
    noticed by the channel, and `close` ends them all.
    """

    def __init__(self, answer: Callable[[Any, Connection], None]) -> None:
        self._answer, self._token = answer, os.urandom(16)
        self._addresses: list[tuple[str, int, bytes]] = []
        self._open: set[socket.socket] = set()
        self._idle: list[tuple[int, Connection]] = []
        self._threads: set[threading.Thread] = set()
        self._lock, self._is_closed = threading.Lock(), False

    def meet(self, channel: Channel) -> None:
        if channel.size == 1:
            return
        self._rank = channel.rank
        try:
            host = links.own_address()
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            server = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
        except (OSError, ValueError) as error:
            raise _unreachable(f"rank {self._rank} has no address to listen on", error) from None
        self._serve(server, self._accept)
        self._addresses = channel.all_gather((host, server.getsockname()[1], self._token))

    @contextlib.contextmanager
    def asking(self, rank: int, question: object) -> Iterator[Connection]:
        """The caller reads all of the answer, or raises."""
        connection = self._take_idle(rank) or self._connect(rank)
        try:
            connection.send(question)
            yield connection
        except BaseException:
            self._drop(connection.link)
            raise
        with self._lock:
            self._idle.append((rank, connection))
            oldest = self._idle.pop(0)[1] if len(self._idle) > _MOST_IDLE else None
        if oldest:
            self._drop(oldest.link)

    def lost(self, rank: int, error: object) -> WorldError:
        return _unreachable(f"rank {self._rank} cannot reach rank {rank}", error)

    def _take_idle(self, rank: int) -> Connection | None:
        with self._lock:
            at = next((at for at, (peer, _) in enumerate(self._idle) if peer == rank), None)
            return None if at is None else self._idle.pop(at)[1]

    def _connect(self, rank: int) -> Connection:
        host, port, token = self._addresses[rank]
        link = socket.create_connection((host, port), _CONNECT_S)
        self._keep(link)
        link.settimeout(None)
        links.tune(link)
        link.sendall(token)
        return Connection(link)

    def _keep(self, link: socket.socket) -> None:
        with self._lock:
            if self._is_closed:
                link.close()
                raise ConnectionError("the connection was closed")
            self._open.add(link)

    def _drop(self, link: socket.socket) -> None:
        with self._lock:
            self._open.discard(link)
            _hang_up(link)  # a forked child may hold a copy
            link.close()

    def _serve(self, link: socket.socket, serve: Callable[[socket.socket], None]) -> None:
        def run() -> None:
            try:
                with contextlib.suppress(OSError, links.Garbled):  # the other end tries again
                    serve(link)
            finally:
                self._drop(link)
                self._threads.discard(thread)

        self._keep(link)
        thread = threading.Thread(target=run, name="shardload-peer", daemon=True)
        with self._lock:
            self._threads.add(thread)
            thread.start()

    def _accept(self, server: socket.socket) -> None:
        server.settimeout(1.0)  # not every system wakes it when the socket is shut down
        while not self._is_closed:
            with contextlib.suppress(TimeoutError, ConnectionAbortedError):
                self._serve(server.accept()[0], self._answer_all)

    def _answer_all(self, link: socket.socket) -> None:
        link.settimeout(_CONNECT_S)
        connection = Connection(link)
        connection.receive_bytes(shown := bytearray(len(self._token)))
        link.settimeout(None)
        links.tune(link)
        while hmac.compare_digest(shown, self._token):
            self._answer(connection.receive(), connection)

    def close(self) -> None:
        """End every wait on a connection, and wait for the answers in progress."""
        with self._lock:
            self._is_closed = True
            for link in self._open:
                _hang_up(link)
            idle, self._idle = self._idle, []
        for _, connection in idle:
            self._drop(connection.link)
        while self._threads:
            with self._lock:
                threads = self._threads.copy()
            for thread in threads:
                if thread.ident:
                    thread.join()
                self._threads.discard(thread)


def _hang_up(link: socket.socket) -> None:
    with contextlib.suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)


def _unreachable(what: str, error: object) -> WorldError:
    return WorldError(
        f"{what} ({error}). If no rank has died, set GLOO_SOCKET_IFNAME "
        "to a network interface on which the ranks reach each other by TCP."
    )

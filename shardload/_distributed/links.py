"""Our own path between ranks, for control messages. Each rank knows only log2(N) others each way.

Not a gloo group, which connects every pair, and whose waits can be ended only by breaking it.
"""

import contextlib
import datetime
import hmac
import ipaddress
import logging
import os
import select
import socket
import struct
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, Protocol

import numpy
import psutil
from zlib_ng import zlib_ng

from shardload._base.config import MIB
from shardload._distributed.channel import Array

log = logging.getLogger("shardload")

# A listener's address, its port, and the token that a peer must show.
_ADDRESS, _HELLO = struct.Struct("<16sQ16s"), struct.Struct("<16sQ")
_LENGTH, _CRC = struct.Struct("<Q"), struct.Struct("<L")
# With these, a node that loses power is noticed in about a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
# A rank that missed the word to enter a collective would leave the others waiting in it.
LONGEST_SENT_TWICE = 256
_LARGEST_VALUE = 4 * MIB  # a TCPStore refuses 8 MiB


class Garbled(Exception):
    """A message does not match its CRC."""


class Links(Protocol):
    """Messages to and from `neighbours`, in order. A lost peer is an OSError or a RuntimeError."""

    timeout_s: float
    outlive_sender: bool  # a message that was sent arrives even if its sender then exits

    def send(self, peer: int, message: bytes | bytearray) -> None: ...

    def receive(self, peer: int) -> bytearray: ...

    def hang_up(self) -> None:
        """From any thread: end every wait, here and on the neighbours."""

    def is_hung_up(self) -> bool:
        """Whether a neighbour, or this rank, is known to have hung up or died. Does not wait."""

    def close(self) -> None:
        """Let go without a word, as a forked child must."""


def strides(size: int) -> list[int]:
    """The distances between ranks that are linked."""
    return [1 << bit for bit in range((size - 1).bit_length())]


def neighbours(rank: int, size: int) -> set[int]:
    return {(rank + sign * stride) % size for stride in strides(size) for sign in (1, -1)}


def connect(
    rank: int,
    size: int,
    add_up: Callable[[Array], Array],
    host: str | None,
    find_store: Callable[[], Any],
    patience_s: float,
) -> Links:
    """Every rank calls it. `add_up` sums int64s over all of them, and is not used afterwards."""
    token, table = os.urandom(16), numpy.zeros((size, _ADDRESS.size // 8), numpy.int64)
    links = SocketLinks()
    with contextlib.ExitStack() as listening, contextlib.ExitStack() as unless_used:
        unless_used.callback(links.close)
        server = None
        with contextlib.suppress(OSError, ValueError):  # the others then cannot reach this rank
            server = listening.enter_context(_listen(host or own_address(), size))
            table[rank] = numpy.frombuffer(_address_of(server, token), numpy.int64)
        table, is_cut_off = add_up(table), True
        with contextlib.suppress(OSError, OverflowError):
            if server:
                links.open(rank, table, server, token, time.monotonic() + patience_s)
                is_cut_off = False
        # Each number travels with its negative, so that a flipped bit shows.
        ballot = numpy.array([is_cut_off, int.from_bytes(token[:4]), 1], numpy.int64)
        sums, negatives = add_up(numpy.stack((ballot, -ballot)))
        if (sums + negatives).any():
            raise Garbled
        if sums[2] != size:  # as in torch's "fake" backend
            raise ConnectionError(f"only {sums[2]} of {size} ranks took part in a collective")
        if not sums[0]:
            unless_used.pop_all()
            return links
    log.info("%d ranks cannot reach another by TCP; control goes through the store", sums[0])
    return StoreLinks(find_store(), f"shardload/{sums[1]}", rank)


class SocketLinks:
    outlive_sender = True

    def __init__(self) -> None:
        self.timeout_s = 0.0
        self._sockets: dict[int, socket.socket] = {}

    def open(
        self, rank: int, table: Array, server: socket.socket, token: bytes, deadline: float
    ) -> None:
        """Call the neighbours of lower rank, and take the calls of the others."""

        def time_left() -> float:
            return max(0.001, deadline - time.monotonic())

        peers = neighbours(rank, len(table))
        for peer in sorted(peer for peer in peers if peer < rank):
            packed, port, theirs = _ADDRESS.unpack(table[peer].tobytes())
            address = ipaddress.IPv6Address(packed)
            where = str(address.ipv4_mapped or address), port
            self._sockets[peer] = socket.create_connection(where, time_left())
            self._sockets[peer].sendall(_HELLO.pack(theirs, rank))
        while awaited := peers - self._sockets.keys():
            server.settimeout(time_left())
            with server.accept()[0] as caller:
                caller.settimeout(time_left())
                shown, peer = _HELLO.unpack(_receive_exactly(caller, _HELLO.size))
                if hmac.compare_digest(shown, token) and peer in awaited:
                    self._sockets[peer] = caller.dup()
        for link in self._sockets.values():
            tune(link)

    def send(self, peer: int, message: bytes | bytearray) -> None:
        self._link(peer).sendall(sealed(_LENGTH.pack(len(message))) + sealed(message))

    def receive(self, peer: int) -> bytearray:
        link = self._link(peer)
        [nbytes] = _LENGTH.unpack(unsealed(_receive_exactly(link, sealed_size(_LENGTH.size))))
        return unsealed(_receive_exactly(link, sealed_size(nbytes)))

    def _link(self, peer: int) -> socket.socket:
        if (link := self._sockets[peer]).gettimeout() != self.timeout_s:
            link.settimeout(self.timeout_s)
        return link

    def hang_up(self) -> None:
        for link in self._sockets.values():
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def is_hung_up(self) -> bool:
        poll = select.poll()
        for link in self._sockets.values():
            poll.register(link, getattr(select, "POLLRDHUP", select.POLLHUP))
        return bool(poll.poll(0))

    def close(self) -> None:
        for link in self._sockets.values():
            link.close()


class StoreLinks:
    """For ranks that can reach only the group's store. A dead one is noticed by `timeout_s`."""

    outlive_sender = False  # the store may be in rank 0's process

    def __init__(self, store: Any, prefix: str, rank: int) -> None:
        self.timeout_s = 0.0
        self._store, self._prefix, self._rank = store, prefix, rank
        self._counts: Counter[tuple[int, int]] = Counter()

    def _key(self, sender: int, receiver: int) -> str:
        return f"{self._prefix}/{sender}/{receiver}/{self._counts[sender, receiver]}"

    def send(self, peer: int, message: bytes | bytearray) -> None:
        # A value that is not full is the last.
        for at in range(0, len(message) + 1, _LARGEST_VALUE):
            self._store.set(self._key(self._rank, peer), sealed(message[at : at + _LARGEST_VALUE]))
            self._counts[self._rank, peer] += 1

    def receive(self, peer: int) -> bytearray:
        message = bytearray()
        while True:
            key = self._key(peer, self._rank)
            self._store.wait([key], datetime.timedelta(seconds=self.timeout_s))
            if not (value := self._store.get(key)):
                raise ConnectionError(f"rank {peer} hung up")
            self._store.delete_key(key)
            self._counts[peer, self._rank] += 1
            message += (part := unsealed(bytearray(value)))
            if len(part) < _LARGEST_VALUE:
                return message

    def hang_up(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store may have gone with rank 0
            for peer in {end for ends in self._counts for end in ends} - {self._rank}:
                self._store.set(self._key(self._rank, peer), b"")

    def is_hung_up(self) -> bool:
        return False

    def close(self) -> None:
        pass


def tune(link: socket.socket) -> None:
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in _KEEPALIVE.keys() & vars(socket).keys():
        link.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), _KEEPALIVE[option])


def sealed_size(nbytes: int) -> int:
    return (nbytes + _CRC.size) * (2 if nbytes <= LONGEST_SENT_TWICE else 1)


def sealed(data: bytes | bytearray) -> bytes:
    copy = data, _CRC.pack(zlib_ng.crc32(data))
    return b"".join(copy * (2 if len(data) <= LONGEST_SENT_TWICE else 1))


def unsealed(data: bytearray) -> bytearray:
    half = len(data) // 2
    halves = [data[:half], data[half:]] if half <= LONGEST_SENT_TWICE + _CRC.size else []
    for copy in (*halves, data):
        sent = copy[-_CRC.size :]
        del copy[-_CRC.size :]
        if sent == _CRC.pack(zlib_ng.crc32(copy)):
            return copy
    raise Garbled


def _receive_exactly(link: socket.socket, nbytes: int) -> bytearray:
    data, done = bytearray(nbytes), 0
    while done < nbytes:
        if not (count := link.recv_into(memoryview(data)[done:])):
            raise ConnectionError("the connection was closed")
        done += count
    return data


def own_address() -> str:
    """That of gloo's interface if one is named, or else the one that leads to the group's host."""
    if named := os.environ.get("GLOO_SOCKET_IFNAME"):
        found = psutil.net_if_addrs().get(named.partition(",")[0], [])
        return min(a for a in found if a.family in (socket.AF_INET, socket.AF_INET6)).address
    host = os.environ.get("MASTER_ADDR") or socket.gethostname()
    family, kind, *_, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # picks a route, and sends nothing
        return probe.getsockname()[0]


def _listen(host: str, size: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, 0), family=family, backlog=len(neighbours(0, size)))


def _address_of(server: socket.socket, token: bytes) -> bytes:
    host, port = server.getsockname()[:2]
    address = ipaddress.IPv6Address(host if ":" in host else f"::ffff:{host}")
    return _ADDRESS.pack(address.packed, port, token)

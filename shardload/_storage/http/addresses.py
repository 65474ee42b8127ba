"""Which of a name's addresses the next connection should go to. S3 limits each address."""

import math
import random
import socket
import threading
import time
from collections import Counter

from shardload._storage.http.connection import Address

# S3's records live this long, and each answer names other servers.
_RESOLVED_S = 5.0
# An address that failed is left alone this long, unless another request to it then succeeds.
_AVOIDED_S = 60.0


class Addresses:
    """Only `refresh` may be called without the pool's lock."""

    def __init__(self, host: str, port: int) -> None:
        self._name = host, port
        self._known: list[Address] = []
        self._resolved_at = -math.inf
        self._resolving = threading.Lock()
        self._failed_at: dict[Address, float] = {}
        # IPv4 and IPv6 lead to the same servers, and many networks route only one of them.
        self._family: int | None = None
        self._has_worked = False
        self.connections: Counter[Address] = Counter()

    def refresh(self) -> None:
        if not self._resolving.acquire(blocking=not self._known):
            return
        try:
            if time.monotonic() - self._resolved_at > _RESOLVED_S:
                found = socket.getaddrinfo(*self._name, type=socket.SOCK_STREAM)
                known = list({Address(family, sockaddr) for family, *_, sockaddr in found})
                random.Random().shuffle(known)  # or every rank would start on the same one
                self._family = self._family or found[0][0]
                self._known, self._resolved_at = known, time.monotonic()
        except OSError:
            if not self._known:
                raise
            self._resolved_at = time.monotonic()  # the last answer is better than none
        finally:
            self._resolving.release()

    def best(self, tried: set[Address]) -> Address | None:
        def cost(address: Address) -> tuple[bool, bool, int, float]:
            failed_at = self._failed_at.get(address, -math.inf)
            other_family = address.family != self._family
            return other_family, self._has_failed(address), self.connections[address], failed_at

        return min((a for a in self._known if a not in tried), key=cost, default=None)

    def is_avoided(self, address: Address) -> bool:
        """Whether it has failed, while another has not."""
        others = (a for a in self._known if a.family == self._family)
        return self._has_failed(address) and not all(map(self._has_failed, others))

    def _has_failed(self, address: Address) -> bool:
        return time.monotonic() - self._failed_at.get(address, -math.inf) < _AVOIDED_S

    def note_success(self, address: Address) -> None:
        self._failed_at.pop(address, None)
        if not self._has_worked:
            self._family, self._has_worked = address.family, True

    def note_failure(self, address: Address) -> None:
        self._failed_at[address] = time.monotonic()
        if not self._has_worked:
            others = (a.family for a in self._known if a.family != address.family)
            self._family = next(others, self._family)

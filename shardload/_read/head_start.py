"""While the manifest is read: starts threads, connections and disk reads, and faults in memory."""

import contextlib
import functools
import itertools
import secrets
import threading
import time
from collections.abc import Callable

from shardload._base.config import MIB, Config
from shardload._base.threads import ThreadPool, join
from shardload._distributed.devices import CPU
from shardload._distributed.node import this_node
from shardload._memory.allocator import free_bytes
from shardload._native.arena import Arena
from shardload._planning import tuning
from shardload._storage.backends.presence import LOAD_IDS
from shardload._storage.cache.source import CachingSource
from shardload._storage.location import Location
from shardload._types.manifest import File

# Smaller files are read before a head start would pay.
_LEAST_BYTES = 32 * MIB
# About what a core faults in while a manifest is read. It is wasted if the tensors go to a GPU.
_MOST_RESERVED_BYTES = 512 * MIB
# A store's first answer also waits for TCP's and TLS's handshakes.
_ROUND_TRIPS = 3
# About what a fast disk gives while a manifest is read and matched with a model.
_MOST_READ_AHEAD, _READ_AHEAD_STEP, _READ_AHEAD_THREADS = 256 * MIB, 4 * MIB, 4


class HeadStartSource(CachingSource):
    """After `expect_load`, it gets ready as soon as it sees a large file."""

    def __init__(self, location: Location, config: Config, checksum: bool | str = True) -> None:
        super().__init__(location, config, checksum)
        self.load_id = 1 + secrets.randbelow(LOAD_IDS - 1)
        self.may_read_ahead = self._connects = self._is_reserving = False
        self._on_large_file: Callable[[int], None] | None = None
        self._reserve: Arena | None = None
        self._reserver: threading.Thread | None = None
        self._readers: ThreadPool | None = None
        self._has_begun = threading.Lock()

    def expect_load(
        self, on_large_file: Callable[[int], None] | None = None, *, connects: bool = True
    ) -> None:
        """Call before the manifest is read. `on_large_file` gets its size, and must not wait."""
        self._on_large_file, self._connects = on_large_file, connects

    def stat(self, path: str, head_bytes: int, **how: bool) -> tuple[File, bytes]:
        began = time.perf_counter()
        file, head = super().stat(path, head_bytes, **how)
        if file.size >= _LEAST_BYTES and self._has_begun.acquire(blocking=False):
            found = tuning.Conditions((time.perf_counter() - began) / _ROUND_TRIPS)
            if self._connects and self.store.is_local:
                self._read_ahead(file)
            elif self._connects and not self.has_some_of(file):
                cores, is_encrypted = this_node().cores, self.store.is_encrypted
                count = tuning.connections(cores, 1, found, is_encrypted=is_encrypted)
                count = min(self.config.concurrency or count, file.size // MIB)
                self._readers = ThreadPool(max(1, count), "shardload-reader")
                self._readers.start_all(functools.partial(self.store.warm_up, count))
            if self._on_large_file:
                self._on_large_file(file.size)
        return file, head

    def _read_ahead(self, file: File) -> None:
        """From the file's start, until the load's own reads begin."""
        if not self.may_read_ahead or self.store.is_cached(file) is not False:
            return
        starts = range(0, min(file.size, _MOST_READ_AHEAD), _READ_AHEAD_STEP)
        wanted = itertools.takewhile(lambda _: self.may_read_ahead, starts)
        self._readers = ThreadPool(_READ_AHEAD_THREADS, "shardload-reader")
        for _ in range(_READ_AHEAD_THREADS):
            self._readers.submit(lambda: self.store.read_ahead(file, wanted, _READ_AHEAD_STEP))

    def reserve(self, nbytes: int) -> None:
        """Fault memory in, in the background, until `take_reserve`."""
        if not self._is_reserving:
            self._is_reserving = True
            self._reserver = threading.Thread(None, self._fault_in, "shardload-reserve", (nbytes,))
            self._reserver.start()

    def _fault_in(self, nbytes: int) -> None:
        spare = (free_bytes(CPU) or 0) // 4
        with contextlib.suppress(OSError):  # allocating the tensors will say what is wrong
            self._reserve = Arena(min(nbytes, _MOST_RESERVED_BYTES, spare))
            self._reserve.populate(lambda: self._is_reserving)

    def take_reserve(self) -> Arena | None:
        self._is_reserving = False
        join(self._reserver)
        reserve, self._reserve = self._reserve, None
        return reserve

    def take_readers(self, limit: int) -> ThreadPool:
        """The caller closes it."""
        pool, self._readers = self._readers or ThreadPool(limit, "shardload-reader"), None
        pool.limit, self.may_read_ahead = limit, False
        return pool

    def __exit__(self, *details: object) -> None:
        self.may_read_ahead = False
        self.take_reserve()
        if self._readers:
            self._readers.close()
        super().__exit__(*details)

"""Opens connections and faults in memory while the manifest is still being read."""

import contextlib
import threading
import time

from shardload._base.config import MIB, Config
from shardload._distributed.devices import CPU
from shardload._distributed.node import this_node
from shardload._engine.arena import Arena
from shardload._engine.capacity import free_bytes
from shardload._planning import tuning
from shardload._storage.location import Location
from shardload._storage.source import Source
from shardload._types.manifest import File

# Smaller files are read before a head start would pay.
_LEAST_BYTES = 32 * MIB
# About what a core faults in while a manifest is read. It is wasted if the tensors go to a GPU.
_MOST_RESERVED_BYTES = 512 * MIB
# A store's first answer also waits for TCP's and TLS's handshakes.
_ROUND_TRIPS = 3


class HeadStartSource(Source):
    """After `expect_load`, it gets ready as soon as it sees a large file."""

    def __init__(self, location: Location, config: Config) -> None:
        super().__init__(location, config)
        self._expects_load = self._reserves_memory = False
        self._reserve: Arena | None = None
        self._preparer: threading.Thread | None = None
        self._has_begun = threading.Lock()

    def expect_load(self, *, reserves_memory: bool = False) -> None:
        """Call before the manifest is read. Reserve memory only if `take_reserve` will follow."""
        self._expects_load, self._reserves_memory = True, reserves_memory

    def stat(self, path: str, head_bytes: int, *, for_checksum: bool = False) -> tuple[File, bytes]:
        began = time.perf_counter()
        file, head = super().stat(path, head_bytes, for_checksum=for_checksum)
        is_useful = self._reserves_memory or (self._expects_load and not self.store.is_local)
        if is_useful and file.size >= _LEAST_BYTES and self._has_begun.acquire(blocking=False):
            arguments = file.size, (time.perf_counter() - began) / _ROUND_TRIPS
            preparer = threading.Thread(None, self._prepare, "shardload-prepare", arguments)
            preparer.start()
            self._preparer = preparer
        return file, head

    def _prepare(self, nbytes: int, latency_s: float) -> None:
        if not self.store.is_local:
            count = self.config.concurrency or tuning.connections(this_node().cores, 1, latency_s)
            self.store.warm_up(min(count, nbytes // MIB))
        if self._reserves_memory:
            spare = (free_bytes(CPU) or 0) // 4
            with contextlib.suppress(OSError):  # allocating the tensors will say what is wrong
                self._reserve = Arena(min(nbytes, _MOST_RESERVED_BYTES, spare))
                self._reserve.populate(lambda: self._reserves_memory)

    def take_reserve(self) -> Arena | None:
        self._reserves_memory = False
        if self._preparer:
            self._preparer.join()
        reserve, self._reserve = self._reserve, None
        return reserve

    def __exit__(self, *details: object) -> None:
        self.take_reserve()
        super().__exit__(*details)

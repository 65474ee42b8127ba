"""One load's hold on the cache: the entries that it uses, and its room for new ranges."""

import contextlib
import io
import logging
import os
from collections.abc import Iterator
from threading import Lock

from shardload._base.config import GIB, MIB, Config
from shardload._base.text import printable
from shardload._storage.backends.disk import DiskStore
from shardload._storage.cache.folder import CacheFolder, Entry, Reservation
from shardload._storage.cache.ranges import RangeEntry

log = logging.getLogger("shardload")

# Of an object, in each entry. It keeps listings short, and lets a large object be evicted in part.
ENTRY_BYTES = GIB
# Each takes a file descriptor. Other processes may evict the rest, though only after all older.
_MOST_HELD = 64
# Making room takes a look at the whole cache, so it is done for many ranges at once.
_LEAST_AHEAD = 256 * MIB

Identity = tuple[str, str, int]


class Lease:
    """Nothing here raises: where the cache fails, the load goes on without it. Always `close`."""

    def __init__(self, config: Config, *, may_write: bool) -> None:
        self._config, self._lock, self._room_lock = config, Lock(), Lock()
        self._folder: CacheFolder | None = None
        self._entries: dict[tuple[Identity, int], RangeEntry] = {}
        self._disk = DiskStore()
        self._held: list[Entry] = []
        self._written: set[RangeEntry] = set()
        self._reservation: Reservation | None = None
        self._promised = self._spent = 0
        self._is_unusable = False
        self.may_write = may_write

    @property
    def owner(self) -> str:
        """Once it has been given room."""
        assert self._reservation is not None
        return self._reservation.owner

    def entry(self, identity: Identity, offset: int) -> RangeEntry | None:
        key = identity, offset // ENTRY_BYTES
        with self._lock:
            if key not in self._entries and not self._is_unusable:
                try:
                    self._folder = self._folder or CacheFolder(self._config)
                    entry = self._folder.entry("ranges", *identity, key[1])
                except OSError as error:
                    self._is_unusable = True
                    log.warning("the disk cache is not used: %s", printable(str(error)))
                    return None
                self._entries[key] = RangeEntry(self._folder, entry.path, self._disk)
                self._held.append(entry)
                if len(self._held) > _MOST_HELD:
                    self._held.pop().close()
            return self._entries.get(key)

    def entries(
        self, identity: Identity, start: int, stop: int
    ) -> Iterator[tuple[RangeEntry | None, int, int]]:
        """Those that a span lies in, each with its part of it."""
        while start < stop:
            edge = min(stop, start - start % ENTRY_BYTES + ENTRY_BYTES)
            yield self.entry(identity, start), start, edge
            start = edge

    def announce(self, entry: RangeEntry, load_id: int) -> None:
        """So that loads which overlap read a cold cache's disk once."""
        with contextlib.suppress(OSError):
            fd = os.open(entry.path / "lock", os.O_RDONLY | os.O_NOFOLLOW)
            self._disk.announce_on(io.FileIO(fd), load_id)

    def take_room(self, entry: RangeEntry, nbytes: int) -> bool:
        """If it gives any, call `settle` later."""
        with self._room_lock:
            unpromised = (self._reservation.nbytes if self._reservation else 0) - self._promised
            if nbytes > unpromised and self.may_write:
                self._reserve(nbytes - unpromised)
            if not self.may_write:
                return False
            self._promised += nbytes
            self._written.add(entry)
            return True

    def _reserve(self, nbytes: int) -> None:
        assert self._folder is not None
        with self._lock:
            in_use = {entry.path.name for entry in self._entries.values()}
        ahead = max(_LEAST_AHEAD, self._spent)
        try:
            grown = self._folder.reserve(nbytes, onto=self._reservation, ahead=ahead, keep=in_use)
        except OSError as error:
            self.stop_writing(error)
            return
        if grown is None:
            self.may_write = False
            log.info("the disk cache is full, so it gets only a part of this load")
        self._reservation = grown or self._reservation

    def settle(self, nbytes: int) -> None:
        """Room that was taken is now in use, or is not needed."""
        with self._room_lock, contextlib.suppress(OSError):
            assert self._reservation is not None
            self._promised, self._spent = self._promised - nbytes, self._spent + nbytes
            self._reservation.spend(nbytes)

    def stop_writing(self, error: OSError) -> None:
        could_write, self.may_write = self.may_write, False
        if could_write:
            log.warning("the disk cache gets no more of this load: %s", printable(str(error)))

    def publish(self) -> None:
        for entry in self._written.copy():
            entry.publish(self.owner)

    def close(self) -> None:
        """What has not been published is removed."""
        self._disk.close()
        while self._written:
            self._written.pop().discard(self.owner)
        if self._reservation:
            self._reservation.close()
        while self._held:
            with self._held.pop() as entry, contextlib.suppress(OSError):
                entry.mark_used()

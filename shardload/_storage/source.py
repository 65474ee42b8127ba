"""Reads that survive a bad network. The one place that retries."""

import hashlib
import itertools
import logging
import math
import operator
import random
import time
from collections.abc import Callable, Iterator
from threading import Event, Lock
from typing import NamedTuple, Self, TypeVar

from zlib_ng import zlib_ng

from shardload._base.checksums import CRCS, Crc
from shardload._base.config import MIB, Config
from shardload._base.errors import IncompleteLoadError, ShardloadError, UnsupportedFormatError
from shardload._storage.location import Location
from shardload._storage.store import Body, NoChecksum, Stalled, Transient, changed
from shardload._types.checksum import StoredChecksum
from shardload._types.manifest import File

log = logging.getLogger("shardload")
T = TypeVar("T")

CRC_32 = CRCS["CRC-32"]

_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.05, 5.0
_LONGEST_ASKED_WAIT_S = 300.0  # the Hub counts requests in windows of five minutes
_UNMEASURED_PATIENCE_S = 1.0
# A block may take this many times as long as recent ones before its read is made again.
_SLOWNESS = 6
# A fresh read asks for a few bytes more, each time another number, so that no cache on the way can
# repeat an earlier answer.
_EXTRA_BYTES = itertools.cycle(range(2, 512, 2))


class Interrupted(Exception):
    """The load was abandoned; raised in its threads to end them."""


class Counts(NamedTuple):
    bytes_read: int = 0
    bytes_from_cache: int = 0
    requests: int = 0
    retries: int = 0


class Source:
    has_cache = False

    def __init__(self, location: Location, config: Config) -> None:
        self.location, self.config = location, config
        self.bytes_read = self.bytes_from_cache = self.requests = self.retries = 0
        self.latency_s = math.inf  # of the quickest answer so far
        # By path and range, of what `stat` and `read` gave. They tell two readings apart.
        self.crcs: dict[tuple[str, int, int], int] = {}
        self._lock = Lock()
        self._interrupted = Event()
        self._seconds_per_mib: float | None = None
        self._jitter = random.Random()  # the caller may have seeded the global one
        self.store = self.attempt(location.name, lambda _: location.connect(config))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.store.close()

    def stat(
        self, path: str, head_bytes: int, *, for_checksum: bool = False, fresh: bool = False
    ) -> tuple[File, bytes]:
        asked = head_bytes + (next(_EXTRA_BYTES) if fresh else 0)
        stat = self.store.stat_for_checksum if for_checksum else self.store.stat
        file, head = self.attempt(
            self.store.name(path), lambda patience_s: stat(path, asked, patience_s)
        )
        # Kept, the extra bytes would move the next range as far as its own move it back.
        head = head[:head_bytes] if fresh else head
        self.crcs[path, 0, len(head)] = zlib_ng.crc32(head)
        return file, head

    def checksum(self, file: File) -> StoredChecksum:
        """The store's checksum of this version of the object, or else NoChecksum."""
        try:
            return self.attempt(file.name, lambda _: self.store.checksum(file))
        except PermissionError:
            raise NoChecksum("these credentials may not ask the store for one") from None
        except FileNotFoundError:
            raise changed(file, "replaced or deleted") from None
        except IncompleteLoadError:
            raise NoChecksum("the store kept failing when asked for one") from None

    def identity(self, file: File) -> tuple[str, str, int] | None:
        """The same for every reader of these very bytes. None if the version proves too little."""
        # A weak ETag promises only the same meaning, and a date misses changes within its second.
        if not file.version or file.version.startswith("W/") or " " in file.version:
            return None
        try:
            address = self.address(file)
        except (OSError, ShardloadError):  # reading it will say what is wrong
            return None
        return None if address is None else (address, file.version, file.size)

    def address(self, file: File) -> str | None:
        """As `Store.address`, with a digest of its selectors. A version holds only within this."""
        if (address := self.store.address(file.path)) is None:
            return None
        more = self.attempt(file.name, lambda patience_s: self.store.selectors(file, patience_s))
        return f"{address} {hashlib.sha256(repr(more).encode()).hexdigest()}" if more else address

    def names_in(self, folder: str) -> list[str] | None:
        return self.attempt(self.store.name(folder), lambda _: self.store.names_in(folder))

    def files_under(self, folder: str) -> list[str]:
        files = self.attempt(self.store.name(folder), lambda _: self.store.files_under(folder))
        if files is None:
            raise self.cannot_list(folder)
        return files

    def cannot_list(self, folder: str) -> UnsupportedFormatError:
        return UnsupportedFormatError(
            f"{self.store.name(folder)} cannot be listed. Pass a path, or a bucket's URI."
        )

    def require_bucket(self, path: str) -> None:
        self.attempt(self.store.name(path), lambda _: self.store.require_bucket(path))

    def confirm(self, file: File) -> None:
        self.attempt(file.name, lambda _: self.store.confirm(file))

    def read(self, file: File, start: int, stop: int, *, fresh: bool = False) -> bytearray:
        data = bytearray(stop - start)
        for stream in self.readers(file, start, stop, fresh=fresh):
            with stream:
                stream.skip_to(start)
                for at in range(0, len(data), MIB):
                    stream.fill(memoryview(data)[at : at + MIB])
                stream.skip_to(stream.stop)
        self.crcs[file.path, start, stop] = zlib_ng.crc32(data)
        return data

    def readers(
        self, file: File, start: int, stop: int, *, fresh: bool = False, algorithm: Crc = CRC_32
    ) -> Iterator["RangeReader"]:
        """Read each to its end. Another follows only if a cache gave the one before damaged bytes.

        `algorithm` is that of their `last_crc`.
        """
        yield RangeReader(self, file, start, stop, fresh=fresh)

    def interrupt(self) -> None:
        self._interrupted.set()
        self.store.interrupt()

    def attempt(self, name: str, action: Callable[[float], T]) -> T:
        """Call `action(patience_s)` until it works, or its retries are spent."""
        failures = stalls = 0
        while not self._interrupted.is_set():
            try:
                return action(self._patience_s(stalls))
            except Transient as trouble:
                if self._interrupted.is_set():
                    break
                if failures == self.config.retries:
                    raise trouble.final(
                        f"{name}: gave up after {failures + 1} tries; the last: {trouble}. Check "
                        "the store, the credentials and the network, or raise Config.retries."
                    ) from None
                asked_s = min(trouble.wait_s, _LONGEST_ASKED_WAIT_S)
                level = logging.WARNING if asked_s > _LONGEST_BACKOFF_S else logging.INFO
                when = f" in {asked_s:.0f} s, as the store asks" if asked_s else ""
                log.log(level, "%s: %s; trying again%s", name, trouble, when)
                stalls += isinstance(trouble, Stalled)
            self.count(retries=1)
            longest = min(_LONGEST_BACKOFF_S, _FIRST_BACKOFF_S * 2 ** min(failures, 20))
            self._interrupted.wait(asked_s + self._jitter.uniform(0, longest))
            failures += 1
        raise Interrupted

    def _patience_s(self, stalls: int) -> float:
        pace = self._seconds_per_mib
        usual = _UNMEASURED_PATIENCE_S if pace is None else _SLOWNESS * pace
        # Doubling lets a link that is slow for everyone finish.
        return min(self.config.timeout_s, max(self.config.stall_s, usual) * 2 ** min(stalls, 20))

    def count(
        self, *, nbytes: int = 0, from_cache: int = 0, requests: int = 0, retries: int = 0
    ) -> None:
        with self._lock:
            self.bytes_read += nbytes
            self.bytes_from_cache += from_cache
            self.requests += requests
            self.retries += retries

    def counts(self, since: Counts | None = None) -> Counts:
        now = self.bytes_read, self.bytes_from_cache, self.requests, self.retries
        return Counts(*map(operator.sub, now, since or Counts()))

    def note_pace(self, nbytes: int, seconds: float) -> None:
        if nbytes >= MIB // 16:
            pace, usual = seconds * MIB / nbytes, self._seconds_per_mib
            self._seconds_per_mib = pace if usual is None else usual + (pace - usual) / 32


class RangeReader:
    """One range, read in order. After a failure it asks only for the bytes still missing.

    If it is `fresh`, the range may begin before `start`, or end after `stop`.
    """

    def __init__(
        self, source: Source, file: File, start: int, stop: int, *, fresh: bool = False
    ) -> None:
        extra = next(_EXTRA_BYTES) if fresh else 0
        if start >= extra:
            start -= extra
        else:
            stop = min(file.size, stop + extra)
        self._source, self._file, self.stop = source, file, stop
        self._body: Body | None = None
        self.position = start
        self.seconds = 0.0
        self.last_crc: int | None = None  # of what `fill` last gave, if that had to be taken anyway

    def __enter__(self) -> "RangeReader":
        return self

    def __exit__(self, *_: object) -> None:
        self._drop_body()

    def fill(self, buffer: memoryview) -> None:
        """Fill `buffer`, of at most a few MiB, with the next bytes."""
        first, began = self.position, time.perf_counter()
        if buffer:
            self._source.attempt(
                self._file.name,
                lambda patience_s: self._try_to_fill(buffer[self.position - first :], patience_s),
            )
        self.seconds += time.perf_counter() - began

    def skip_to(self, position: int) -> None:
        while (left := position - self.position) > 0:
            self.fill(memoryview(bytearray(min(left, MIB))))

    def _try_to_fill(self, buffer: memoryview, patience_s: float) -> None:
        source = self._source
        if self._body is None:
            source.count(requests=1)
            began = time.perf_counter()
            self._body = source.store.open(self._file, self.position, self.stop, patience_s)
            source.latency_s = min(source.latency_s, time.perf_counter() - began)
        body, began = self._body, time.perf_counter()
        try:
            body.fill(buffer, patience_s * max(1.0, len(buffer) / MIB))
            source.note_pace(len(buffer), time.perf_counter() - began)
        except Transient:
            self._drop_body()
            raise
        finally:
            source.count(nbytes=body.position - self.position)
            self.position = body.position

    def _drop_body(self) -> None:
        body, self._body = self._body, None
        if body is not None:
            body.close()

"""The parts of a file that hold its description, fetched in few requests and then kept."""

from bisect import bisect_right, insort
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from shardload._base.config import KIB, MIB
from shardload._base.errors import damaged
from shardload._storage.source import Source
from shardload._types.geometry import merge_spans
from shardload._types.manifest import File

T = TypeVar("T")
R = TypeVar("R")

PROBE_BYTES = 64 * KIB
_PARALLEL_REQUESTS = 32
_LONGEST_REQUEST = 32 * MIB


def in_parallel(source: Source, action: Callable[[T], R], items: list[T]) -> list[R]:
    if len(items) < 2 or source.store.is_local:
        return [action(item) for item in items]
    pool = ThreadPoolExecutor(_PARALLEL_REQUESTS, thread_name_prefix="shardload")
    try:
        return list(pool.map(action, items))
    except KeyboardInterrupt:
        source.interrupt()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


class CachedFile:
    """With `fresh`, a second reading never gets a cache's copy of the first."""

    def __init__(self, source: Source, file: File, index: int, head: bytes, fresh: bool) -> None:
        self.source, self.file, self.index, self._fresh = source, file, index, fresh
        self.name, self.size = file.name, file.size
        self._starts: list[int] = [0] if head else []
        self._held: dict[int, bytes | bytearray] = {0: head}

    def head(self) -> bytes:
        return self.read(0, min(self.size, PROBE_BYTES))

    def read(self, start: int, stop: int) -> bytes:
        self.prefetch([(start, stop)])
        parts, at = [], start
        while at < stop:
            first = self._starts[bisect_right(self._starts, at) - 1]
            parts.append(memoryview(self._held[first])[at - first : stop - first])
            at += len(parts[-1])
        return b"".join(parts)

    def prefetch(self, spans: Iterable[tuple[int, int]], gap: int = 0) -> None:
        """Fetch spans all at once. Those at most `gap` apart share a request."""
        wanted = []
        for start, stop in spans:
            if not 0 <= start <= stop <= self.size:
                raise damaged(
                    self.name,
                    f"it is truncated, or points past its end (byte {stop} of {self.size})",
                )
            wanted += self.missing(start, stop)
        requests = [
            (at, min(stop, at + _LONGEST_REQUEST))
            for span in merge_spans(wanted, gap)
            for start, stop in self.missing(*span)
            for at in range(start, stop, _LONGEST_REQUEST)
        ]
        fetched = in_parallel(self.source, self._fetch, requests)
        for (start, _), data in zip(requests, fetched, strict=True):
            insort(self._starts, start)
            self._held[start] = data

    def _fetch(self, span: tuple[int, int]) -> bytearray:
        return self.source.read(self.file, *span, fresh=self._fresh)

    def missing(self, start: int, stop: int) -> list[tuple[int, int]]:
        """The parts of a span that have not been fetched."""
        gaps = []
        for index in range(max(0, bisect_right(self._starts, start) - 1), len(self._starts)):
            first = self._starts[index]
            if first >= stop:
                break
            if first > start:
                gaps.append((start, first))
            start = max(start, first + len(self._held[first]))
        return [*gaps, (start, stop)] if start < stop else gaps

"""Reads bytes of an object only to checksum them: in parallel, but consumed in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import islice, pairwise
from typing import NamedTuple

from shardload._base.checksums import HASHES
from shardload._base.config import KIB, MIB
from shardload._storage.source import Source
from shardload._types.checksum import StoredChecksum, Term
from shardload._types.manifest import File

_LARGEST_BLOCK, _SMALLEST_BLOCK = 8 * MIB, 4 * KIB


class Scan(NamedTuple):
    """Neighbouring bytes of one part, which give one term between each two edges."""

    file: int
    edges: tuple[int, ...]
    is_hashed: bool = False
    # Bytes to ask for besides, so that no cache or faulty link repeats an earlier answer.
    skew: int = 0
    by_request: bool = False  # a term for each request, whatever the inner edges

    @property
    def nbytes(self) -> int:
        return self.edges[-1] - self.edges[0]


class Scanned(NamedTuple):
    scan: Scan
    terms: list[Term]
    digest: bytes  # if it is hashed


class Scanner:
    """Holds at most `staging_bytes`. `submit` runs a function on one of `concurrency` threads."""

    def __init__(
        self,
        source: Source,
        files: Sequence[File],
        submit: Callable[..., "Future[memoryview]"],
        concurrency: int,
    ) -> None:
        self._source, self._files, self._submit = source, files, submit
        staging = source.config.staging_bytes
        block = source.config.chunk_bytes or _LARGEST_BLOCK
        self._block_bytes = max(_SMALLEST_BLOCK, min(block, staging // (concurrency + 1)))
        self._ahead = max(1, min(concurrency, staging // self._block_bytes - 1))

    def run(self, scans: Sequence[tuple[Scan, StoredChecksum]]) -> list[Scanned]:
        blocks = self._in_order(
            (self._files[scan.file], start, stop, scan.skew)
            for scan, _ in scans
            for start, stop in self._blocks_of(scan)
        )
        return [self._consume(scan, stored, blocks) for scan, stored in scans]

    def _blocks_of(self, scan: Scan) -> Iterator[tuple[int, int]]:
        start, stop = scan.edges[0], scan.edges[-1]
        return pairwise([*range(start, stop, self._block_bytes), stop])

    def _in_order(self, blocks: Iterable[tuple[File, int, int, int]]) -> Iterator[memoryview]:
        started = (self._submit(partial(self._fetch, *block)) for block in blocks)
        flying = deque(islice(started, self._ahead))
        while flying:
            block = flying.popleft().result()
            flying.extend(islice(started, 1))
            yield block

    def _fetch(self, file: File, start: int, stop: int, skew: int) -> memoryview:
        first, last = (start - skew, stop) if start >= skew else (start, stop + skew)
        data = self._source.read(file, first, min(last, file.size))
        return memoryview(data)[start - first : stop - first]

    def _consume(self, scan: Scan, stored: StoredChecksum, blocks: Iterator[memoryview]) -> Scanned:
        hashed = HASHES[stored.algorithm]() if scan.is_hashed else None
        terms, rest = [], memoryview(b"")
        for at, stop in self._blocks_of(scan) if scan.by_request else pairwise(scan.edges):
            between: list[Term] = []
            while at < stop:
                rest = rest or next(blocks)
                piece, rest = rest[: stop - at], rest[stop - at :]
                stored.add(between, at, piece)
                if hashed:
                    hashed.update(piece)
                at += len(piece)
            terms += between
        return Scanned(scan, terms, hashed.digest() if hashed else b"")

"""Reads bytes of an object only to checksum them: in parallel, but consumed in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import chain, islice, pairwise
from typing import NamedTuple

from shardload._base.checksums import HASHES
from shardload._base.config import KIB, MIB, Config
from shardload._storage.source import Source
from shardload._types.checksum import PartialCrc, StoredChecksum
from shardload._types.geometry import merge_spans
from shardload._types.manifest import File

_LARGEST_BLOCK, _SMALLEST_BLOCK = 8 * MIB, 4 * KIB

Span = tuple[int, int]


class Scan(NamedTuple):
    """Neighbouring bytes of one part of an object."""

    file: int
    part: int
    start: int
    stop: int
    # If this is the pass for the part's hash: the spans of it that nothing else has read.
    holes: tuple[Span, ...] | None = None


class Scanned(NamedTuple):
    """A hash's pass covers its holes, and cancels the CRCs of what was read of the rest."""

    scan: Scan
    crcs: tuple[PartialCrc, ...]
    flaw: str = ""

    @property
    def matches_hash(self) -> bool:
        return self.scan.holes is not None and not self.flaw


def scan_bytes(config: Config) -> int:
    """One request's worth, since on a bad link a run of many is hardly ever clean as a whole."""
    return max(_SMALLEST_BLOCK, config.chunk_bytes or _LARGEST_BLOCK)


def scans_to_fill(whole: Scan, read: Iterable[Span], most: int, *, is_hashed: bool) -> list[Scan]:
    edges = [whole.start, *chain.from_iterable(merge_spans(read, 0)), whole.stop]
    holes = tuple((a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b)
    if is_hashed:
        return [whole._replace(holes=holes)]
    return [whole._replace(start=a, stop=b) for hole in holes for a, b in _blocks(*hole, most)]


def _blocks(start: int, stop: int, most: int) -> Iterator[Span]:
    return pairwise([*range(start, stop, most), stop])


class Scanner:
    """Holds at most `staging_bytes`. `submit` runs a function on one of `concurrency` threads."""

    def __init__(
        self,
        source: Source,
        files: Sequence[File],
        stored: Mapping[int, StoredChecksum],
        submit: Callable[..., "Future[bytearray]"],
        concurrency: int,
        *,
        fresh: bool,
    ) -> None:
        self._read = partial(source.read, fresh=fresh)
        self._files, self._stored, self._submit = files, stored, submit
        staging = source.config.staging_bytes
        fitting = min(scan_bytes(source.config), staging // (concurrency + 1))
        self._block_bytes = max(_SMALLEST_BLOCK, fitting)
        self._ahead = max(1, min(concurrency, staging // self._block_bytes - 1))

    def run(self, scans: Sequence[Scan]) -> list[Scanned]:
        blocks = self._in_order(scans)
        return [self._consume(scan, blocks) for scan in scans]

    def _in_order(self, scans: Iterable[Scan]) -> Iterator[memoryview]:
        started = (
            self._submit(partial(self._read, self._files[scan.file], *span))
            for scan in scans
            for span in _blocks(scan.start, scan.stop, self._block_bytes)
        )
        flying = deque(islice(started, self._ahead))
        while flying:
            block = flying.popleft().result()
            flying.extend(islice(started, 1))
            yield memoryview(block)

    def _consume(self, scan: Scan, blocks: Iterator[memoryview]) -> Scanned:
        stored, holes = self._stored[scan.file], set(scan.holes or ())
        hashed = None if scan.holes is None else HASHES[stored.algorithm]()
        crcs, rest = [], memoryview(b"")
        for start, stop in pairwise(sorted({scan.start, scan.stop, *chain.from_iterable(holes)})):
            at, crc, is_hole = start, 0, (start, stop) in holes
            while at < stop:
                rest = rest or next(blocks)
                piece, rest = rest[: stop - at], rest[stop - at :]
                crc = 0 if is_hole else stored.crc.update(piece, crc)
                if hashed:
                    hashed.update(piece)
                at += len(piece)
            crcs.append(PartialCrc(scan.part, stop if hashed and not is_hole else start, stop, crc))
        if hashed and hashed.digest() != stored.parts[scan.part].digest:
            return Scanned(scan, tuple(crcs), f"has the hash {hashed.hexdigest()}")
        return Scanned(scan, tuple(crcs))

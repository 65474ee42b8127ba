"""Turns the ranges that a rank reads into chunks, and chunks into requests."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from shardload._base.config import MIB, Config
from shardload._base.pausing import gc_paused
from shardload._planning import tuning
from shardload._planning.ranges import Ints, Ranges
from shardload._planning.stripes import Stripes
from shardload._types.manifest import Manifest
from shardload._types.work import GRAIN, Chunk, Read, file_span


@dataclass
class Requests:
    """One rank's reads: those for itself alone, and by window those of its stripes."""

    direct: list[Read]
    windows: dict[int, list[Read]]

    @property
    def all(self) -> list[Read]:
        return [*self.direct, *(read for reads in self.windows.values() for read in reads)]

    @property
    def chunks(self) -> list[Chunk]:
        return [chunk for read in self.all for chunk in read.chunks]

    def with_edges(self, edges: Mapping[int, Sequence[int]]) -> "Requests":
        """The same reads, with chunks cut at these sorted offsets of their records."""

        def cut(read: Read) -> Read:
            chunks: list[Chunk] = []
            for record, start, stop in read.chunks:
                known = edges[record]
                inner = known[bisect_right(known, start) : bisect_left(known, stop)]
                chunks += (Chunk(record, *span) for span in pairwise([start, *inner, stop]))
            return read._replace(chunks=tuple(chunks))

        windows = {window: list(map(cut, reads)) for window, reads in self.windows.items()}
        return Requests(list(map(cut, self.direct)), windows)


class RequestPlanner:
    """The same inputs always give the same requests."""

    def __init__(self, manifest: Manifest, config: Config, concurrency: int) -> None:
        self._manifest, self._config, self._concurrency = manifest, config, concurrency

    @gc_paused()
    def plan(
        self,
        direct: Ranges,
        stripes: Stripes,
        stripe_of: Ints,
        striped: Ranges,
        in_flight: int | None = None,
    ) -> Requests:
        """Ranges are in file order. `in_flight` is the bytes read at a time, if not just these."""
        load = in_flight or int((direct[:, 2] - direct[:, 1]).sum())
        size = tuning.request_bytes(self._manifest.store, load, self._concurrency, self._config)
        reads = self._reads(self._chunks(direct.tolist(), size), size)
        if in_flight is None:
            # Longest first, so that the load ends on short requests. Near-equals stay in order.
            reads.sort(key=lambda read: -(4 * (read.stop - read.start) // (size - GRAIN + 1)))
        by_window: dict[int, list[list[int]]] = defaultdict(list)
        for stripe, span in zip(stripe_of.tolist(), striped.tolist(), strict=True):
            by_window[stripe // stripes.world_size].append(span)
        size = self._config.chunk_bytes or self._stripe_request(stripes)
        windows = {w: self._reads(self._chunks(s, size), size) for w, s in by_window.items()}
        return Requests(reads, windows)

    def again(self, requests: Requests, chunks: Iterable[Chunk]) -> Requests:
        """Fresh reads of some of the chunks."""
        wanted = set(chunks)
        if not wanted:
            return Requests([], {})

        def narrowed(reads: list[Read]) -> list[Read]:
            return [
                read._replace(fresh=True)
                for old in reads
                for read in self._reads([c for c in old.chunks if c in wanted], math.inf)
            ]

        windows = {window: narrowed(reads) for window, reads in requests.windows.items()}
        return Requests(narrowed(requests.direct), {w: r for w, r in windows.items() if r})

    def _stripe_request(self, stripes: Stripes) -> int:
        """Two stripes are read at a time, each in equal requests that leave room for headers."""
        least = max(MIB, stripes.least_request)
        count = max(1, min(self._concurrency // 2, stripes.width // least))
        return math.ceil(1.02 * stripes.width / count) + self._config.gap_bytes

    def _chunks(self, spans: list[list[int]], size: int) -> list[Chunk]:
        """Cut where a request is full, so that nearly all requests have the same size."""
        records, gap, chunks = self._manifest.records, self._config.gap_bytes, []
        file, began, ended = -1, 0, 0
        for index, at, stop in spans:
            record = records[index]
            first, last = file_span(record, at, stop)
            if file != record.file or first - ended > gap:
                began = first
            while last - began > size and record.deflated_bytes is None:
                edge = (began + size - record.offset) // GRAIN * GRAIN
                if edge <= at and began < first:  # no room for even a sliver
                    began = first
                    continue
                if (edge := max(edge, (at // GRAIN + 1) * GRAIN)) >= stop:
                    break
                chunks.append(Chunk(index, at, edge))
                at, began = edge, record.offset + edge
                first = began
            chunks.append(Chunk(index, at, stop))
            file, ended = record.file, last
        return chunks

    def _reads(self, chunks: list[Chunk], size: float) -> list[Read]:
        groups: list[list[Chunk]] = []
        extents: list[list[int]] = []
        records, gap, extent = self._manifest.records, self._config.gap_bytes, [-1, 0, 0]
        for chunk in chunks:
            record = records[chunk.record]
            first, last = file_span(record, chunk.start, chunk.stop)
            file, began, ended = extent
            if file == record.file and 0 <= first - ended <= gap and last - began <= size:
                groups[-1].append(chunk)
                extent[2] = last
            else:
                groups.append([chunk])
                extents.append(extent := [record.file, first, last])
        return [
            Read(file, start, stop, tuple(group))
            for (file, start, stop), group in zip(extents, groups, strict=True)
        ]

"""Turns spans into chunks, chunks into requests, and shared requests into rounds."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from shardload._base.config import MIB, Config
from shardload._base.pausing import gc_paused
from shardload._planning import owners, tuning
from shardload._planning.owners import Span
from shardload._types.geometry import SpanIndex
from shardload._types.manifest import Manifest
from shardload._types.work import (
    GRAIN,
    Chunk,
    Demand,
    NodeInfo,
    Part,
    Read,
    ReadItem,
    Round,
    file_span,
)


class _Wanted(NamedTuple):
    start: int
    stop: int
    rank: int
    item: ReadItem


class Schedule:
    """The same inputs always give the same chunks and parts."""

    @gc_paused()
    def __init__(
        self,
        manifest: Manifest,
        demands: Sequence[Demand],
        skipped: Collection[int],
        nodes: Sequence[NodeInfo],
        config: Config,
        *,
        exchanges: bool,
    ) -> None:
        self._files, self._config = manifest.files, config
        self.records = list(manifest.records)
        self._wanted = owners.wants_by_record(demands)
        self._indexes: dict[int, SpanIndex[_Wanted]] = {}
        self._concurrency = tuning.concurrencies(manifest, nodes, config, manifest.latency_s)
        # Sizes ignore the measured latency, so that the chunks are the same on every run.
        nominal = min(tuning.concurrencies(manifest, nodes, config))
        spans = owners.spans_of(
            self.records, self._wanted, skipped, len(nodes), exchanges=exchanges
        )
        records = self.records
        spans.sort(key=lambda s: (records[s.record].file, records[s.record].offset + s.start))
        loads = [0] * len(nodes)
        for span in spans:
            first, last = file_span(records[span.record], span.start, span.stop)
            nbytes = last - first
            loads[span.rank] += nbytes
            for rank in span.twins:
                loads[rank] += nbytes
        self._size = tuning.request_bytes(manifest, max(loads), nominal, config)
        self._round = tuning.round_bytes(config)
        self._shared_size = min(self._size, self._round, max(MIB, 2 * self._round // nominal))
        self.chunks: list[Chunk] = []
        self._shared: set[int] = set()
        self._cut(spans)

    def _cut(self, spans: list[Span]) -> None:
        """Cut where a request is full, so that nearly all requests have the same size."""
        chunks, records, gap = self.chunks, self.records, self._config.gap_bytes
        opened: dict[tuple[int, bool], tuple[int, int, int]] = {}  # file, start, stop of a request
        for index, start, stop, rank, is_shared, twins in spans:
            record = records[index]
            size = self._shared_size if is_shared else self._size
            if record.deflated_bytes is not None:
                cuts = [(start, stop)]
            elif twins:
                cuts = owners.even_cuts(start, stop, math.ceil((stop - start) / size))
            else:
                first, last = file_span(record, start, stop)
                file, began, ended = opened.get((rank, is_shared), (-1, 0, 0))
                if file != record.file or first - ended > gap:
                    began = first
                cuts, at = [], start
                while last - began > size:
                    edge = (began + size - record.offset) // GRAIN * GRAIN
                    if edge <= at and began < first:  # no room for even a sliver
                        began = first
                        continue
                    if (edge := max(edge, (at // GRAIN + 1) * GRAIN)) >= stop:
                        break
                    cuts.append((at, edge))
                    at, began = edge, record.offset + edge
                    first = began
                cuts.append((at, stop))
                opened[rank, is_shared] = record.file, began, last
            for low, high in cuts:
                own = len(chunks)
                chunks.append(Chunk(own, index, low, high, rank))
                if is_shared:
                    self._shared.add(own)
                for other in twins:
                    chunks.append(Chunk(len(chunks), index, low, high, other, own))

    @gc_paused()
    def parts(self, chunks: Iterable[Chunk], attempt: int = 0) -> list[Part]:
        """Each rank's part in reading `chunks`, which must be in the order of their ids."""
        private: list[list[Chunk]] = [[] for _ in self._concurrency]
        shared: list[list[Chunk]] = [[] for _ in self._concurrency]
        for chunk in chunks:
            (shared if chunk.id in self._shared else private)[chunk.rank].append(chunk)
        rounds = self._rounds([self._reads(c, self._shared_size, attempt) for c in shared])
        parts = []
        for rank, concurrency in enumerate(self._concurrency):
            reads = self._reads(private[rank], self._size, attempt)
            # Longest first, so that the load ends on short requests. Near-equals stay in order.
            reads.sort(key=lambda read: -(4 * (read.stop - read.start) // (self._size - GRAIN + 1)))
            records = {c.record: self.records[c.record] for c in (*private[rank], *shared[rank])}
            files = {record.file: self._files[record.file] for record in records.values()}
            parts.append(Part(files, records, concurrency, reads, rounds[rank]))
        return parts

    def _reads(self, chunks: list[Chunk], size: int, attempt: int) -> list[Read]:
        groups: list[list[Chunk]] = []
        extents: list[list[int]] = []
        records, gap, extent = self.records, self._config.gap_bytes, [-1, 0, 0]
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
        # Another range each time, so that neither a cache nor a faulty link repeats itself.
        wider = 2 * attempt
        return [
            Read(file, start - wider, stop, tuple(group))
            if start >= wider
            else Read(file, start, min(self._files[file].size, stop + wider), tuple(group))
            for (file, start, stop), group in zip(extents, groups, strict=True)
        ]

    def _rounds(self, reads_by_rank: list[list[Read]]) -> list[list[Round]]:
        rounds: list[list[Round]] = [[] for _ in reads_by_rank]
        for rank, reads in enumerate(reads_by_rank):
            step, room = -1, 0
            for read in reads:
                if (room := room - (read.stop - read.start)) < 0:
                    step, room = step + 1, self._round - (read.stop - read.start)
                    if step == len(rounds[0]):
                        for own in rounds:
                            own.append(Round())
                rounds[rank][step].reads.append(read)
                for chunk in read.chunks:
                    for peer, items in self._consumers(chunk).items():
                        rounds[rank][step].sends.setdefault(peer, []).append((chunk, items))
                        rounds[peer][step].receives.setdefault(rank, []).append((chunk, items))
        return rounds

    def _consumers(self, chunk: Chunk) -> dict[int, list[ReadItem]]:
        if (index := self._indexes.get(chunk.record)) is None:
            wanted = (_Wanted(w.start, w.stop, rank, w) for rank, w in self._wanted[chunk.record])
            index = self._indexes[chunk.record] = SpanIndex(wanted)
        found: dict[int, list[ReadItem]] = {}
        for _, _, rank, item in index.overlapping(chunk.start, chunk.stop):
            if rank != chunk.rank:
                found.setdefault(rank, []).append(item)
        return found

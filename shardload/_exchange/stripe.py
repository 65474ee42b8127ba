"""One rank's stripe of a window, from its reading until it has been sent."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import cached_property

import torch
from zlib_ng import zlib_ng

from shardload._exchange.receiver import Receiver, crc_of
from shardload._exchange.replicas import Span
from shardload._memory.placer import Segment
from shardload._memory.ring import Buffer
from shardload._native.objects import bytes_of
from shardload._planning.ranges import ranges_of
from shardload._planning.stripes import Stripes
from shardload._types.work import Chunk, Read, Receipt

Arrival = Future[list[Receipt]]


class StripeBuffer:
    """Its chunks wait in `buffer`, but each of `spans` that can is read into its target."""

    def __init__(
        self,
        receiver: Receiver,
        stripes: Stripes,
        buffer: Buffer,
        reads: Sequence[Read],
        spans: Iterable[Span],
    ) -> None:
        self.buffer, self._receiver, self._reads = buffer, receiver, reads
        self.arrivals: list[Arrival] = []
        chunks = [chunk for read in reads for chunk in read.chunks]
        offsets = stripes.positions(*ranges_of(chunks).T[:2]) % stripes.width
        self._offsets = dict(zip(chunks, offsets.tolist(), strict=True))
        self._homes: dict[Chunk, memoryview] = {}
        self._in_place: dict[int, torch.Tensor] = {}  # by the start of the span
        for span in spans:
            if (parts := self._chunks_of(span)) and (home := receiver.home(span)) is not None:
                self._in_place[span.start], memory, first = home, bytes_of(home), parts[0].start
                self._homes |= {c: memory[c.start - first : c.stop - first] for c in parts}

    @cached_property
    def _by_record(self) -> dict[int, list[Chunk]]:
        found = defaultdict(list)
        for chunk in self._offsets:
            found[chunk.record].append(chunk)
        return found

    def _chunks_of(self, span: Span) -> list[Chunk]:
        """In order, those that make up a span of one piece. None do if one reaches beyond it."""
        if len(span.pieces) > 1:
            return []
        [(record, start, stop)] = span.pieces.tolist()
        inside = sorted(c for c in self._by_record[record] if start <= c.start and c.stop <= stop)
        return inside if sum(c.stop - c.start for c in inside) == stop - start else []

    def read(self, submit: Callable[[Read, "StripeBuffer"], Arrival]) -> None:
        self.arrivals = [submit(read, self) for read in self._reads]

    def home(self, chunk: Chunk) -> memoryview:
        if chunk in self._homes:
            return self._homes[chunk]
        at = self._offsets[chunk]
        return self.buffer.memory[at : at + chunk.stop - chunk.start]

    def segments(self, except_of: set[int]) -> Iterator[Segment]:
        """What this rank has yet to place from the buffer, but for these records."""
        for chunk, at in self._offsets.items():
            if chunk not in self._homes and chunk.record not in except_of:
                items = self._receiver.destinations.items_in(*chunk)
                yield Segment(at, chunk.start, chunk.stop - chunk.start, items)

    def bytes_in(self, span: Span) -> torch.Tensor:
        return self._in_place.get(span.start, self.buffer.tensor[span.start : span.stop])

    def crc_of(self, span: Span) -> int:
        """Call once the reads have succeeded. Their own CRCs serve, if they are of these bytes."""
        chunks, crc = self._chunks_of(span), 0
        record = self._receiver.manifest.records[span.pieces[0, 0]]
        is_as_stored = record.swap_width <= 1 and not record.trailer_bytes
        if not (chunks and self._receiver.checksum and record.has_crc and is_as_stored):
            return crc_of(self.bytes_in(span))
        for chunk in chunks:
            crc = zlib_ng.crc32_combine(crc, self._crcs[chunk], chunk.stop - chunk.start)
        return crc

    @cached_property
    def _crcs(self) -> dict[Chunk, int]:
        return {Chunk(*r[:3]): r.crc for arrival in self.arrivals for r in arrival.result()}

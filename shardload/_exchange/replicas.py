"""How the bytes that all ranks want travel in a window. Every rank finds the same layout."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy

from shardload._base.config import MIB
from shardload._planning.ranges import Ints, Ranges, padded
from shardload._planning.stripes import Stripes
from shardload._types.work import GRAIN

# A smaller piece costs less to copy than to broadcast on its own.
_LEAST_ALONE, _MOST_ALONE_PER_ROUND = MIB, 32
# Among more ranks, an all-gather that fits the buffer has slices too small to place quickly.
_MOST_RANKS_GATHERED = 64


class Span(NamedTuple):
    """Bytes of one rank's stripe, which travel as they lie there."""

    reader: int
    start: int  # in the stripe
    stop: int
    pieces: Ranges  # the parts of records in it
    offsets: Ints  # of the pieces, in the stripe


class Replicas:
    """The parts of `ranges`, which are in the order of the stripes, in each window."""

    def __init__(self, stripes: Stripes, ranges: Ranges) -> None:
        self._stripes, self._buffer_bytes = stripes, 2 * stripes.round_bytes
        _, self._stripe_of, self._pieces = stripes.cut(ranges)

    def _in(self, window: int) -> Ranges:
        size = self._stripes.world_size
        first, last = numpy.searchsorted(self._stripe_of, (window * size, (window + 1) * size))
        return self._pieces[first:last]

    def suit_all_gather(self, window: int) -> bool:
        """It takes as much from each rank, so the stripes must be nearly full."""
        size, (_, start, stop) = self._stripes.world_size, self._in(window).T
        is_full = 2 * int((stop - start).sum()) >= size * self._stripes.width
        return is_full and size <= min(_MOST_RANKS_GATHERED, self._buffer_bytes // GRAIN)

    def all_gathers(self, window: int) -> Iterator[tuple[range, list[Span]]]:
        """For each round: the slice that is taken of every stripe, and what lies in those."""
        stripes, pieces = self._stripes, self._in(window)
        size, width = stripes.world_size, stripes.width
        firsts = (window * size + numpy.arange(size)) * width
        step = self._buffer_bytes // size // GRAIN * GRAIN
        for start in range(0, width, step):
            stop = min(width, start + step)
            _, _, inside = stripes.clip(pieces, firsts + start, firsts + stop)
            if len(inside):
                yield range(start, stop), list(self._spans(inside, width + 1, width))

    def broadcasts(self, window: int, *, in_place: bool) -> Iterator[list[Span]]:
        """For each round, its spans. With `in_place`, each large piece is a span of its own."""
        least = min(_LEAST_ALONE, self._buffer_bytes // _MOST_ALONE_PER_ROUND)
        spans: list[Span] = []
        room = self._buffer_bytes
        for span in self._spans(self._in(window), least if in_place else room + 1, GRAIN):
            if (nbytes := padded(span.stop) - span.start // GRAIN * GRAIN) > room:
                yield spans
                spans, room = [], self._buffer_bytes
            spans.append(span)
            room -= nbytes
        if spans:
            yield spans

    def _spans(self, pieces: Ranges, least_alone: int, gap: int) -> Iterator[Span]:
        """Smaller pieces of one stripe share a span, if less than twice `gap` lies between them."""
        if not len(pieces):
            return
        stripes, (record, start, stop) = self._stripes, pieces.T
        stripe, offsets = numpy.divmod(stripes.positions(record, start), stripes.width)
        ends, is_alone = offsets + stop - start, stop - start >= least_alone
        is_apart = (stripe[1:] != stripe[:-1]) | (offsets[1:] - ends[:-1] >= 2 * gap)
        heads = numpy.flatnonzero(is_apart | is_alone[1:] | is_alone[:-1]) + 1
        for first, last in pairwise([0, *heads.tolist(), len(pieces)]):
            reader, own = int(stripe[first]) % stripes.world_size, slice(first, last)
            yield Span(reader, int(offsets[first]), int(ends[last - 1]), pieces[own], offsets[own])

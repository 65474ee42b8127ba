"""The bytes that ranks exchange, laid end to end and cut into one stripe for each rank in turn."""

import math

import numpy
from numpy.typing import NDArray

from shardload._base.config import KIB
from shardload._planning.ranges import Ints, Ranges, merged, overlaps, padded, starts_of
from shardload._types.work import GRAIN

# Each holder of a record costs its reader about as much time as this many bytes. Counting it
# keeps one rank from getting all the tiny records, and with them a piece for every other rank.
_BYTES_PER_HOLDER = 512
_NARROWEST = 16 * KIB


class Stripes:
    """Stripe `s` is read by rank `s % world_size`, in window `s // world_size`.

    `hulls` holds one range of each record, in file order. Where `is_whole` is false, only what
    some rank asks for is read. `replicated` has, in the same order, the ranges that go to all ranks
    as they lie. Their records have no `holders`, since nobody asks for them.
    """

    def __init__(
        self,
        hulls: Ranges,
        is_whole: NDArray[numpy.bool_],
        holders: Ints,
        replicated: Ranges,
        world_size: int,
        staging_bytes: int,
        least_request: int,
    ) -> None:
        record, start, stop = hulls.T
        start = start - start % GRAIN
        sizes = padded(stop - start) + _BYTES_PER_HOLDER * holders
        total = int(sizes.sum())
        # Staging holds two stripes being read, and two rounds, each going out and coming in.
        self.round_bytes = staging_bytes // 8 // GRAIN * GRAIN
        self.windows = math.ceil(total / (world_size * 2 * self.round_bytes))
        even = padded(math.ceil(total / (world_size * max(1, self.windows))))
        self.width: int = min(2 * self.round_bytes, max(_NARROWEST, even))
        self.world_size, self.least_request = world_size, least_request
        by_record = numpy.argsort(record)
        self._records, self._shifts = record[by_record], (starts_of(sizes) - start)[by_record]
        self.replicated, self.are_all_replicated = replicated, len(replicated) == len(hulls)
        self._whole = hulls[is_whole]
        self._edges = numpy.arange(0, total + self.width, self.width)

    def positions(self, record: Ints, offset: Ints) -> Ints:
        """Where bytes of records lie, among all that are exchanged."""
        return self._shifts[numpy.searchsorted(self._records, record)] + offset

    def cut(self, ranges: Ranges) -> tuple[Ints, Ints, Ranges]:
        """The parts of `ranges` in each stripe: whose part each is, its stripe, and the part."""
        return self.clip(ranges, self._edges[:-1], self._edges[1:])

    def clip(self, ranges: Ranges, starts: Ints, stops: Ints) -> tuple[Ints, Ints, Ranges]:
        """The same, for any spans of positions that are sorted and apart."""
        record, start, stop = ranges.T
        shift = self.positions(record, numpy.zeros_like(start))
        which, span = overlaps(shift + start, shift + stop, starts, stops)
        low = numpy.maximum(start[which], starts[span] - shift[which])
        high = numpy.minimum(stop[which], stops[span] - shift[which])
        return which, span, numpy.column_stack((record[which], low, high))

    def within(self, ranges: Ranges, bounds: Ranges) -> tuple[Ints, Ranges]:
        """The parts of `ranges` in `bounds`, which do not overlap, and whose part each is."""
        record, start, stop = bounds.T
        starts, stops = (numpy.sort(self.positions(record, edge)) for edge in (start, stop))
        which, _, parts = self.clip(ranges, starts, stops)
        return which, parts

    def to_read(self, asked: Ranges) -> tuple[Ints, Ranges]:
        """In file order, each range that is read, and its stripe."""
        ranges = merged(numpy.concatenate((self._whole, self.replicated, asked)))
        _, stripe, parts = self.cut(ranges[numpy.argsort(self.positions(*ranges.T[:2]))])
        return stripe, parts

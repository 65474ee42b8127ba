"""Which records are read straight into place, and which in stripes. Every rank finds the same."""

import numpy
from numpy.typing import NDArray

from shardload._planning.census import VOTES_TO_STRIPE, Census, RecordTable, least_request
from shardload._planning.ranges import FINGERPRINT_MASK, Ranges, fingerprint, merged
from shardload._planning.stripes import Stripes


class Division:
    """A record is read whole, so that its CRC can be checked, unless every rank may skip some."""

    def __init__(self, table: RecordTable, census: Census, world_size: int, staging: int) -> None:
        holders, skips, votes, edges = census.sums
        self.table, self.world_size = table, world_size
        self._start, self._stop = -census.maxima[0], census.maxima[1]
        is_tiled = edges & FINGERPRINT_MASK == fingerprint(self._start, self._stop)
        # A deflated record can only be read from its start, so each of its holders reads it all.
        is_shared = (holders > 1) & ~table.is_deflated
        self._is_whole = (skips < world_size) | table.is_indivisible
        self._is_striped = (is_shared & ~is_tiled) | (
            (votes >= VOTES_TO_STRIPE) & ~table.is_deflated
        )
        self._is_private = ~is_shared & ~self._is_striped
        # Records of which no one rank sees all the receipts, and those read only in part.
        self.crossing: list[int] = table.index[~self._is_private].tolist()
        self.partial = frozenset(table.index[~self._is_whole & (holders > 0)].tolist())
        rows = numpy.flatnonzero(self._is_striped)
        rows = rows[numpy.lexsort((table.offset[rows], table.file[rows]))]
        is_whole = self._is_whole[rows]
        start = numpy.where(is_whole, 0, self._start[rows])
        stop = numpy.where(is_whole, table.nbytes[rows], self._stop[rows])
        hulls = numpy.column_stack((table.index[rows], start, stop))
        least = least_request(table, world_size)
        self.stripes = Stripes(hulls, is_whole, holders[rows], world_size, staging, least)

    def is_striped(self, ranges: Ranges) -> NDArray[numpy.bool_]:
        return self._is_striped[self.table.rows_of(ranges[:, 0])]

    def direct(self, wanted: Ranges) -> Ranges:
        """What a rank that wants these ranges reads for itself, in file order."""
        record, start, stop = wanted[~self.is_striped(wanted)].T
        rows = self.table.rows_of(record)
        is_whole, is_private = self._is_whole[rows], self._is_private[rows]
        start = numpy.where(is_whole & (is_private | (start == self._start[rows])), 0, start)
        is_last = is_whole & (is_private | (stop == self._stop[rows]))
        stop = numpy.where(is_last, self.table.nbytes[rows], stop)
        return self.table.in_file_order(merged(numpy.column_stack((record, start, stop))))

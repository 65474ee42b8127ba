"""Which records are read straight into place, and which in stripes. Every rank finds the same.

It follows from a census: a few numbers for each record, which add up over the ranks.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy
from numpy.typing import NDArray

from shardload._base.config import KIB, MIB, Config
from shardload._planning.ranges import FINGERPRINT_MASK, Ints, Ranges, fingerprint, merged
from shardload._planning.stripes import Stripes
from shardload._types.manifest import Manifest

# So many small requests cost less than an exchange. A rank that needs more than its share of them
# has one vote to stripe their records, and one that alone needs more has all the votes it takes.
_FEW_REQUESTS, _VOTES_TO_STRIPE = 64, 2
_LEAST_REPLICATED = 256 * KIB
_NEVER = -(1 << 62)


class RecordTable:
    """The records that a load may touch, as columns. `scope` is the same on every rank."""

    def __init__(self, manifest: Manifest, scope: Sequence[int] | None = None) -> None:
        records = manifest.records if scope is None else [manifest.records[i] for i in scope]
        self.index = numpy.arange(len(records)) if scope is None else _column(scope)
        self.file = _column([record.file for record in records])
        self.offset = _column([record.offset for record in records])
        self.nbytes = _column([record.nbytes for record in records])
        self.is_deflated = _column([r.deflated_bytes is not None for r in records]).astype(bool)
        self.is_indivisible = _column([r.is_indivisible for r in records]).astype(bool)
        self.is_local = manifest.store.is_local

    def rows_of(self, records: Ints) -> Ints:
        return numpy.searchsorted(self.index, records)

    def in_file_order(self, ranges: Ranges) -> Ranges:
        rows = self.rows_of(ranges[:, 0])
        return ranges[numpy.lexsort((self.offset[rows] + ranges[:, 1], self.file[rows]))]


class Census(NamedTuple):
    """The world's is the sum of the ranks' `sums`, and the maximum of their `maxima`."""

    sums: Ints  # by record: ranks that want it, that may skip some, votes to stripe, fingerprint
    maxima: Ints  # by record: minus the first wanted byte, and the end of the last

    @classmethod
    def of_ranks(
        cls,
        table: RecordTable,
        wanted: Sequence[Ranges],
        skipped: Collection[int],
        world_size: int,
        config: Config,
    ) -> "Census":
        """Of some of the world's ranks. `wanted` has the merged ranges of each."""
        sums = numpy.zeros((4, len(table.index)), numpy.int64)
        maxima = numpy.full((2, len(table.index)), _NEVER)
        holders, skips, votes, edges = sums
        if skipped:
            skips += len(wanted) * numpy.isin(table.index, _column(list(skipped)))
        for ranges in wanted:
            rows, start, stop = table.rows_of(ranges[:, 0]), ranges[:, 1], ranges[:, 2]
            holders[rows] += 1  # once, however often a row is listed
            if world_size > 1:
                in_small_runs, count = _small_runs(table, ranges, world_size, config.gap_bytes)
                is_over_share = count > max(2, _FEW_REQUESTS // world_size)
                votes[in_small_runs] += _VOTES_TO_STRIPE if count > _FEW_REQUESTS else is_over_share
            numpy.add.at(edges, rows, fingerprint(start, stop))
            numpy.maximum.at(maxima[0], rows, -start)
            numpy.maximum.at(maxima[1], rows, stop)
        edges &= FINGERPRINT_MASK
        return cls(sums, maxima)


class ReadStrategy:
    """A record is read whole, so that its CRC can be checked, unless every rank may skip some."""

    def __init__(self, table: RecordTable, census: Census, world_size: int, staging: int) -> None:
        holders, skips, votes, edges = census.sums
        self.table, self.world_size = table, world_size
        self._start, self._stop = -census.maxima[0], census.maxima[1]
        once = fingerprint(self._start, self._stop)
        is_tiled = edges & FINGERPRINT_MASK == once
        is_tiled_by_each = (edges - world_size * once) & FINGERPRINT_MASK == 0
        # A deflated record can only be read from its start, so each of its holders reads it all.
        is_shared = (holders > 1) & ~table.is_deflated
        self._is_whole = (skips < world_size) | table.is_indivisible
        self._is_striped = (is_shared & ~is_tiled) | (
            (votes >= _VOTES_TO_STRIPE) & ~table.is_deflated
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
        least = _least_request(table, world_size)
        wanted = numpy.column_stack((table.index[rows], self._start[rows], self._stop[rows]))
        goes_to_all = _worth_replicating(wanted, is_tiled_by_each[rows], staging)
        askers = numpy.where(goes_to_all, 0, holders[rows])
        self.stripes = Stripes(
            hulls, is_whole, askers, wanted[goes_to_all], world_size, staging, least
        )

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


def _worth_replicating(
    wanted: Ranges, is_for_all: NDArray[numpy.bool_], staging: int
) -> NDArray[numpy.bool_]:
    """Each run of neighbours takes a collective, so a short one among shards travels with those."""
    sizes, runs = (wanted[:, 2] - wanted[:, 1]) * is_for_all, numpy.cumsum(~is_for_all)
    least = 0 if is_for_all.all() else min(_LEAST_REPLICATED, staging // 512)
    return (sizes > 0) & (numpy.bincount(runs, sizes)[runs] >= least)


def _least_request(table: RecordTable, world_size: int) -> int:
    """The smallest request worth making. A bucket limits the requests of all ranks together."""
    return max(256 * KIB, 0 if table.is_local else min(32 * MIB, world_size * 128 * KIB))


def _small_runs(table: RecordTable, wanted: Ranges, world_size: int, gap: int) -> tuple[Ints, int]:
    """The rows of the records that this rank would need small requests for, and how many."""
    if not len(wanted):
        return wanted[:, 0], 0
    record, start, stop = table.in_file_order(wanted).T
    rows = table.rows_of(record)
    file, first, last = table.file[rows], table.offset[rows] + start, table.offset[rows] + stop
    is_head = numpy.concatenate(([True], (file[1:] != file[:-1]) | (first[1:] - last[:-1] > gap)))
    sizes = numpy.add.reduceat(stop - start, numpy.flatnonzero(is_head))
    is_small = sizes < _least_request(table, world_size)
    return rows[is_small[numpy.cumsum(is_head) - 1]], int(is_small.sum())


def _column(values: Sequence[int]) -> Ints:
    return numpy.array(values, numpy.int64)

"""A few numbers for each record, which add up over the ranks to say how the world wants it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy

from shardload._base.config import KIB, MIB, Config
from shardload._planning.ranges import FINGERPRINT_MASK, Ints, Ranges, fingerprint
from shardload._types.manifest import Manifest

# So many small requests cost less than an exchange. A rank that needs more than its share of them
# has one vote to stripe their records, and one that alone needs more has all the votes it takes.
_FEW_REQUESTS, VOTES_TO_STRIPE = 64, 2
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
                votes[in_small_runs] += VOTES_TO_STRIPE if count > _FEW_REQUESTS else is_over_share
            numpy.add.at(edges, rows, fingerprint(start, stop))
            numpy.maximum.at(maxima[0], rows, -start)
            numpy.maximum.at(maxima[1], rows, stop)
        edges &= FINGERPRINT_MASK
        return cls(sums, maxima)


def least_request(table: RecordTable, world_size: int) -> int:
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
    is_small = sizes < least_request(table, world_size)
    return rows[is_small[numpy.cumsum(is_head) - 1]], int(is_small.sum())


def _column(values: Sequence[int]) -> Ints:
    return numpy.array(values, numpy.int64)

"""Byte ranges of records, many at once: arrays with the columns record, start and stop."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy
from numpy.typing import NDArray

from shardload._types.work import GRAIN

Ints = NDArray[numpy.int64]
Ranges = Ints

# Sums of this many bits from 32,768 ranks still fit in an int64.
FINGERPRINT_MASK = (1 << 48) - 1


def ranges_of(spans: Iterable[Sequence[Any]]) -> Ranges:
    """Of read items, chunks or receipts."""
    flat = chain.from_iterable(span[:3] for span in spans)
    return numpy.fromiter(flat, numpy.int64).reshape(-1, 3)


def merged(ranges: Ranges) -> Ranges:
    """In order, with those that touch or overlap joined."""
    if len(ranges) < 2:
        return ranges
    record, start, stop = ranges[numpy.lexsort((ranges[:, 1], ranges[:, 0]))].T
    is_first = numpy.concatenate(([True], record[1:] != record[:-1]))
    # With the records laid end to end, one running maximum serves for all of them.
    sizes = numpy.maximum.reduceat(stop, numpy.flatnonzero(is_first)) + 1
    base = starts_of(sizes)[numpy.cumsum(is_first) - 1]
    reach = numpy.maximum.accumulate(base + stop)
    heads = numpy.flatnonzero(numpy.concatenate(([True], (base + start)[1:] > reach[:-1])))
    return numpy.column_stack((record[heads], start[heads], numpy.maximum.reduceat(stop, heads)))


def starts_of(sizes: Ints) -> Ints:
    """Where each part starts, when they are laid end to end."""
    return numpy.cumsum(sizes) - sizes


def overlaps(low: Ints, high: Ints, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    """Each (i, j) where low[i]:high[i] meets starts[j]:stops[j], which are sorted and apart."""
    first = numpy.searchsorted(stops, low, "right")
    counts = numpy.searchsorted(starts, high) - first
    which = numpy.repeat(numpy.arange(len(low)), counts)
    return which, (first - starts_of(counts))[which] + numpy.arange(len(which))


def padded(nbytes: Any) -> Any:
    return nbytes + -nbytes % GRAIN


def fingerprint(start: Ints, stop: Ints) -> Ints:
    """Adds up, under the mask, to that of a range exactly when the parts tile that range.

    Each inner edge is then added once and taken away once. So ranks can tell by one sum that
    their ranges leave no gap and no overlap, and nobody has to hold them all.
    """
    return (_scrambled(stop) - _scrambled(start)) & FINGERPRINT_MASK


def _scrambled(values: Ints) -> Ints:
    """SplitMix64's finalizer."""
    bits = values.astype(numpy.uint64) + 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return ((bits ^ (bits >> 31)) >> 16).astype(numpy.int64)

"""Pieces: the part of one read item that lies in one stripe, as its reader is told of it."""

from collections.abc import Sequence
from typing import Any

import numpy
from numpy.typing import NDArray

from shardload._planning.ranges import Ints, Ranges, ranges_of
from shardload._planning.stripes import Stripes
from shardload._types.work import ReadItem

# Of the bytes start:stop of the record, those travel that lie in the first `run` of each `period`,
# counted from `origin`. So a column shard needs only a slice of each row.
_FIELDS = "peer", "window", "item", "record", "start", "stop", "origin", "run", "period"
PIECE = numpy.dtype([(name, numpy.int64) for name in _FIELDS])
Pieces = NDArray[Any]


def pieces_for(items: Sequence[ReadItem], stripes: Stripes) -> tuple[list[ReadItem], Pieces]:
    """The pieces to ask each reader for, and the items as they apply to the bytes that travel."""
    packings = [_packed(item) for item in items]
    steps = numpy.array([packing[1:] for packing in packings], numpy.int64).reshape(-1, 2)
    ranges = ranges_of(items)
    which, stripe, parts = stripes.cut(ranges)
    pieces = numpy.empty(len(which), PIECE)
    pieces["window"], pieces["peer"] = numpy.divmod(stripe, stripes.world_size)
    pieces["item"], pieces["origin"] = which, ranges[which, 1]
    pieces["record"], pieces["start"], pieces["stop"] = parts.T
    pieces["run"], pieces["period"] = steps[which].T
    return [packing[0] for packing in packings], pieces


def ranges_in(pieces: Pieces) -> Ranges:
    return numpy.column_stack((pieces["record"], pieces["start"], pieces["stop"]))


def within(pieces: Pieces, ranges: Ranges, stripes: Stripes) -> Pieces:
    """The parts of `pieces` in `ranges`, which do not overlap."""
    record, start, stop = ranges.T
    starts, stops = (numpy.sort(stripes.positions(record, edge)) for edge in (start, stop))
    which, _, parts = stripes.clip(ranges_in(pieces), starts, stops)
    clipped = pieces[which]
    clipped["start"], clipped["stop"] = parts[:, 1], parts[:, 2]
    return clipped


def packed_offsets(pieces: Pieces, edge: str) -> Ints:
    """How many of its item's bytes travel before each piece's "start" or "stop"."""
    rows, rest = numpy.divmod(pieces[edge] - pieces["origin"], pieces["period"])
    return rows * pieces["run"] + numpy.minimum(rest, pieces["run"])


def _packed(item: ReadItem) -> tuple[ReadItem, int, int]:
    """The item over its record with the gaps taken out, then the run and the period in bytes."""
    region, size = item.region, item.dtype.itemsize
    if region is None:
        return item, 1, 1
    steps = sorted((step, n) for step, n in zip(region.stride, region.shape, strict=True) if n > 1)
    extent, run, period = 1, 1, 1
    for index, (step, count) in enumerate(steps):
        if extent * period < run * step and not any(wider % step for wider, _ in steps[index:]):
            run, period = extent, step
        extent += (count - 1) * step
    if run == period:
        return item, 1, 1
    stride = tuple(step // period * run if step >= period else step for step in region.stride)
    region = region._replace(stride=stride)
    return item._replace(stop=region.reach * size, region=region), run * size, period * size

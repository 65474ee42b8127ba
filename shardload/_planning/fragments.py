"""Fragments: the part of one read item that lies in one stripe, as its reader is told of it."""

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
FRAGMENT = numpy.dtype([(name, numpy.int64) for name in _FIELDS])
Fragments = NDArray[Any]


def fragments_for(items: Sequence[ReadItem], stripes: Stripes) -> tuple[list[ReadItem], Fragments]:
    """What to ask each reader for, and the items as they apply to the bytes that travel."""
    packings = [_packed(item) for item in items]
    steps = numpy.array([packing[1:] for packing in packings], numpy.int64).reshape(-1, 2)
    ranges = ranges_of(items)
    which, stripe, parts = stripes.cut(ranges)
    fragments = numpy.empty(len(which), FRAGMENT)
    fragments["window"], fragments["peer"] = numpy.divmod(stripe, stripes.world_size)
    fragments["item"], fragments["origin"] = which, ranges[which, 1]
    fragments["record"], fragments["start"], fragments["stop"] = parts.T
    fragments["run"], fragments["period"] = steps[which].T
    return [packing[0] for packing in packings], fragments


def ranges_in(fragments: Fragments) -> Ranges:
    return numpy.column_stack((fragments["record"], fragments["start"], fragments["stop"]))


def within(fragments: Fragments, ranges: Ranges, stripes: Stripes) -> Fragments:
    """The parts of `fragments` in `ranges`, which do not overlap."""
    which, parts = stripes.within(ranges_in(fragments), ranges)
    clipped = fragments[which]
    clipped["start"], clipped["stop"] = parts[:, 1], parts[:, 2]
    return clipped


def packed_offsets(fragments: Fragments, edge: str) -> Ints:
    """How many of its item's bytes travel before each fragment's "start" or "stop"."""
    rows, rest = numpy.divmod(fragments[edge] - fragments["origin"], fragments["period"])
    return rows * fragments["run"] + numpy.minimum(rest, fragments["run"])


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

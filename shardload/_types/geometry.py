"""Boxes of elements, and where they lie in a record. All ranges are half-open."""

import functools
import math
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, starmap
from typing import Generic, NamedTuple, Protocol, TypeVar

Shape = tuple[int, ...]


class Box(NamedTuple):
    origin: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + n) for at, n in zip(self.origin, self.shape, strict=True))

    def overlap(self, other: "Box") -> "Box | None":
        origin = tuple(map(max, self.origin, other.origin))
        ends = map(min, add(self.origin, self.shape), add(other.origin, other.shape))
        shape = subtract(tuple(ends), origin)
        return Box(origin, shape) if min(shape, default=1) > 0 else None


class Region(NamedTuple):
    """Strided elements of a record, counted in elements."""

    offset: int
    shape: Shape
    stride: Shape

    @property
    def reach(self) -> int:
        """One past the last element. The region must not be empty."""
        last = self.offset
        for size, step in zip(self.shape, self.stride, strict=True):
            last += (size - 1) * step
        return last + 1

    @property
    def is_contiguous(self) -> bool:
        dense = contiguous_stride(self.shape)
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.stride, dense, strict=True))

    def part(self, box: Box) -> "Region":
        shift = sum(starmap(operator.mul, zip(box.origin, self.stride, strict=True)))
        return Region(self.offset + shift, box.shape, self.stride)

    def boxes_within(self, low: int, high: int) -> Iterator[Box]:
        """Disjoint boxes that hold exactly the elements stored at low <= position < high."""
        pending = [Box.whole(self.shape)]
        while pending:
            box = pending.pop()
            part = self.part(box)
            first, reach = part.offset, part.reach
            if reach <= low or first >= high:
                continue
            if low <= first and reach <= high:
                yield box
                continue
            # Along the widest stride, a run of slices lies inside and a few straddle each end.
            step, dim = max((s, d) for d, s in enumerate(self.stride) if box.shape[d] > 1)
            size = box.shape[dim]
            depth = reach - first - (size - 1) * step
            touching = range(
                max(0, (low - first - depth) // step + 1), min(size, -((first - high) // step))
            )
            inside = range(
                max(0, -((first - low) // step)), min(size, (high - first - depth) // step + 1)
            )
            if inside:
                yield _narrow(box, dim, inside.start, len(inside))
                edges = [*range(touching.start, inside.start), *range(inside.stop, touching.stop)]
            else:
                edges = list(touching)
            pending += (_narrow(box, dim, index, 1) for index in edges)


def _narrow(box: Box, dim: int, start: int, size: int) -> Box:
    origin, shape = list(box.origin), list(box.shape)
    origin[dim] += start
    shape[dim] = size
    return Box(tuple(origin), tuple(shape))


def add(left: Shape, right: Shape) -> Shape:
    return tuple(starmap(operator.add, zip(left, right, strict=True)))


def subtract(left: Shape, right: Shape) -> Shape:
    return tuple(starmap(operator.sub, zip(left, right, strict=True)))


@functools.lru_cache(maxsize=4096)  # a model has few shapes, and many tensors
def contiguous_stride(shape: Shape) -> Shape:
    stride, step = [], 1
    for size in reversed(shape):
        stride.append(step)
        step *= max(size, 1)
    return tuple(reversed(stride))


def chunk_range(size: int, count: int, index: int) -> range:
    """Part `index` of `count`, as `torch.chunk` and FSDP2 cut: late parts are short or empty."""
    step = math.ceil(size / count)
    return range(min(size, index * step), min(size, (index + 1) * step))


def merge_spans(spans: Iterable[tuple[int, int]], gap: int) -> list[tuple[int, int]]:
    """Join spans at most `gap` apart. 0 joins those that touch; -1 only those that overlap."""
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if merged and start - merged[-1][1] <= gap:
            merged[-1] = merged[-1][0], max(stop, merged[-1][1])
        else:
            merged.append((start, stop))
    return merged


class _Spanning(Protocol):
    @property
    def start(self) -> int: ...
    @property
    def stop(self) -> int: ...


T = TypeVar("T", bound=_Spanning)


class SpanIndex(Generic[T]):
    """Finds the items that overlap a range, without scanning a flat storage's every view."""

    def __init__(self, items: Iterable[T]) -> None:
        self._items = sorted(items, key=lambda item: item.start)
        self._starts = [item.start for item in self._items]
        self._furthest = list(accumulate((item.stop for item in self._items), max))

    def overlapping(self, start: int, stop: int) -> list[T]:
        near = self._items[bisect_right(self._furthest, start) : bisect_left(self._starts, stop)]
        return [item for item in near if item.stop > start]

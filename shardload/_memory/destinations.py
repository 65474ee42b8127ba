"""A rank's targets, and how bytes of a record get into them."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch

from shardload._native.objects import bytes_of
from shardload._types.geometry import Box, Region, SpanIndex, add, contiguous_stride
from shardload._types.work import NOWHERE, ReadItem

# Copies go through these, because some dtypes have no copy kernel, and NaNs must keep their bits.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class Destinations:
    # Whether each reader calls `place` itself, as suits one that waits for a disk.
    is_for_any_thread = False

    def __init__(self, targets: Sequence[torch.Tensor], items: Sequence[ReadItem]) -> None:
        self.targets = targets
        self._items: dict[int, list[ReadItem]] = defaultdict(list)
        for item in items:
            if item.target != NOWHERE:
                self._items[item.record].append(item)
        self._indexes = {i: SpanIndex(found) for i, found in self._items.items() if len(found) > 1}
        # Here, since asking lets go of the interpreter lock, and a reader would queue for it.
        boxed = {item.target for item in items if item.region and item.target != NOWHERE}
        self._have_bits = {i for i in boxed if targets[i].is_conj() or targets[i].is_neg()}

    def items_in(self, record: int, start: int, stop: int) -> list[ReadItem]:
        if index := self._indexes.get(record):
            return index.overlapping(start, stop)
        found = self._items.get(record)
        return found if found and found[0].start < stop and start < found[0].stop else []

    def host_memory(self, item: ReadItem, start: int, stop: int) -> memoryview | None:
        """Where these bytes of the record belong, if they lie just so in one CPU target."""
        target = self.targets[item.target]
        if not (target.is_cpu and item.start <= start and stop <= item.stop):
            return None
        if item.dtype != target.dtype or (first := self._linear_offset(item)) is None:
            return None
        at = first * item.dtype.itemsize + start - item.start
        return bytes_of(target)[at : at + stop - start]

    def place(self, item: ReadItem, data: torch.Tensor, start: int) -> None:
        """Copy what `item` needs from `data`, which holds the record's bytes from `start` on."""
        target, size = self.targets[item.target], item.dtype.itemsize
        low, high = max(start, item.start), min(start + len(data), item.stop)
        values = _typed(data[low - start : high - start], item.dtype)
        if (first := self._linear_offset(item)) is not None:
            at = first + (low - item.start) // size
            _copy(target.view(-1)[at : at + len(values)], values, None)
            return
        shape, first = tuple(target.shape), low // size
        region = item.region or Region(item.start // size, shape, contiguous_stride(shape))
        for box in region.boxes_within(first, first + len(values)):
            offset = int(values.storage_offset()) + region.part(box).offset - first
            where = Box(add(item.origin, box.origin), box.shape) if item.region else box
            part = values.as_strided(box.shape, region.stride, offset)
            _copy(target[where.slices], part, item.bits)

    def _linear_offset(self, item: ReadItem) -> int | None:
        """Where in the flattened target the elements start, if they lie there in stored order."""
        if not (target := self.targets[item.target]).is_contiguous():
            return None
        if (region := item.region) is None:
            return 0
        if item.bits or item.target in self._have_bits:
            return None
        if region.stride == target.stride() and region.shape == target.shape:
            return 0
        if not region.is_contiguous:
            return None
        stride = contiguous_stride(tuple(target.shape))
        if not Region(0, region.shape, stride).is_contiguous:
            return None
        return sum(map(math.prod, zip(item.origin, stride, strict=True)))


def _typed(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Bytes as elements. Some formats align nothing, and torch reads only aligned elements."""
    return (data.clone() if data.storage_offset() % dtype.itemsize else data).view(dtype)


def _as_bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_BITS[tensor.dtype.itemsize])


def _copy(target: torch.Tensor, values: torch.Tensor, bits: dict[str, bool] | None) -> None:
    if bits:
        values = values.conj() if "conj" in bits else values
        values = values.neg() if "neg" in bits else values
    elif target.dtype == values.dtype and not (target.is_conj() or target.is_neg()):
        target, values = _as_bits(target), _as_bits(values)
    target.copy_(values, non_blocking=target.is_cuda)

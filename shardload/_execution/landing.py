"""A rank's targets, and how bytes of a record get into them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from shardload._execution.memory import bytes_of
from shardload._types.geometry import Box, Region, SpanIndex, add, contiguous_stride
from shardload._types.work import NOWHERE, Want

# Copies go through these, because some dtypes have no copy kernel, and NaNs must keep their bits.
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}


class Landing:
    def __init__(self, targets: Sequence[torch.Tensor], wants: Sequence[Want]) -> None:
        self.targets = targets
        self._wants: dict[int, list[Want]] = defaultdict(list)
        for want in wants:
            if want.target != NOWHERE:
                self._wants[want.record].append(want)
        self._indexes = {i: SpanIndex(found) for i, found in self._wants.items() if len(found) > 1}

    def wants_in(self, record: int, start: int, stop: int) -> list[Want]:
        if index := self._indexes.get(record):
            return index.overlapping(start, stop)
        found = self._wants.get(record)
        return found if found and found[0].start < stop and start < found[0].stop else []

    def host_memory(self, want: Want, start: int, stop: int) -> memoryview | None:
        """Where these bytes of the record belong, if they lie just so in one CPU target."""
        target = self.targets[want.target]
        if not (target.is_cpu and want.start <= start and stop <= want.stop):
            return None
        if want.dtype != target.dtype or (first := _linear_offset(want, target)) is None:
            return None
        at = first * want.dtype.itemsize + start - want.start
        return bytes_of(target)[at : at + stop - start]

    def place(self, want: Want, data: torch.Tensor, start: int) -> None:
        """Copy what `want` needs from `data`, which holds the record's bytes from `start` on."""
        target, size = self.targets[want.target], want.dtype.itemsize
        low, high = max(start, want.start), min(start + len(data), want.stop)
        values = typed(data[low - start : high - start], want.dtype)
        if (first := _linear_offset(want, target)) is not None:
            at = first + (low - want.start) // size
            _copy(target.view(-1)[at : at + len(values)], values, None)
            return
        for box, part in boxes_of(want, values, low, tuple(target.shape)):
            self.place_box(want, box, part)

    def place_box(self, want: Want, box: Box, values: torch.Tensor) -> None:
        target = self.targets[want.target]
        where = Box(add(want.origin, box.origin), box.shape) if want.region else box
        _copy(target[where.slices], values, want.bits)


def typed(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Bytes as elements. Some formats align nothing, and torch reads only aligned elements."""
    return (data.clone() if data.storage_offset() % dtype.itemsize else data).view(dtype)


def boxes_of(
    want: Want, values: torch.Tensor, start: int, shape: tuple[int, ...] = ()
) -> Iterator[tuple[Box, torch.Tensor]]:
    """The wanted elements among `values`, which begin at byte `start` of the record."""
    size = want.dtype.itemsize
    region = want.region or Region(want.start // size, shape, contiguous_stride(shape))
    first = start // size
    for box in region.boxes_within(first, first + len(values)):
        offset = int(values.storage_offset()) + region.part(box).offset - first
        yield box, values.as_strided(box.shape, region.stride, offset)


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_BITS[tensor.dtype.itemsize])


def _linear_offset(want: Want, target: torch.Tensor) -> int | None:
    """Where in the flattened target the elements start, if they lie there in stored order."""
    if not target.is_contiguous():
        return None
    if (region := want.region) is None:
        return 0
    if want.bits or target.is_conj() or target.is_neg() or not region.is_contiguous:
        return None
    stride = contiguous_stride(tuple(target.shape))
    if not Region(0, region.shape, stride).is_contiguous:
        return None
    return sum(map(math.prod, zip(want.origin, stride, strict=True)))


def _copy(target: torch.Tensor, values: torch.Tensor, bits: dict[str, bool] | None) -> None:
    if bits:
        values = values.conj() if "conj" in bits else values
        values = values.neg() if "neg" in bits else values
    elif target.dtype == values.dtype and not (target.is_conj() or target.is_neg()):
        target, values = as_bits(target), as_bits(values)
    target.copy_(values, non_blocking=target.is_cuda)

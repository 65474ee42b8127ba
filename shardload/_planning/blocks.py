"""Blocks: runs of a record that a rank mirrors in memory, so that views of them still share it."""

import functools
import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch

from shardload._planning.quantization import never_cast
from shardload._planning.selection import Selected, can_cast
from shardload._types import tree
from shardload._types.geometry import Box, Region, Shape, contiguous_stride, merge_spans
from shardload._types.manifest import TensorInfo
from shardload._types.tree import Dense, Tiled, View
from shardload._types.work import ReadItem, Share, Slot, Target

# Most of a large checkpoint's tensors are alike, so their descriptions need be made only once.
_shared_target = functools.lru_cache(256)(Target)
_shared_region = functools.lru_cache(256)(Region)


class Block(NamedTuple):
    record: int
    start: int
    stop: int


class Blocks:
    """A block is a whole record, unless the record is partly left out or over `largest` bytes."""

    def __init__(self, selected: Selected, tensors: Iterable[TensorInfo], largest: float) -> None:
        self._records, self._dtype = selected.manifest.records, selected.dtype
        self._never_cast = never_cast(selected.manifest) if self._dtype else frozenset()
        large = (i for i, record in enumerate(self._records) if record.nbytes > largest)
        divisible = selected.skipped.union(large if largest < math.inf else ())
        views: dict[int, list[View]] = defaultdict(list)
        for info in tensors if divisible else ():
            for part in info.parts:
                for view in (part,) if isinstance(part, View) else (p.view for p in part.pieces):
                    if view.record in divisible:
                        views[view.record].append(view)
        self._tiles = {
            record: merge_spans((span_of(view) for view in found if 0 not in view.shape), -1)
            for record, found in views.items()
            if (len(found) > 1 or record in selected.skipped)
            and len({view.dtype.itemsize for view in found}) == 1
        }

    def of(self, view: View) -> Block:
        if (tiles := self._tiles.get(view.record)) is None:
            return Block(view.record, 0, self._records[view.record].nbytes)
        if 0 in view.shape:
            return Block(view.record, 0, 0)
        start = view.offset * view.dtype.itemsize
        return Block(view.record, *tiles[bisect_right(tiles, start, key=lambda t: t[0]) - 1])

    def mirror(self, tensors: Iterable[TensorInfo], share: Share) -> Share:
        """Add `tensors` to `share`, laid out as they were saved."""
        targets: dict[tuple[Block, torch.dtype | None], int] = {}
        for info in tensors:
            share.tensors.append(info)
            cast = self.cast_parts(info) if self._dtype else ()
            for part in info.parts:
                dtype = self._dtype if self._dtype and part in cast else part.dtype
                if part in share.slots:
                    continue
                if isinstance(part, Tiled):
                    whole, saved_on = Box.whole(part.shape), self._location_of(part)
                    share.slots[part] = box_slot(share, part, whole, dtype, saved_on)
                else:
                    share.slots[part] = self._view_slot(share, targets, part, dtype)
        return share

    def _location_of(self, tiled: Tiled) -> str:
        """Dequantized values belong where their codes were saved from."""
        codes = (piece.view for piece in tiled.pieces[:1] if piece.view.scaling)
        return next((self._records[view.record].location for view in codes), "cpu")

    def dtype_of(self, info: TensorInfo, part: Dense) -> torch.dtype:
        return self._dtype if self._dtype and part in self.cast_parts(info) else part.dtype

    def cast_parts(self, info: TensorInfo) -> set[Dense]:
        # The insides of these calls, such as scales, must keep their dtypes.
        parts = tree.dense_in(info.node, skip=(tree.QUANTIZED, tree.WRAPPER))
        floating = {p for p in parts if can_cast(p.dtype) and p not in self._never_cast}
        return {p for p in floating if not (type(p) is View and p.is_storage)}

    def _view_slot(
        self,
        share: Share,
        targets: dict[tuple[Block, torch.dtype | None], int],
        view: View,
        dtype: torch.dtype,
    ) -> Slot:
        block, size = self.of(view), view.dtype.itemsize
        record, start, stop = block
        key = block, None if dtype == view.dtype else view.dtype
        if (target := targets.get(key)) is None:
            shape: Shape
            stored, count = view.dtype, (stop - start) // size
            if dtype != stored:
                stop, kind, shape = start + count * size, dtype, (count,)
            elif view.is_storage or count * size != stop - start:
                stored, kind, shape = torch.uint8, torch.uint8, (stop - start,)
            else:  # where one tensor fills its record, the target is that tensor
                fills = math.prod(view.shape) == count and not view.offset
                fills = fills and view.stride == contiguous_stride(view.shape)
                kind, shape = dtype, view.shape if fills else (count,)
            location = self._records[record].location
            target = targets[key] = share.demand.add_target(_shared_target(kind, shape, location))
            if stop > start:
                share.demand.items.append(ReadItem(record, start, stop, target, stored))
        offset = max(0, view.offset - start // size)
        return Slot(target, dtype, _shared_region(offset, view.shape, view.stride), view.bits)


def box_slot(
    share: Share, dense: Dense, box: Box, dtype: torch.dtype, location: str = "cpu"
) -> Slot:
    """Add a target that holds `box` of a saved tensor, contiguously."""
    target = share.demand.add_target(Target(dtype, box.shape, location))
    share.demand.add_box(dense, box, target, (0,) * len(box.shape))
    return Slot(target, dtype, Region(0, box.shape, contiguous_stride(box.shape)))


def span_of(view: View) -> tuple[int, int]:
    if 0 in view.shape:
        return 0, 0
    return view.offset * view.dtype.itemsize, view.region.reach * view.dtype.itemsize

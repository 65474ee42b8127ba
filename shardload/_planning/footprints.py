"""What each rank of an assignment wants and holds, without making its share. For dry runs."""

import math

import numpy

from shardload._planning.blocks import span_of
from shardload._planning.ranges import Ints, Ranges, merged, ranges_of
from shardload._planning.splits import Assignment
from shardload._types.tree import pieces_of


class Footprints:
    """Under `split="rows"` the shares of all ranks are tensors times ranks, too many for a loop."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._whole = assignment, dict[int, tuple[Ranges, int]]()
        tensors, pieces = [], []
        for dtype, infos in assignment.cut.values():
            [part] = infos[0].parts
            # A scalar has no rows to cut, which a height of -1 stands for.
            height, *others = part.shape or (-1,)
            tensors.append((height, math.prod(others) * dtype.itemsize))
            for box, view in pieces_of(part):
                if 0 not in view.shape:
                    step = view.stride[0] * view.dtype.itemsize if view.shape else 0
                    rows = (box.origin[0], box.shape[0]) if view.shape else (0, 1)
                    pieces.append((view.record, *span_of(view), step, *rows, height))
        self._tensors = numpy.array(tensors, numpy.int64).reshape(-1, 2).T
        self._pieces = numpy.array(pieces, numpy.int64).reshape(-1, 7).T

    def wanted(self, rank: int) -> Ranges:
        if not self._assignment.cut:
            return merged(self._whole_tensors(rank)[0])
        record, start, stop, step, first, count, height = self._pieces
        low, high = self._rows(height, rank)
        before, after = numpy.maximum(0, low - first), numpy.maximum(0, first + count - high)
        ranges = numpy.column_stack((record, start + before * step, stop - after * step))
        ranges = ranges[before + after < count]
        return merged(numpy.concatenate((ranges, self._whole_tensors(rank)[0])))

    def memory(self, rank: int) -> int:
        height, row_bytes = self._tensors
        low, high = self._rows(height, rank)
        return int((high - low) @ row_bytes) + self._whole_tensors(rank)[1]

    def _rows(self, height: Ints, rank: int) -> tuple[Ints, Ints]:
        step = -(-height // self._assignment.world_size)
        low, high = (numpy.minimum(height, edge * step) for edge in (rank, rank + 1))
        return numpy.where(height < 0, 0, low), numpy.where(height < 0, 1, high)

    def _whole_tensors(self, rank: int) -> tuple[Ranges, int]:
        rank = 0 if self._assignment.is_same_for_all else rank
        if rank not in self._whole:
            demand = self._assignment.whole_tensors(rank).demand
            self._whole[rank] = ranges_of(demand.items), sum(t.nbytes for t in demand.targets)
        return self._whole[rank]

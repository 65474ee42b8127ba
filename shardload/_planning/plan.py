"""A dry run: what each rank would read and hold."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy

from shardload._base.config import Config
from shardload._base.pausing import gc_paused
from shardload._base.text import format_size
from shardload._planning import tuning
from shardload._planning.blocks import span_of
from shardload._planning.ranges import Ints, Ranges, merged, ranges_of
from shardload._planning.read_strategy import Census, ReadStrategy, RecordTable
from shardload._planning.requests import RequestPlanner, Requests
from shardload._planning.selection import Selected
from shardload._planning.splits import Assignment, Split
from shardload._types.tree import pieces_of
from shardload._types.work import NodeInfo

# A dry run has no cluster to ask, so each rank is taken to have a node's share of cores.
_CORES_PER_RANK = 8


@dataclass(frozen=True, repr=False)
class Plan:
    """What `plan` returns. Each list is by rank.

    Attributes:
        split: How the tensors are divided.
        bytes_per_rank: The tensor bytes that a rank reads from the store, for itself or for others.
        requests_per_rank: The requests that this takes.
        memory_per_rank: The bytes that a rank holds in the end.
        names_per_rank: The tensors that it holds, whole or in part.
    """

    split: str
    bytes_per_rank: list[int]
    requests_per_rank: list[int]
    memory_per_rank: list[int]
    names_per_rank: list[list[str]]

    @property
    def world_size(self) -> int:
        return len(self.bytes_per_rank)

    def __repr__(self) -> str:
        most = format_size(max(self.bytes_per_rank))
        return f"Plan({self.world_size} ranks, split={self.split!r}, at most {most} each)"


@gc_paused()
def make_plan(selected: Selected, split: Split, world_size: int, config: Config) -> Plan:
    assignment = Assignment(selected, split, world_size)
    footprints, ranks = Footprints(assignment), range(world_size)
    nodes = [NodeInfo(str(rank), _CORES_PER_RANK) for rank in ranks]
    nbytes, counts = [], []
    for requests in requests_by_rank(selected, list(map(footprints.wanted, ranks)), nodes, config):
        nbytes.append(sum(chunk.stop - chunk.start for chunk in requests.chunks))
        counts.append(len(requests.all))
    memory = list(map(footprints.memory, ranks))
    return Plan(split, nbytes, counts, memory, list(map(assignment.names, ranks)))


def requests_by_rank(
    selected: Selected, wanted: Sequence[Ranges], nodes: Sequence[NodeInfo], config: Config
) -> Iterator[Requests]:
    """The steps of a session, with sums in this process in place of the channel's."""
    manifest, size, table = selected.manifest, len(nodes), RecordTable(selected.manifest)
    census = Census.of_ranks(table, wanted, selected.skipped, size, config)
    strategy = ReadStrategy(table, census, size, config.staging_bytes)
    asked = numpy.concatenate([_of_records(own, strategy.partial) for own in wanted])
    stripe_of, striped = strategy.stripes.to_read(merged(asked[strategy.is_striped(asked)]))
    readers = stripe_of % size
    for rank, concurrency in enumerate(tuning.concurrencies(manifest.store, nodes, config)):
        planner, own = RequestPlanner(manifest, config, concurrency), readers == rank
        direct = strategy.direct(wanted[rank])
        yield planner.plan(direct, strategy.stripes, stripe_of[own], striped[own])


def _of_records(ranges: Ranges, records: frozenset[int]) -> Ranges:
    return ranges[[record in records for record in ranges[:, 0].tolist()] if records else []]


def smallest_world(selected: Selected, split: Split, memory: int, most: int) -> int | None:
    """The fewest ranks, up to `most`, of which none holds more than `memory` bytes."""

    def most_held(world_size: int) -> int:
        return max(
            map(Footprints(Assignment(selected, split, world_size)).memory, range(world_size))
        )

    def fits(world_size: int) -> bool:
        return most_held(world_size) <= memory

    if split == "replicate":
        return 1 if fits(1) else None
    low = high = max(1, math.ceil(most_held(1) / max(1, memory) / 2))
    while high > most or not fits(high):
        if high >= most:
            return None
        low, high = high + 1, min(most, 2 * high)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if fits(middle) else (middle + 1, high)
    return high


class Footprints:
    """What each rank of an assignment wants and holds, without making its share.

    Under `split="rows"` the shares of all ranks are tensors times ranks, too many for a loop.
    """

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
                # Nearly every rank has some rows, and so wants all of their scales.
                for dense in (view.scaling.scales, *view.scaling.unused) if view.scaling else ():
                    scales = (piece.view for piece in pieces_of(dense))
                    pieces += ((v.record, *span_of(v), 0, 0, 1, -1) for v in scales)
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

"""What a rank wants (Demand), what it asks the store for (Read), and what arrived (Receipt)."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from shardload._types.checksum import PartialCrc
from shardload._types.geometry import Box, Region, Shape, add, subtract
from shardload._types.manifest import Record, TensorInfo
from shardload._types.tree import Dense, Scaling, pieces_of

if TYPE_CHECKING:
    import torch

# Chunks are cut at multiples of the widest element from a record's start, so none is split.
GRAIN = 16
# The target of bytes that are only checked.
NOWHERE = -1


class Target(NamedTuple):
    """A tensor that a rank fills."""

    dtype: torch.dtype
    shape: Shape
    location: str = "cpu"  # the device that it was saved from

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class ReadItem(NamedTuple):
    """Bytes of a record that belong in a target.

    With no `region` they fill the whole target in order. With one, its elements go to the box of
    the same shape at `origin`.
    """

    record: int
    start: int
    stop: int
    target: int
    dtype: torch.dtype  # as stored
    region: Region | None = None
    origin: Shape = ()
    bits: dict[str, bool] | None = None
    scaled_by: tuple[Scaling, int] | None = None  # with the target that gets the scales


@dataclass(slots=True)
class Demand:
    targets: list[Target] = field(default_factory=list)
    items: list[ReadItem] = field(default_factory=list)
    scales: dict[Dense, int] = field(default_factory=dict)  # their targets

    def add_target(self, target: Target) -> int:
        self.targets.append(target)
        return len(self.targets) - 1

    def add_box(self, dense: Dense, box: Box, target: int, origin: Shape) -> None:
        """Ask for `box` of a saved tensor, to be placed at `origin` in a target.

        If it is dequantized, this adds targets for its scales.
        """
        for piece in pieces_of(dense):
            if (common := box.overlap(piece.box)) is None:
                continue
            view = piece.view
            region = view.region.part(Box(subtract(common.origin, piece.box.origin), common.shape))
            start, stop = region.offset * view.dtype.itemsize, region.reach * view.dtype.itemsize
            at = add(origin, subtract(common.origin, box.origin))
            by = view.scaling and (view.scaling, self._add_scales(view.scaling, target))
            self.items.append(
                ReadItem(view.record, start, stop, target, view.dtype, region, at, view.bits, by)
            )

    def _add_scales(self, scaling: Scaling, beside: int) -> int:
        location = self.targets[beside].location
        for dense in (scaling.scales, *scaling.unused):
            if dense not in self.scales:
                self.scales[dense] = self.add_target(Target(dense.dtype, dense.shape, location))
                whole = Box.whole(dense.shape)
                self.add_box(dense, whole, self.scales[dense], whole.origin)
        return self.scales[scaling.scales]


class Slot(NamedTuple):
    """Where a tensor lies in a target. The offset counts elements of `dtype`."""

    target: int
    dtype: torch.dtype
    region: Region
    bits: dict[str, bool] | None = None


@dataclass(slots=True)
class Share:
    """The tensors that one rank is to hold, and the bytes that make them."""

    tensors: list[TensorInfo] = field(default_factory=list)
    slots: dict[Dense, Slot] = field(default_factory=dict)
    demand: Demand = field(default_factory=Demand)


class NodeInfo(NamedTuple):
    """Where a rank runs."""

    node: str
    cores: int


class Chunk(NamedTuple):
    """Bytes of one record that one rank reads."""

    record: int
    start: int
    stop: int


class Read(NamedTuple):
    """One request: neighbouring chunks, with the headers between them."""

    file: int
    start: int
    stop: int
    chunks: tuple[Chunk, ...]
    fresh: bool = False  # an earlier reading is in doubt


class Receipt(NamedTuple):
    """What really arrived for a chunk."""

    record: int
    start: int
    stop: int
    # Of a chunk with a trailer, XOR the saved CRC, so that a sound record adds up to 0.
    crc: int
    flaw: str = ""  # what was wrong with the record's header or compression
    object_crcs: tuple[PartialCrc, ...] = ()  # towards the store's checksum of the object


class ReadTrace(NamedTuple):
    began: float  # seconds since the epoch
    seconds: float
    nbytes: int
    thread: int
    read_s: float
    check_s: float


def file_span(record: Record, start: int, stop: int) -> tuple[int, int]:
    """Where a chunk lies in its file. A record's first chunk takes in what leads up to it."""
    if stop == record.nbytes:
        stop += record.trailer_bytes
    first = record.offset + start if start else lead_start(record)
    return first, record.offset + (stop if record.deflated_bytes is None else record.deflated_bytes)


def lead_start(record: Record) -> int:
    first = record.offset - record.lead_bytes
    return min(first, record.header_offset) if record.expected_header else first

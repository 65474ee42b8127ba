"""Compares the elements of two checkpoints' tensors in bounded memory.

Holding a tensor of each at once would take twice the largest, and the two may be stored in any
order. So each is streamed alone into digests of blocks, and only unequal blocks are read again.
"""

import hashlib
import math
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy
import torch

from shardload._base.config import MIB
from shardload._base.errors import IncompleteLoadError
from shardload._base.text import quoted
from shardload._distributed.devices import CPU
from shardload._planning.blocks import box_slot
from shardload._planning.bundles import rounds_of
from shardload._read import bare_values
from shardload._read.checkpoint import Checkpoint
from shardload._read.streaming import BatchStream
from shardload._types.geometry import Box, add
from shardload._types.manifest import TensorInfo
from shardload._types.work import Share

_ROUND_BYTES = 128 * MIB  # of each checkpoint, when blocks are read again


@dataclass(frozen=True)
class ValueDiff:
    """How one tensor's elements differ.

    Attributes:
        compared_as: The narrower of its two dtypes. None for a tensor of several parts.
        differing: How many elements differ in any bit.
        elements: How many there are.
        first_at: The index of the first that differs, if any.
        max_abs_diff: The largest finite difference, if there is one.
    """

    compared_as: torch.dtype | None
    differing: int
    elements: int
    first_at: tuple[int, ...] | None
    max_abs_diff: float | None


class Part(NamedTuple):
    """One dense part of a tensor on one side. A sparse or quantized tensor has several."""

    saved_name: str
    position: int  # in the tensor's parts
    dtype: torch.dtype  # in which it is compared


# By the name under which a tensor is compared. Both sides list their parts in the same order.
Parts = Mapping[str, list[Part]]


class _ComparedBox(NamedTuple):
    tensor: str
    part: int
    box: Box
    dtype: torch.dtype


class Side:
    """One of the two checkpoints."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.manifest = checkpoint, checkpoint.manifest
        self.checksum: str | None = None

    def info(self, part: Part, label: str = "") -> TensorInfo:
        return bare_values.bare(label, self.manifest.tensors[part.saved_name].parts[part.position])

    def digests(self, parts: Parts) -> dict[_ComparedBox, bytes]:
        labelled = {f"{at}:{n}": part for n, own in parts.items() for at, part in enumerate(own)}
        place = {name: at for at, name in enumerate(self.manifest.tensors)}
        order = sorted(labelled, key=lambda label: place[labelled[label].saved_name])
        tensors = {label: self.info(labelled[label], label) for label in order}
        batches, found = (
            BatchStream(CPU, lambda _: replace(self.checkpoint.select(()), tensors=tensors)),
            {},
        )
        with closing(batches.within(self.checkpoint)) as stream:
            for label, tensor in stream:
                at, _, name = label.partition(":")
                for box in bare_values.blocks_of(tuple(tensor.shape)):
                    block = _ComparedBox(name, int(at), box, parts[name][int(at)].dtype)
                    data = bare_values.bytes_of(tensor[box.slices], block.dtype)
                    found[block] = hashlib.sha256(data).digest()
                del tensor  # before the next one is read
        self.checksum = batches.report.checksum if batches.report else None
        return found

    def read(self, parts: Parts, blocks: Iterable[_ComparedBox]) -> list[torch.Tensor]:
        """They were checked the first time, so the records around them are not read again."""
        share, opened = Share(), self.checkpoint
        for block in blocks:
            dense = self.info(parts[block.tensor][block.part]).node
            box_slot(share, dense, block.box, dense.dtype)
        reading = replace(opened.options.reading, checksum=False)
        options = replace(opened.options, reading=reading, progress=False)
        unchecked = Checkpoint(options, opened.channel, opened.source, self.manifest)
        allocation = unchecked.allocate(share.demand, [CPU] * len(share.demand.targets))
        unchecked.read(allocation, {item.record for item in share.demand.items}, "cpu")
        return allocation.targets


def compare(a: Side, in_a: Parts, b: Side, in_b: Parts) -> dict[str, ValueDiff]:
    found = {}
    for name, parts in in_a.items():
        elements = sum(math.prod(a.info(part).shape) for part in parts)
        found[name] = ValueDiff(
            parts[0].dtype if len(parts) == 1 else None, 0, elements, None, None
        )
    if not found:
        return found
    first, second = a.digests(in_a), b.digests(in_b)
    unequal = [block for block, digest in first.items() if second[block] != digest]
    sizes = [math.prod(block.box.shape) * max(4, block.dtype.itemsize) for block in unequal]
    for blocks in (unequal[each] for each in rounds_of(sizes, _ROUND_BYTES)):
        for block, x, y in zip(blocks, a.read(in_a, blocks), b.read(in_b, blocks), strict=True):
            found[block.tensor] = _with_block(found[block.tensor], block, x, y)
            if not found[block.tensor].differing:
                raise IncompleteLoadError(
                    f"{a.manifest.uri} or {b.manifest.uri} gave other bytes for "
                    f"{quoted(block.tensor)} when it was read again. Compare them again."
                )
    return found


def _with_block(
    total: ValueDiff, block: _ComparedBox, a: torch.Tensor, b: torch.Tensor
) -> ValueDiff:
    """Bit for bit: a NaN equals itself, and 0.0 differs from -0.0."""
    dtype, first, largest = block.dtype, total.first_at, total.max_abs_diff
    x, y = (numpy.frombuffer(bare_values.bytes_of(t, dtype), f"V{dtype.itemsize}") for t in (a, b))
    unequal = torch.from_numpy(x != y)
    if first is None:
        at = numpy.unravel_index(int(unequal.numpy().argmax()), block.box.shape)
        first = add(block.box.origin, tuple(map(int, at)))
    if bare_values.has_arithmetic(dtype):
        wide = torch.complex128 if dtype.is_complex else torch.float64
        gaps = (a.to(dtype).to(wide) - b.to(dtype).to(wide)).abs().flatten()[unequal]
        if len(finite := gaps[gaps.isfinite()]):
            largest = max(largest or 0.0, float(finite.max()))
    count = total.differing + int(unequal.sum())
    return replace(total, differing=count, first_at=first, max_abs_diff=largest)

"""Copies tensors from the workers to the caller, as raw bytes in bounded batches."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from shardload._base.config import MIB
from shardload._distributed.devices import CPU
from shardload._memory import allocator
from shardload._native.objects import bytes_of
from shardload._ray import worker
from shardload._ray.world import RayWorld
from shardload._types.geometry import Region, contiguous_stride
from shardload._types.manifest import TensorInfo
from shardload._types.tree import Dense, View
from shardload._types.work import Slot, Target

_BATCH_BYTES = 64 * MIB
_BATCHES_IN_FLIGHT = 4


class _Copy(NamedTuple):
    rank: int
    source: int  # a target on that rank
    start: int
    stop: int
    target: int  # a target here
    at: int


def copy_to_caller(
    name: str, world: RayWorld, ranks: range, tensors: list[TensorInfo], *, trim: bool
) -> tuple[dict[Dense, Slot], list[torch.Tensor]]:
    """With `trim`, a tensor comes without the rest of the storage that it is a view of."""
    names = [info.name for info in tensors]
    found = world.results((rank, world.call(rank, worker.holdings, names)) for rank in ranks)
    holders: dict[Dense, dict[int, tuple[Slot, Target]]] = {}
    for rank, holdings in zip(ranks, found, strict=True):
        for tensor, number, slot, target in holdings:
            holders.setdefault(tensors[tensor].parts[number], {})[rank] = slot, target
    slots: dict[Dense, Slot] = {}
    targets: list[Target] = []
    copies: list[_Copy] = []
    copied: dict[tuple[int, int], int] = {}
    for part, held in holders.items():
        rank, start = min(held), 0
        slot, target = held[rank]
        if len(held) > 1 and part.shape:  # cut into rows
            target = Target(slot.dtype, part.shape)
            slot = slot._replace(region=Region(0, part.shape, contiguous_stride(part.shape)))
        elif trim and len(holders) == 1 and isinstance(part, View) and not part.is_storage:
            first, shape, stride = slot.region
            target = Target(slot.dtype, (0 if 0 in shape else slot.region.reach - first,))
            slot, start = (
                slot._replace(region=Region(0, shape, stride)),
                first * slot.dtype.itemsize,
            )
        if (rank, slot.target) not in copied:
            index, at = copied.setdefault((rank, slot.target), len(targets)), 0
            targets.append(target)
            for holder, (piece, source) in held.items():
                size = min(target.nbytes - at, source.nbytes)
                copies.append(_Copy(holder, piece.target, start, start + size, index, at))
                at += size
        slots[part] = slot._replace(target=copied[rank, slot.target])
    made = allocator.allocate(name, targets, [CPU] * len(targets))
    _transfer(world, copies, made)
    return slots, made


def _transfer(world: RayWorld, copies: list[_Copy], targets: list[torch.Tensor]) -> None:
    flying: deque[tuple[list[_Copy], Any]] = deque()

    def land() -> None:
        batch, call = flying.popleft()
        for copy, data in zip(batch, world.results([(batch[0].rank, call)])[0], strict=True):
            bytes_of(targets[copy.target])[copy.at : copy.at + len(data)] = data

    for batch in _batches(copies):
        spans = [(copy.source, copy.start, copy.stop) for copy in batch]
        flying.append((batch, world.call(batch[0].rank, worker.copy_out, spans)))
        if len(flying) == _BATCHES_IN_FLIGHT:
            land()
    while flying:
        land()


def _batches(copies: list[_Copy]) -> Iterator[list[_Copy]]:
    batch: list[_Copy] = []
    size = 0
    for copy in sorted(copies):
        for start in range(copy.start, copy.stop, _BATCH_BYTES):
            stop = min(copy.stop, start + _BATCH_BYTES)
            if batch and (batch[0].rank != copy.rank or size + stop - start > _BATCH_BYTES):
                yield batch
                batch, size = [], 0
            batch.append(copy._replace(start=start, stop=stop, at=copy.at + start - copy.start))
            size += stop - start
    if batch:
        yield batch

"""Which elements of a tensor this rank holds."""

import itertools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from shardload._base import torch_internals
from shardload._base.errors import MismatchError
from shardload._base.text import quoted
from shardload._distributed.devices import CPU, Device
from shardload._distributed.node import this_device
from shardload._types.geometry import Box, Shape, chunk_range


@dataclass(frozen=True)
class Layout:
    shape: Shape
    local_shape: Shape
    boxes: list[tuple[Box, Shape]]  # each with its origin in the local tensor
    device: torch.device
    mesh: Any = None
    placements: Sequence[Any] = ()

    def wrap(self, local: torch.Tensor) -> torch.Tensor:
        if self.mesh is None:
            return local
        whole = torch.empty(self.shape, device="meta")
        return torch_internals.dtensor_over(local, self.mesh, self.placements, whole)

    def replicated(self, shape: Shape) -> "Layout":
        """Another tensor, held whole by the same ranks."""
        placements: list[Any] = []
        if self.mesh is not None:
            from torch.distributed.tensor import Replicate

            placements = [Replicate()] * self.mesh.ndim
        return Layout(shape, shape, _whole(shape), self.device, self.mesh, placements)


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and often not needed
    return module is not None and isinstance(tensor, module.DTensor)


def local_of(tensor: Any) -> torch.Tensor:
    with torch.no_grad():
        return (tensor.to_local() if is_dtensor(tensor) else tensor).detach()


def is_plain(tensor: Any) -> bool:
    """Whether its elements are all there is to it, so that bytes can be read straight in."""
    if is_lazy(tensor):
        return False
    local = local_of(tensor) if is_dtensor(tensor) else tensor
    if torch_internals.has_own_operators(type(local)):
        return False
    return local.layout == torch.strided and not (local.is_quantized or local.is_nested)


class Layouts:
    """The layouts of one model's tensors. `device` is where those on `meta` are to go."""

    def __init__(self, uri: str, model: object, device: Device) -> None:
        self._uri, self._device = uri, device
        modules = model.modules() if isinstance(model, torch.nn.Module) else ()
        self._offloaded = {id(p) for m in modules for p in torch_internals.offloaded_parameters(m)}

    def of(self, name: str, tensor: Any) -> Layout:
        place = tensor.device
        if tensor.is_meta and id(tensor) in self._offloaded:
            place = CPU
        elif tensor.is_meta:
            wanted = tensor.device_mesh.device_type if is_dtensor(tensor) else self._device
            place = this_device(self._uri, wanted)
        if is_dtensor(tensor):
            return _sharded(self._uri, name, tensor, place)
        shape = () if is_lazy(tensor) else tuple(tensor.shape)
        return Layout(shape, shape, _whole(shape), place)


def _sharded(uri: str, name: str, tensor: Any, place: torch.device) -> Layout:
    shape, local = tuple(tensor.shape), local_of(tensor)
    mesh, placements = tensor.device_mesh, tensor.placements
    boxes = []
    if (coordinate := mesh.get_coordinate()) is not None:
        held = _held_indices(shape, placements, tuple(mesh.shape), coordinate)
        if held is None or (
            local.numel() + math.prod(map(_count, held))
            and tuple(map(_count, held)) != tuple(local.shape)
        ):
            raise MismatchError(
                f"{uri}: {quoted(name)} has the placements {placements} and the local shape "
                f"{tuple(local.shape)}, which are not a plain slice of its values. Redistribute it "
                "to Shard or Replicate before loading."
            )
        boxes = _boxes(held)
    return Layout(shape, tuple(local.shape), boxes, place, mesh, placements)


def _whole(shape: Shape) -> list[tuple[Box, Shape]]:
    return [(Box.whole(shape), (0,) * len(shape))]


def _held_indices(
    shape: Shape, placements: Sequence[Any], mesh_shape: Shape, coordinate: Sequence[int]
) -> list[list[range]] | None:
    """For each dimension, the runs of indices that this rank holds, in local order."""
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in shape]  # ranks, this rank, split factor
    for placement, count, index in zip(placements, mesh_shape, coordinate, strict=True):
        factor = torch_internals.strided_shard_factor(placement)
        if factor is not None or placement.is_shard():
            cuts[placement.dim].append((count, index, factor or 1))
        elif not placement.is_replicate():
            return None
    return [_cut([range(size)], steps) for size, steps in zip(shape, cuts, strict=True)]


def _cut(runs: list[range], steps: list[tuple[int, int, int]]) -> list[range]:
    if not steps:
        return runs
    (count, index, factor), *later = steps
    if factor > 1 and factor == math.prod(step[0] for step in later):
        # FSDP2 over tensor parallel: it shards what tensor parallel has left on this rank.
        return _cut(_cut(runs, later), [(count, index, 1)])
    stripes = (_chunk(runs, factor, stripe) for stripe in range(factor))
    return _cut([run for stripe in stripes for run in _chunk(stripe, count, index)], later)


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    wanted, at, found = chunk_range(_count(runs), count, index), 0, []
    for run in runs:
        if part := run[max(0, wanted.start - at) : max(0, wanted.stop - at)]:
            found.append(part)
        at += len(run)
    return found


def _count(runs: list[range]) -> int:
    return sum(map(len, runs))


def _boxes(held: list[list[range]]) -> list[tuple[Box, Shape]]:
    placed = [
        zip(runs, itertools.accumulate(map(len, runs), initial=0), strict=False) for runs in held
    ]
    return [
        (
            Box(tuple(run.start for run, _ in corner), tuple(len(run) for run, _ in corner)),
            tuple(at for _, at in corner),
        )
        for corner in itertools.product(*placed)
    ]

"""Which elements of a tensor this rank holds."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from shardload._base import torch_internals
from shardload._base.errors import MismatchError
from shardload._base.text import quoted
from shardload._distributed.devices import CPU, Device
from shardload._distributed.node import this_device
from shardload._types.geometry import Box, Shape
from shardload._types.mesh_cuts import Cut, count, held_runs, placed_boxes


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


def accelerator_of(model: object) -> torch.device | None:
    """The first device other than the CPU that holds some of a module or a dict of tensors."""
    if isinstance(model, torch.Tensor):
        return None if model.device.type in ("cpu", "meta") else model.device
    parts: Iterable[object] = model.values() if isinstance(model, Mapping) else ()
    if isinstance(model, torch.nn.Module):
        parts = model.parameters()
    return next(filter(None, map(accelerator_of, parts)), None)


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
            local.numel() + math.prod(map(count, held))
            and tuple(map(count, held)) != tuple(local.shape)
        ):
            raise MismatchError(
                f"{uri}: {quoted(name)} has the placements {placements} and the local shape "
                f"{tuple(local.shape)}, which are not a plain slice of its values. Redistribute it "
                "to Shard or Replicate before loading."
            )
        boxes = placed_boxes(held)
    return Layout(shape, tuple(local.shape), boxes, place, mesh, placements)


def _whole(shape: Shape) -> list[tuple[Box, Shape]]:
    return [(Box.whole(shape), (0,) * len(shape))]


def _held_indices(
    shape: Shape, placements: Sequence[Any], mesh_shape: Shape, coordinate: Sequence[int]
) -> list[list[range]] | None:
    """For each dimension, the runs of indices that this rank holds, in local order."""
    cuts: list[list[Cut]] = [[] for _ in shape]
    for placement, ranks, position in zip(placements, mesh_shape, coordinate, strict=True):
        factor = torch_internals.strided_shard_factor(placement)
        if factor is not None or placement.is_shard():
            cuts[placement.dim].append(Cut(ranks, position, factor or 1))
        elif not placement.is_replicate():
            return None
    return list(map(held_runs, shape, cuts))

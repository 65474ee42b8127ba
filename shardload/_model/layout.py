"""Which elements of a tensor this rank holds."""

import sys
from collections.abc import Iterable, Mapping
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
from shardload._types.mesh_cuts import Placement, Spec, local_boxes

# Nearly every tensor is one, and each is asked about many times before the first read.
_ORDINARY = (torch.Tensor, torch.nn.Parameter)


@dataclass(frozen=True)
class Layout:
    shape: Shape
    local_shape: Shape
    boxes: list[tuple[Box, Shape]]  # each with its origin in the local tensor
    device: torch.device
    spec: Any = None  # torch's, if it is a DTensor

    @classmethod
    def whole(cls, shape: Shape, device: torch.device) -> "Layout":
        return cls(shape, shape, _whole(shape), device)

    def wrap(self, local: torch.Tensor) -> torch.Tensor:
        if self.spec is None:
            return local
        whole = torch.empty(self.shape, device="meta")
        return torch_internals.dtensor_over(local, self.spec, whole)

    def replicated(self, shape: Shape) -> "Layout":
        """Another tensor, held whole by the same ranks."""
        spec = self.spec and torch_internals.replicated_spec(self.spec)
        return Layout(shape, shape, _whole(shape), self.device, spec)


def is_dtensor(tensor: object) -> bool:
    if type(tensor) in _ORDINARY:
        return False
    module = sys.modules.get("torch.distributed.tensor")  # slow to import, and often not needed
    return module is not None and isinstance(tensor, module.DTensor)


def local_of(tensor: Any) -> torch.Tensor:
    if type(tensor) in _ORDINARY:
        return tensor.detach()
    with torch.no_grad():
        return (tensor.to_local() if is_dtensor(tensor) else tensor).detach()


def is_strided(tensor: Any) -> bool:
    """Whether its strides say where in its storage each element is."""
    local = local_of(tensor) if is_dtensor(tensor) else tensor
    if type(local) not in _ORDINARY and (
        is_lazy(local) or torch_internals.has_own_dispatch(type(local))
    ):
        return False
    return local.layout == torch.strided and not (local.is_quantized or local.is_nested)


def is_plain(tensor: Any) -> bool:
    """Whether its elements are all there is to it, so that bytes can be read straight in."""
    local = local_of(tensor) if is_dtensor(tensor) else tensor
    return not torch_internals.has_own_operators(type(local)) and is_strided(local)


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
        return Layout.whole(shape, place)


def spec_of(dtensor: Any) -> Spec:
    mesh = dtensor.device_mesh
    coordinate = mesh.get_coordinate()
    return Spec(
        tuple(dtensor.shape),
        tuple(mesh.shape),
        None if coordinate is None else tuple(coordinate),
        list(map(_placement, dtensor.placements)),
        torch_internals.shard_order(dtensor),
        torch_internals.strides_mean_order(dtensor),
    )


def _placement(placement: Any) -> Placement:
    if (factor := torch_internals.strided_shard_factor(placement)) is not None:
        return Placement("_StridedShard", placement.dim, factor)
    kind = type(placement).__name__  # a subclass of Shard may cut otherwise
    return Placement(kind, placement.dim) if kind == "Shard" else Placement(kind)


def _sharded(uri: str, name: str, tensor: Any, place: torch.device) -> Layout:
    spec, local_shape = spec_of(tensor), tuple(local_of(tensor).shape)
    try:
        boxes = local_boxes(spec, local_shape)
    except NotImplementedError as error:
        raise MismatchError(
            f"{uri}: {quoted(name)} {error}, so its part is not a plain slice of its values. "
            "Make it anew with distribute_tensor, and only Shard and Replicate."
        ) from None
    return Layout(spec.shape, local_shape, boxes, place, torch_internals.dtensor_spec(tensor))


def _whole(shape: Shape) -> list[tuple[Box, Shape]]:
    return [(Box.whole(shape), (0,) * len(shape))]

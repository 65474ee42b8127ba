"""What one rank has of one record."""

import functools
import math
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, NamedTuple

import torch

from shardload._base import torch_internals
from shardload._base.errors import MismatchError
from shardload._base.text import quoted
from shardload._model.layout import is_dtensor, is_strided, local_of, spec_of
from shardload._types.geometry import Box, Region, Shape
from shardload._types.mesh_cuts import Spec, local_boxes


class MeshPlace(NamedTuple):
    """Ranks of one mesh are replicas if their coordinates agree on the axes that cut."""

    mesh: bytes  # the same on all its ranks
    coordinate: Shape | None  # None outside the mesh
    cutting_axes: tuple[int, ...]
    cuts: Hashable  # what all its ranks must agree on


@dataclass(frozen=True, eq=False)
class Share:
    """Names that have the same `Share` object are tied."""

    shape: Shape
    dtype: torch.dtype
    blocks: Sequence[tuple[Box, torch.Tensor]]  # each has the shape of its box, and any strides
    mesh: MeshPlace | None = None  # None for a plain tensor

    @property
    def nbytes(self) -> int:
        """Of the whole record."""
        return math.prod(self.shape) * self.dtype.itemsize


_mesh_names: dict[int, bytes] = {}


def share_of(uri: str, name: str, tensor: Any) -> Share:
    """Of a plain tensor or a DTensor, whose memory it refers to."""
    local = torch_internals.arrived(local_of(tensor))
    if not is_strided(local):
        raise MismatchError(
            f"{uri}: {quoted(name)} is sparse, quantized or of a class that keeps its own values "
            f"({type(local).__name__}). Turn it into a dense tensor first."
        )
    if local.is_meta and tensor.numel():
        raise MismatchError(f"{uri}: {quoted(name)} is on the meta device, so it has no values.")
    require_memory(uri, name, local)
    if local.is_conj() or local.is_neg():
        local = local.resolve_conj().resolve_neg()
    shape = tuple(tensor.shape)
    if not is_dtensor(tensor):
        return Share(shape, local.dtype, [(Box.whole(shape), local)] if local.numel() else [])
    spec = spec_of(tensor)
    cuts = tuple(spec.placements), tuple(spec.shard_order.items()), spec.strides_mean_order
    try:
        boxes = _boxes(shape, spec.mesh, spec.coordinate, cuts, tuple(local.shape))
    except NotImplementedError as error:
        raise MismatchError(
            f"{uri}: {quoted(name)} {error}, so no rank's part is a slice of its values. "
            "Redistribute it to Shard and Replicate first."
        ) from None
    blocks = [
        (box, local if box.shape == local.shape else local[Box(at, box.shape).slices])
        for box, at in boxes
    ]
    axes = tuple(n for n, placed in enumerate(spec.placements) if placed.kind != "Replicate")
    place = MeshPlace(_name_of(tensor.device_mesh), spec.coordinate, axes, cuts)
    return Share(shape, local.dtype, blocks, place)


@functools.lru_cache(maxsize=256)  # a model has few shapes, and many tensors
def _boxes(
    shape: Shape, mesh: Shape, coordinate: Shape | None, cuts: Any, local_shape: Shape
) -> list[tuple[Box, Shape]]:
    placements, order, strides_mean_order = cuts
    spec = Spec(shape, mesh, coordinate, placements, dict(order), strides_mean_order)
    return [(box, at) for box, at in local_boxes(spec, local_shape) if 0 not in box.shape]


def require_memory(uri: str, name: str, tensor: torch.Tensor) -> None:
    """FSDP frees a gathered parameter by shrinking its storage, and leaves its shape."""
    if tensor.numel() and not tensor.is_meta:
        region = Region(int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())
        if region.reach * tensor.dtype.itemsize > tensor.untyped_storage().nbytes():
            raise MismatchError(
                f"{uri}: the memory of {quoted(name)} has been freed, so it has no values. "
                "Save what state_dict() returns."
            )


def _name_of(mesh: Any) -> bytes:
    """Kept, because torch works out a mesh's ranks anew each time."""
    if id(mesh) not in _mesh_names:
        _mesh_names[id(mesh)] = blake2b(repr(mesh.mesh.tolist()).encode(), digest_size=8).digest()
        weakref.finalize(mesh, _mesh_names.pop, id(mesh), None).atexit = False
    return _mesh_names[id(mesh)]

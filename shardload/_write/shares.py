"""What one rank has of one record."""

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
from shardload._model.layout import is_dtensor, is_strided, spec_of
from shardload._types.geometry import Box, Region, Shape
from shardload._types.mesh_cuts import local_boxes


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


_Placed = tuple[list[tuple[Box, Shape]], MeshPlace]
_known: dict[int, dict[Hashable, _Placed]] = {}  # by mesh


def share_of(uri: str, name: str, tensor: Any) -> Share:
    """Of a plain tensor or a DTensor, whose memory it refers to."""
    local = torch_internals.local_tensor(tensor) if is_dtensor(tensor) else tensor
    local = torch_internals.arrived(local).detach()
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
    known = _known_of(tensor.device_mesh)
    kind = shape, local.shape, *torch_internals.cuts_of(tensor)
    boxes, place = known.get(kind) or known.setdefault(kind, _placed(uri, name, tensor, local))
    blocks = [
        (box, local if box.shape == local.shape else local[Box(at, box.shape).slices])
        for box, at in boxes
    ]
    return Share(shape, local.dtype, blocks, place)


def _placed(uri: str, name: str, dtensor: Any, local: torch.Tensor) -> _Placed:
    spec = spec_of(dtensor)
    try:
        boxes = local_boxes(spec, tuple(local.shape))
    except NotImplementedError as error:
        raise MismatchError(
            f"{uri}: {quoted(name)} {error}, so no rank's part is a slice of its values. "
            "Redistribute it to Shard and Replicate first."
        ) from None
    axes = tuple(n for n, placed in enumerate(spec.placements) if placed.kind != "Replicate")
    cuts = tuple(spec.placements), tuple(spec.shard_order.items()), spec.strides_mean_order
    ranks = blake2b(repr(dtensor.device_mesh.mesh.tolist()).encode(), digest_size=8).digest()
    place = MeshPlace(ranks, spec.coordinate, axes, cuts)
    return [(box, at) for box, at in boxes if 0 not in box.shape], place


def require_memory(uri: str, name: str, tensor: torch.Tensor) -> None:
    """FSDP frees a gathered parameter by shrinking its storage, and leaves its shape."""
    if (count := tensor.numel()) and not tensor.is_meta:
        if not tensor.is_contiguous():
            count = Region(0, tuple(tensor.shape), tensor.stride()).reach
        if (tensor.storage_offset() + count) * tensor.itemsize > tensor.untyped_storage().nbytes():
            raise MismatchError(
                f"{uri}: the memory of {quoted(name)} has been freed, so it has no values. "
                "Save what state_dict() returns."
            )


def _known_of(mesh: Any) -> dict[Hashable, _Placed]:
    """A model has few shapes and many tensors, and training waits while they are gone through."""
    if id(mesh) not in _known:
        _known[id(mesh)] = {}
        weakref.finalize(mesh, _known.pop, id(mesh), None).atexit = False
    return _known[id(mesh)]

"""Puts values into a model's tensors, wherever those are: sharded, on `meta`, or sharing memory."""

from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from shardload._base import torch_internals
from shardload._model.layout import Layout, is_dtensor, is_plain, is_strided, local_of, spec_of
from shardload._types.geometry import Box, Region


def identity(tensor: torch.Tensor) -> Hashable:
    """The same for tied tensors, whether they are one object or two over the same elements."""
    if is_dtensor(tensor) or not is_plain(tensor) or tensor.is_meta or not tensor.numel():
        return id(tensor)
    where = tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()
    return *where, tensor.dtype, tensor.is_conj(), tensor.is_neg()


def overlapping(tensors: Iterable[torch.Tensor]) -> set[int]:
    """The ids of those that may share memory, so that the order of writing them matters."""
    found: set[int] = set()
    extents = []
    for tensor in tensors:
        if is_strided(tensor) and not tensor.is_meta and (local := local_of(tensor)).numel():
            reach = Region(0, tuple(local.shape), local.stride()).reach
            start = local.data_ptr()
            extents.append((str(local.device), start, start + reach * local.itemsize, id(tensor)))
    furthest = "", 0, 0
    for device, start, stop, own in sorted(extents):
        if device == furthest[0] and start < furthest[1]:
            found.update((own, furthest[2]))
        furthest = max(furthest, (device, stop, own))
    return found


def can_adopt(destination: torch.Tensor) -> bool:
    return destination.is_meta and is_plain(destination) and local_of(destination).is_contiguous()


def adopt(destination: Any, local: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Give a `meta` tensor real memory. It stays the same object, so ties and optimizers hold.

    Returns what it was before, to `swap` back.
    """
    real = layout.wrap(local)
    # A DTensor is a parameter by an attribute. `Parameter()` would lose its order of cuts.
    if isinstance(destination, torch.nn.Parameter) and not is_dtensor(real):
        real = torch.nn.Parameter(real, destination.requires_grad)
    else:
        real.requires_grad_(destination.requires_grad)
    if is_dtensor(real):
        real.__dict__ = {**destination.__dict__, **real.__dict__}
    swap(destination, real)
    return real


def swap(left: torch.Tensor, right: torch.Tensor) -> None:
    (torch.utils.swap_tensors if is_dtensor(right) else torch_internals.swap_contents)(left, right)


def mark_written(tensor: torch.Tensor) -> None:
    """Tell autograd, which does not see bytes arrive. A DTensor and its shard count apart."""
    torch.autograd.graph.increment_version(tensor)
    if is_dtensor(tensor):
        torch.autograd.graph.increment_version(local_of(tensor))


def writing_to(tensor: torch.Tensor) -> AbstractContextManager[Any]:
    """The mode in which torch lets it be changed in place."""
    is_inference = not is_lazy(tensor) and tensor.is_inference()
    return torch.inference_mode() if is_inference else torch.no_grad()


def copy_into(destination: Any, source: Any, layout: Layout) -> None:
    """Copy this rank's part of a tensor that is already in memory."""
    if destination.is_meta:
        adopt(destination, torch.empty_like(local_of(destination), device=layout.device), layout)
    mark_written(destination)
    with writing_to(destination):
        _copy(destination, source, layout)


def _copy(destination: Any, source: Any, layout: Layout) -> None:
    if not is_dtensor(destination):
        destination.copy_(source)
    elif not is_dtensor(source):
        whole = source.expand(layout.shape)
        for box, origin in layout.boxes:
            local_of(destination)[Box(origin, box.shape).slices].copy_(whole[box.slices])
    elif spec_of(source) == spec_of(destination):
        local_of(destination).copy_(local_of(source))
    else:
        destination.copy_(source)

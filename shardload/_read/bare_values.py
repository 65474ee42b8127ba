"""A checkpoint's tensors as bare values, for the calls that build none of its objects."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import torch

from shardload._base.errors import MismatchError
from shardload._formats.byte_order import unit_width
from shardload._formats.naming import plain_view
from shardload._planning.selection import can_cast
from shardload._read.checkpoint import Checkpoint
from shardload._types.geometry import Box, Region, Shape, contiguous_stride
from shardload._types.manifest import TensorInfo
from shardload._types.tree import Dense, View

_BLOCK_ELEMENTS = 1 << 22
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_INTEGERS = (*_SIGNED.values(), torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64)


def require_values(name: str, tensors: Collection[TensorInfo], verb: str) -> None:
    """ZeRO-3 leaves empty tensors in a model, which say nothing of its weights."""
    if not any(info.parts and 0 not in info.shape for info in tensors):
        what = "only empty or meta tensors" if tensors else "no tensors"
        raise MismatchError(f"{name}: found {what} to {verb}. Check the path and the filters.")


def note_on_a_part(checkpoint: Checkpoint) -> str | None:
    """What to warn of. Whoever names one file may mean just that, but a folder is meant whole."""
    location, manifest = checkpoint.options.location, checkpoint.manifest
    if manifest.part_of is None:
        return None
    message = f"{manifest.uri} is {manifest.part_of}."
    if location.handle is None and all(file.path != location.path for file in manifest.files):
        raise MismatchError(f"{location.name} was not read, because {message}")
    return message


def dense_value(info: TensorInfo) -> Dense | None:
    """None for a sparse, quantized or other tensor that is more than its elements."""
    if info.kind in ("dense", "storage") and len(info.parts) == 1:
        return info.parts[0]
    return plain_view(info.node)


def bare(name: str, dense: Dense) -> TensorInfo:
    """A plain tensor, even of a Parameter's or a storage's bytes."""
    if isinstance(dense, View) and (dense.is_storage or dense.requires_grad):
        dense = replace(dense, is_storage=False, requires_grad=False)
        if dense.dtype in (torch.qint8, torch.quint8, torch.quint4x2, torch.quint2x4):
            dense.dtype = torch.uint8
        elif dense.dtype == torch.qint32:
            dense.dtype = torch.int32
    return TensorInfo(name, (name,), dense, "dense", dense.shape, dense.dtype, (dense,))


def blocks_of(shape: Shape) -> Iterator[Box]:
    """Boxes of a few MiB whose elements, one box after another, are the tensor's in order."""
    if 0 not in shape:
        whole = Region(0, shape, contiguous_stride(shape))
        for start in range(0, whole.reach, _BLOCK_ELEMENTS):
            yield from sorted(whole.boxes_within(start, start + _BLOCK_ELEMENTS))


def has_arithmetic(dtype: torch.dtype) -> bool:
    return can_cast(dtype) or dtype.is_complex or dtype in _INTEGERS


def bytes_of(block: torch.Tensor, dtype: torch.dtype) -> memoryview:
    """A little-endian copy of its elements as `dtype`, in order."""
    if not has_arithmetic(dtype):  # torch cannot even copy these
        dtype = _SIGNED[dtype.itemsize]
        block = block.view(dtype)
    flat = torch.empty(block.numel(), dtype=dtype)
    flat.view(block.shape).copy_(block)
    width = unit_width(dtype)
    units = flat.view(torch.uint8).numpy().view(f"u{width}")
    return units.astype(f"<u{width}", copy=False).view("u1").data


def dtype_name(dtype: torch.dtype | None) -> str | None:
    return None if dtype is None else str(dtype).removeprefix("torch.")

"""A checkpoint's tensors as bare values, for the commands that build none of its objects."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from shardload._api.options import make_job
from shardload._api.stream import TensorStream
from shardload._distributed.channel import Channel
from shardload._engine.job import Job
from shardload._formats.byte_order import unit_width
from shardload._formats.naming import plain_view
from shardload._planning.selection import Selected
from shardload._types.geometry import Box, Region, Shape, contiguous_stride
from shardload._types.manifest import TensorInfo
from shardload._types.tree import Dense, View

_BLOCK_ELEMENTS = 1 << 22


def job_for(uri: str, **options: Any) -> Job:
    # Only bare values are built, so no code runs, whatever classes the checkpoint names.
    return make_job(uri, byteorder=None, weights_only=False, progress=None, **options)


def open_stream(job: Job, select: Callable[[Job], Selected]) -> TensorStream:
    """In the order of the selection, except that tensors which share bytes come together."""
    return TensorStream(Channel(), job, select, torch.device("cpu"), in_order=True)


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


def bytes_of(block: torch.Tensor, dtype: torch.dtype) -> memoryview:
    """A little-endian copy of its elements as `dtype`, in order."""
    if dtype == torch.float4_e2m1fn_x2:  # torch cannot copy it
        block, dtype = block.view(torch.uint8), torch.uint8
    flat = torch.empty(block.numel(), dtype=dtype)
    flat.view(block.shape).copy_(block)
    width = unit_width(dtype)
    units = flat.view(torch.uint8).numpy().view(f"u{width}")
    return units.astype(f"<u{width}", copy=False).view("u1").data


def dtype_name(dtype: torch.dtype | None) -> str | None:
    return None if dtype is None else str(dtype).removeprefix("torch.")

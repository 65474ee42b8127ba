"""Multiplies FP8 codes by their scales, in the targets into which they were cast as they came.

That cast is exact, so no other memory holds codes, and no scale is used before it is checked.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from shardload._types.geometry import Box, Region, add, contiguous_stride
from shardload._types.tree import Scaling
from shardload._types.work import ReadItem

# The products are made in float32, a part at a time. On the CPU a part should stay in cache.
_HOST_ELEMENTS, _DEVICE_ELEMENTS = 1 << 18, 1 << 23


@torch.inference_mode()
def apply_scales(items: Iterable[ReadItem], targets: Sequence[torch.Tensor]) -> None:
    """Call once, when nothing more will be read into these targets."""
    for item in items:
        if item.scaled_by is None or (region := item.region) is None:
            continue
        (scaling, index), target = item.scaled_by, targets[item.target]
        sizes = zip(scaling.shape, scaling.block, strict=True)
        scales = targets[index].to(target.device).view([-(-size // n) for size, n in sizes])
        whole = Region(0, region.shape, contiguous_stride(region.shape))
        step = _HOST_ELEMENTS if target.is_cpu else _DEVICE_ELEMENTS
        for start in range(0, whole.reach, step):
            for box in whole.boxes_within(start, start + step):
                part = target[Box(add(item.origin, box.origin), box.shape).slices]
                part.copy_(part.float().mul_(_factors(scaling, scales, region.part(box))))


def _factors(scaling: Scaling, scales: torch.Tensor, part: Region) -> torch.Tensor:
    """The scale of each code in `part`, which may be cut, transposed or reshaped."""
    saved = scaling.region
    first = _indexes(saved, part.offset - saved.offset)
    dims = {step: dim for dim, step in enumerate(saved.stride) if saved.shape[dim] > 1}
    extent = [1] * len(first)
    for size, step in zip(part.shape, part.stride, strict=True):
        if size > 1:
            dim = dims.get(step)
            if dim is None or extent[dim] > 1 or first[dim] + size > saved.shape[dim]:
                return _factors_one_by_one(scaling, scales, part)
            extent[dim] = size
    # It is a box of the saved tensor, so each scale need only be repeated.
    starts = add(tuple(first), scaling.origin)
    spans = list(zip(starts, extent, scaling.block, strict=True))
    found = scales[tuple(slice(at // n, (at + size - 1) // n + 1) for at, size, n in spans)].float()
    for dim, (at, size, n) in reversed(list(enumerate(spans))):
        if 1 < found.shape[dim] < size:
            blocks = torch.arange(at % n, at % n + size, device=found.device) // n
            found = found.index_select(dim, blocks)
    found = found.expand(extent)
    steps = zip(part.shape, part.stride, strict=True)
    return found.as_strided(part.shape, [found.stride(dims[s]) if n > 1 else 0 for n, s in steps])


def _factors_one_by_one(scaling: Scaling, scales: torch.Tensor, part: Region) -> torch.Tensor:
    places = torch.tensor(part.offset - scaling.region.offset, device=scales.device)
    for size, step in zip(part.shape, part.stride, strict=True):
        places = places.unsqueeze(-1) + torch.arange(size, device=scales.device) * step
    indexes = zip(_indexes(scaling.region, places), scaling.origin, scaling.block, strict=True)
    return scales.float()[tuple((index + origin) // n for index, origin, n in indexes)]


def _indexes(saved: Region, place: Any) -> list[Any]:
    """Along each dimension, of the elements that lie this far from the first."""
    found = [place * 0] * len(saved.shape)
    for dim in sorted(range(len(found)), key=lambda dim: -saved.stride[dim]):
        if saved.shape[dim] > 1:
            found[dim], place = place // saved.stride[dim], place % saved.stride[dim]
    return found

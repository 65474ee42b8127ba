"""Any tensor as strided bytes, and the queues that bring a device's bytes to the host."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator

import torch

from shardload._distributed.devices import CPU
from shardload._memory import queues
from shardload._types.geometry import Box, Region
from shardload._write.shares import Share

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16}


class Queues:
    """Make it on the caller's thread, so that copies follow the work that is on its streams."""

    def __init__(self, shares: Iterable[Share]) -> None:
        devices = {CPU} | {block.device for share in shares for _, block in share.blocks}
        self._queues = {device: queues.queue_for(device) for device in devices}
        for queue in self._queues.values():
            queue.follow_caller()
        self.pinned_for = next((d for d, queue in self._queues.items() if queue.pins), None)
        self.device = next(iter(devices - {CPU}), CPU)

    def __getitem__(self, device: torch.device) -> queues.CopyQueue:
        return self._queues[device]

    def run(self, device: torch.device, work: Callable[[], None]) -> None:
        if fence := self._queues[device].submit(work):
            fence.synchronize()

    def copy_out(self, target: torch.Tensor, source: torch.Tensor) -> None:
        is_pinned = self._queues[source.device].pins
        self.run(source.device, functools.partial(copy_bytes, target, source, is_pinned))


def in_bytes(region: Region, width: int) -> Region:
    """With a last dimension for the bytes of an element."""
    strides = (*(step * width for step in region.stride), 1)
    return Region(region.offset * width, (*region.shape, width), strides)


def region_of(tensor: torch.Tensor) -> Region:
    """Its bytes within its storage."""
    elements = Region(int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())
    return in_bytes(elements, tensor.dtype.itemsize)


def storage_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def viewed(flat: torch.Tensor, region: Region) -> torch.Tensor:
    return flat.as_strided(region.shape, region.stride, flat.storage_offset() + region.offset)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return viewed(storage_bytes(tensor.untyped_storage()), region_of(tensor))


def merged(left: Region, right: Region) -> tuple[Region, Region]:
    """Two regions of one shape, in as few dimensions as both allow."""
    dims: list[tuple[int, int, int]] = []
    for size, a, b in zip(left.shape, left.stride, right.stride, strict=True):
        if size != 1:
            follows = dims and dims[-1][1:] == (size * a, size * b)
            dims.append((size * dims.pop()[0] if follows else size, a, b))
    shape, lefts, rights = zip(*dims or [(1, 1, 1)], strict=True)
    return Region(left.offset, shape, lefts), Region(right.offset, shape, rights)


def cut_up(box: Box, most: int) -> Iterator[Box]:
    """Boxes of at most so many elements, in row-major order."""
    if (count := math.prod(box.shape)) <= most:
        yield box
        return
    dim = next(dim for dim, size in enumerate(box.shape) if size > 1)
    size, origin, shape = box.shape[dim], list(box.origin), list(box.shape)
    step = max(1, most // (count // size))
    for at in range(0, size, step):
        origin[dim], shape[dim] = box.origin[dim] + at, min(step, size - at)
        yield from cut_up(Box(tuple(origin), tuple(shape)), most)


def copy_bytes(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> None:
    """In words where it can, since torch copies strided bytes one by one."""
    if not (source.is_contiguous() and target.is_contiguous()):
        pair = target, source
        steps = (n for t in pair for n in (int(t.storage_offset()), t.data_ptr(), *t.stride()[:-1]))
        word = _WORDS.get(math.gcd(8, source.shape[-1], *steps))
        if word and target.stride(-1) == source.stride(-1) == 1:
            target, source = target.view(word), source.view(word)
    target.copy_(source, non_blocking)

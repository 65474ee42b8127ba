"""Allocates targets, and checks first that they fit."""

import contextlib
from collections import Counter
from collections.abc import Sequence

import psutil
import torch

from shardload._base.config import KIB, MIB
from shardload._base.errors import LimitError
from shardload._base.text import format_size
from shardload._distributed import container
from shardload._distributed.devices import CPU
from shardload._native.arena import Arena, footprint, is_worth_one
from shardload._native.page_pool import PagePool
from shardload._types.geometry import Shape, contiguous_stride
from shardload._types.work import Target

# Smaller targets would waste too much of their last page in the arena.
_LEAST_IN_ARENA = 64 * KIB
_ADVICE = "Use more workers, or load less with include= or dtype=."


def free_bytes(device: torch.device) -> int | None:
    if device.type == "cpu":
        swap = psutil.swap_memory().free
        return int(min(psutil.virtual_memory().available + swap, container.free_memory_bytes(swap)))
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return None


def tensor_over(
    storage: torch.UntypedStorage, dtype: torch.dtype, shape: Shape, offset: int = 0
) -> torch.Tensor:
    blank = torch.empty(0, dtype=dtype, device=storage.device)
    return blank.set_(storage, offset, shape, contiguous_stride(shape))


def allocate(
    name: str,
    targets: Sequence[Target],
    devices: Sequence[torch.device],
    *,
    resizable: bool = False,
    page_offsets: Sequence[int] | None = None,
    reserve: Arena | None = None,
    pool: PagePool | None = None,
    is_known_to_fit: bool = False,
) -> list[torch.Tensor]:
    """Large CPU targets start at their `page_offsets`, in `reserve` while it lasts, or `pool`."""
    sizes = [target.nbytes for target in targets]
    needs: Counter[torch.device] = Counter()
    for device, size in zip(devices, sizes, strict=True):
        needs[device] += size
    in_arena = [
        index
        for index, (device, size) in enumerate(zip(devices, sizes, strict=True))
        if not resizable and size >= _LEAST_IN_ARENA and device == CPU
    ]
    memories = _carve(reserve, in_arena, sizes, page_offsets) if reserve else {}
    spare = sum(map(len, memories.values())) + (pool.idle_bytes() if pool else 0)
    for device, need in () if is_known_to_fit else needs.items():
        held = spare if device == CPU else 0
        if need - held > MIB and (free := free_bytes(device)) is not None and need - held > free:
            raise LimitError(
                f"{name}: these tensors need {format_size(need)} on {device}, which has "
                f"{format_size(free + held)} free. {_ADVICE}"
            )
    try:
        rest = [index for index in in_arena if index not in memories]
        if pool:
            memories |= _take(pool, rest, sizes, page_offsets)
        elif is_worth_one(nbytes := sum(footprint(sizes[index]) for index in rest)):
            memories |= _carve(Arena(nbytes), rest, sizes, page_offsets)
        return [
            torch.frombuffer(memories[index], dtype=target.dtype).resize_(target.shape)
            if index in memories
            else torch.empty(target.shape, dtype=target.dtype, device=device)
            for index, (target, device) in enumerate(zip(targets, devices, strict=True))
        ]
    except (OSError, MemoryError, RuntimeError) as error:
        if "memory" not in f"{type(error).__name__} {error}".lower():
            raise
        needed = " and ".join(f"{format_size(need)} on {device}" for device, need in needs.items())
        raise LimitError(f"{name}: out of memory; these tensors need {needed}. {_ADVICE}") from None


def _carve(
    arena: Arena, indexes: list[int], sizes: list[int], page_offsets: Sequence[int] | None
) -> dict[int, memoryview]:
    """As `_take`, and then closes the arena."""
    with contextlib.closing(arena):
        return _take(arena, indexes, sizes, page_offsets)


def _take(
    pages: Arena | PagePool,
    indexes: list[int],
    sizes: list[int],
    page_offsets: Sequence[int] | None,
) -> dict[int, memoryview]:
    """By index, the memory of those that fit."""
    taken = ((i, pages.take(sizes[i], page_offsets[i] if page_offsets else 0)) for i in indexes)
    return {index: memory for index, memory in taken if memory is not None}

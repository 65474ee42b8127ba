"""Allocates targets, and checks first that they fit."""

import contextlib
import ctypes
import mmap
import weakref
from collections import Counter
from collections.abc import Sequence

import torch

from shardload._base.config import KIB, MIB
from shardload._base.errors import LimitError
from shardload._base.text import format_size
from shardload._distributed.devices import CPU
from shardload._engine.capacity import free_bytes
from shardload._types.geometry import Shape, contiguous_stride
from shardload._types.work import Target

_HUGE_PAGE = 2 * MIB
# Smaller targets would waste too much of their last page in the arena.
_LEAST_IN_ARENA = 64 * KIB
_ADVICE = "Use more workers, or load less with include= or dtype=."

_from_memory = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous CPU tensor, which the caller must keep alive.

    Not `tensor.numpy()`, which would make the storage unresizable for good.
    """
    return _from_memory(tensor.data_ptr(), tensor.nbytes, _WRITABLE)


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
) -> list[torch.Tensor]:
    sizes = [target.nbytes for target in targets]
    needs: Counter[torch.device] = Counter()
    for device, size in zip(devices, sizes, strict=True):
        needs[device] += size
    for device, need in needs.items():
        if need > MIB and (free := free_bytes(device)) is not None and need > free:
            raise LimitError(
                f"{name}: these tensors need {format_size(need)} on {device}, which has "
                f"{format_size(free)} free. {_ADVICE}"
            )
    in_arena = [
        not resizable and size >= _LEAST_IN_ARENA and device == CPU
        for device, size in zip(devices, sizes, strict=True)
    ]
    try:
        arena = _Arena([size for size, inside in zip(sizes, in_arena, strict=True) if inside])
        return [
            arena.take(target)
            if inside
            else torch.empty(target.shape, dtype=target.dtype, device=d)
            for target, d, inside in zip(targets, devices, in_arena, strict=True)
        ]
    except (OSError, MemoryError, RuntimeError) as error:
        if "memory" not in f"{type(error).__name__} {error}".lower():
            raise
        needed = " and ".join(f"{format_size(need)} on {device}" for device, need in needs.items())
        raise LimitError(f"{name}: out of memory; these tensors need {needed}. {_ADVICE}") from None


def _in_pages(nbytes: int) -> int:
    return nbytes + -nbytes % mmap.PAGESIZE


class _Arena:
    """One mapping of huge pages: faulting in ordinary pages costs more than the read itself."""

    def __init__(self, sizes: list[int]) -> None:
        if sizes:
            total = sum(map(_in_pages, sizes))
            self._map = mmap.mmap(-1, total + _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANON)
            self._at = -ctypes.addressof(ctypes.c_char.from_buffer(self._map)) % _HUGE_PAGE
            if total >= _HUGE_PAGE:
                with contextlib.suppress(OSError, AttributeError):  # not every kernel has them
                    self._map.madvise(mmap.MADV_HUGEPAGE, self._at, total)

    def take(self, target: Target) -> torch.Tensor:
        start, size = self._at, _in_pages(target.nbytes)
        self._at += size
        memory = memoryview(self._map)[start : start + target.nbytes]
        # One tensor that is kept must not hold on to the pages of all the others.
        weakref.finalize(memory, self._map.madvise, mmap.MADV_DONTNEED, start, size).atexit = False
        storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
        return tensor_over(storage, target.dtype, target.shape)

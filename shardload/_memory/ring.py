"""A bounded set of staging buffers, made on first use."""

import threading
from typing import NamedTuple

import torch

from shardload._base.config import MIB
from shardload._distributed.devices import CPU
from shardload._native.arena import huge_pages, is_worth_one
from shardload._native.objects import bytes_of
from shardload._storage.source import Interrupted

# Large enough to hide the cost of a copy call, small enough to stay in cache.
_BUFFER_BYTES = 2 * MIB


class Buffer(NamedTuple):
    tensor: torch.Tensor
    memory: memoryview

    @classmethod
    def of_size(
        cls, nbytes: int, pinned_for: torch.device | None = None, is_huge: bool = True
    ) -> "Buffer":
        if pinned_for is None and is_huge and is_worth_one(nbytes):
            tensor = torch.frombuffer(huge_pages(nbytes), dtype=torch.uint8)
        elif pinned_for is None:
            tensor = torch.empty(nbytes, dtype=torch.uint8, device=CPU)
        else:
            with torch.cuda.device(pinned_for):  # or this thread would open a context on GPU 0
                tensor = torch.empty(nbytes, dtype=torch.uint8, device=CPU, pin_memory=True)
        return cls(tensor, bytes_of(tensor))


class Ring:
    """`is_huge` suits a disk, but a few bytes in a buffer then take a whole huge page."""

    def __init__(self, nbytes: int, pinned_for: torch.device | None, is_huge: bool = True) -> None:
        # A power of two, because the pinned allocator rounds up to one.
        self.buffer_bytes = min(_BUFFER_BYTES, 1 << (nbytes // 4).bit_length() - 1)
        self._unmade, self._pinned_for = nbytes // self.buffer_bytes, pinned_for
        self._is_huge = is_huge
        self._free: list[Buffer] = []
        self._changed = threading.Condition()
        self._closed = False

    def take(self) -> Buffer:
        with self._changed:
            self._changed.wait_for(lambda: self._free or self._unmade or self._closed)
            if self._closed:
                raise Interrupted
            if self._free:
                return self._free.pop()  # the one used last is still in cache
            self._unmade -= 1
        return Buffer.of_size(self.buffer_bytes, self._pinned_for, self._is_huge)

    def give_back(self, buffer: Buffer) -> None:
        with self._changed:
            self._free.append(buffer)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._free.clear()
            self._changed.notify_all()

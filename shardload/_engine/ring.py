"""A bounded set of staging buffers, made on first use."""

import threading
from typing import NamedTuple

import torch

from shardload._base.config import MIB
from shardload._engine.memory import CPU, bytes_of
from shardload._storage.source import Interrupted

# Large enough to hide the cost of a copy call, small enough to stay in cache.
_BUFFER_BYTES = 2 * MIB


class Buffer(NamedTuple):
    tensor: torch.Tensor
    memory: memoryview

    @classmethod
    def of_size(cls, nbytes: int, *, pinned: bool) -> "Buffer":
        tensor = torch.empty(nbytes, dtype=torch.uint8, device=CPU, pin_memory=pinned)
        return cls(tensor, bytes_of(tensor))


class Ring:
    def __init__(self, nbytes: int, pinned_for: torch.device | None) -> None:
        # A power of two, because the pinned allocator rounds up to one.
        self.buffer_bytes = min(_BUFFER_BYTES, 1 << (nbytes // 4).bit_length() - 1)
        self._unmade, self._pinned_for = nbytes // self.buffer_bytes, pinned_for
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
        if self._pinned_for is None:
            return Buffer.of_size(self.buffer_bytes, pinned=False)
        with torch.cuda.device(self._pinned_for):  # or this thread would open a context on GPU 0
            return Buffer.of_size(self.buffer_bytes, pinned=True)

    def give_back(self, buffer: Buffer) -> None:
        with self._changed:
            self._free.append(buffer)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

"""Ordered copies to one device, which may finish after the call that queued them."""

from collections.abc import Callable
from typing import Protocol

import torch


class Fence(Protocol):
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


class CopyQueue:
    """Runs its copies at once. Right for any device, but nothing overlaps."""

    pins = False

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Whether the readers can write a tensor's memory themselves.
        self.is_host = device.type == "cpu"

    def follow_caller(self) -> None:
        """Call on the thread that allocated new targets, before any copy to them."""

    def submit(self, copies: Callable[[], None]) -> Fence | None:
        """The source of `copies` must stay untouched until the fence, if any, has passed."""
        copies()
        return None

    def drain(self) -> None:
        pass


class CudaQueue(CopyQueue):
    pins = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)

    def follow_caller(self) -> None:
        # The allocator may have given the targets memory that the current stream still uses.
        self._stream.wait_stream(torch.cuda.current_stream(self.device))

    def submit(self, copies: Callable[[], None]) -> Fence:
        # Leaving the stream restores the current device's, which would open a context on GPU 0.
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            copies()
            return self._stream.record_event()

    def drain(self) -> None:
        self._stream.synchronize()


def queue_for(device: torch.device) -> CopyQueue:
    return CudaQueue(device) if device.type == "cuda" else CopyQueue(device)

"""Copies staged bytes into their targets, and frees each buffer once its copies have landed."""

import queue
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import torch

from shardload._base.threads import join
from shardload._memory import queues
from shardload._memory.destinations import Destinations
from shardload._memory.ring import Buffer, Ring
from shardload._types.work import ReadItem


class Segment(NamedTuple):
    """Bytes of a record that wait in a staging buffer."""

    at: int  # in the buffer
    start: int  # in the record
    nbytes: int
    items: list[ReadItem]


_Copies = list[tuple[Segment, ReadItem]]


class _Placement(NamedTuple):
    destinations: Destinations
    buffer: Buffer
    segments: list[Segment]
    landed: Future[None]


class Placer:
    """One thread places for all readers: torch gives each thread its own pool of helpers."""

    def __init__(
        self, devices: Iterable[torch.device], staging_bytes: int, *, for_disk: bool
    ) -> None:
        self._queues = {device: queues.queue_for(device) for device in devices}
        self.pinned_for = next((q.device for q in self._queues.values() if q.pins), None)
        self.has_host_targets = any(q.is_host for q in self._queues.values())
        self.ring = Ring(staging_bytes, self.pinned_for, is_huge=for_disk)
        self.seconds = 0.0
        self._inbox: queue.SimpleQueue[_Placement | None] = queue.SimpleQueue()
        self._in_flight: deque[tuple[_Placement, list[queues.Fence]]] = deque()
        self._thread = threading.Thread(target=self._serve, name="shardload-placer", daemon=True)
        self._is_started = threading.Lock()

    def follow_caller(self) -> None:
        for copies in self._queues.values():
            copies.follow_caller()

    def place(
        self, destinations: Destinations, data: torch.Tensor, segments: Iterable[Segment]
    ) -> list[queues.Fence]:
        """Copy from the caller's own `data`, which must stay as it is until the fences pass."""
        fences = [
            self._queues[device].submit(partial(_scatter, destinations, data, copies))
            for device, copies in _by_device(destinations, segments).items()
        ]
        return [fence for fence in fences if fence]

    def submit(
        self, destinations: Destinations, buffer: Buffer, segments: list[Segment]
    ) -> Future[None]:
        """Only readers call it, so Ctrl-C cannot come while the thread starts."""
        if self._is_started.acquire(blocking=False):
            self._thread.start()
        landed: Future[None] = Future()
        self._inbox.put(_Placement(destinations, buffer, segments, landed))
        return landed

    def close(self) -> None:
        """Call once nothing more will be submitted."""
        self._inbox.put(None)
        join(self._thread)
        for copies in self._queues.values():
            copies.drain()

    def _serve(self) -> None:
        while self._step():
            pass

    def _step(self) -> bool:
        # Readers may be waiting for the very buffers that are being copied.
        if self._in_flight and self._land(wait=self._inbox.empty()):
            return True
        if (batch := self._inbox.get()) is None:
            return False
        self._place(batch)
        return True

    def _place(self, batch: _Placement) -> None:
        began, fences = time.perf_counter(), []
        try:
            for device, copies in _by_device(batch.destinations, batch.segments).items():
                if fence := self._queues[device].submit(partial(self._copy, batch, device, copies)):
                    fences.append(fence)
        except Exception as error:
            self._fail(batch, error)
        else:
            self._in_flight.append((batch, fences))
        self.seconds += time.perf_counter() - began

    @torch.inference_mode()
    def _copy(self, batch: _Placement, device: torch.device, copies: _Copies) -> None:
        data, destinations, (segment, item) = batch.buffer.tensor, batch.destinations, copies[-1]
        is_plain = item.region is None and item.dtype == destinations.targets[item.target].dtype
        if not self._queues[device].is_host and not (len(copies) == 1 and is_plain):
            # One transfer for the whole batch. The device then scatters and casts, which is cheap.
            used, is_pinned = data[: segment.at + segment.nbytes], self.pinned_for is not None
            data = torch.empty_like(used, device=device).copy_(used, non_blocking=is_pinned)
        _scatter(destinations, data, copies)

    def _land(self, *, wait: bool) -> bool:
        """Free the oldest buffer in flight. False if its copies are still running."""
        batch, fences = self._in_flight[0]
        try:
            if not wait and not all(fence.query() for fence in fences):
                return False
            for fence in fences:
                fence.synchronize()
        except Exception as error:
            self._fail(batch, error)
        else:
            self.ring.give_back(batch.buffer)
            batch.landed.set_result(None)
        self._in_flight.popleft()
        return True

    def _fail(self, batch: _Placement, error: Exception) -> None:
        """The read then fails too. It must not wait for a buffer first."""
        self.ring.give_back(batch.buffer)
        batch.landed.set_exception(error)


def _by_device(
    destinations: Destinations, segments: Iterable[Segment]
) -> dict[torch.device, _Copies]:
    work: dict[torch.device, _Copies] = defaultdict(list)
    for segment in segments:
        for item in segment.items:
            work[destinations.targets[item.target].device].append((segment, item))
    return work


@torch.inference_mode()
def _scatter(destinations: Destinations, data: torch.Tensor, copies: _Copies) -> None:
    for segment, item in copies:
        destinations.place(item, data[segment.at : segment.at + segment.nbytes], segment.start)

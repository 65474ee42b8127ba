"""Copies staged bytes into their targets, and frees each buffer once its copies have landed."""

from collections import defaultdict, deque
from functools import partial

import torch

from shardload._engine import queues
from shardload._engine.destinations import Destinations
from shardload._engine.reader import Batch, Segment
from shardload._engine.ring import Buffer, Ring
from shardload._types.work import ReadItem


class Placer:
    """For one thread: torch gives each thread its own stream and its own pool of helpers."""

    def __init__(self, destinations: Destinations, staging_bytes: int) -> None:
        self._destinations = destinations
        self.devices = {target.device for target in destinations.targets}
        self._queues = {device: queues.queue_for(device) for device in self.devices}
        pinned_for = next((q.device for q in self._queues.values() if q.pins), None)
        self.pins = pinned_for is not None
        self.ring = Ring(staging_bytes, pinned_for)
        self.writes_targets = any(queue.is_host for queue in self._queues.values())
        self._in_flight: deque[tuple[Buffer, list[queues.Fence]]] = deque()

    def place(self, batch: Batch) -> None:
        work: dict[torch.device, list[tuple[Segment, ReadItem]]] = defaultdict(list)
        for segment in batch.segments:
            for item in segment.items:
                work[self._destinations.targets[item.target].device].append((segment, item))
        fences = [
            self._queues[device].submit(partial(self._copy, batch.buffer.tensor, device, copies))
            for device, copies in work.items()
        ]
        self._in_flight.append((batch.buffer, [fence for fence in fences if fence]))
        self.reclaim(wait=False)

    def _copy(
        self, data: torch.Tensor, device: torch.device, copies: list[tuple[Segment, ReadItem]]
    ) -> None:
        segment, item = copies[-1]
        is_plain = (
            item.region is None and item.dtype == self._destinations.targets[item.target].dtype
        )
        if not self._queues[device].is_host and not (len(copies) == 1 and is_plain):
            # One transfer for the whole batch. The device then scatters and casts, which is cheap.
            used = data[: segment.at + segment.nbytes]
            data = torch.empty_like(used, device=device).copy_(used, non_blocking=self.pins)
        for segment, item in copies:
            self._destinations.place(
                item, data[segment.at : segment.at + segment.nbytes], segment.start
            )

    def reclaim(self, *, wait: bool) -> bool:
        """Free the buffers whose copies are done; with `wait`, at least one. False if none was."""
        freed = False
        while self._in_flight:
            fences = self._in_flight[0][1]
            if not (wait and not freed) and not all(fence.query() for fence in fences):
                break
            for fence in fences:
                fence.synchronize()
            self.ring.give_back(self._in_flight.popleft()[0])
            freed = True
        return freed

    def drain(self) -> None:
        for queue in self._queues.values():
            queue.drain()
        self._in_flight.clear()

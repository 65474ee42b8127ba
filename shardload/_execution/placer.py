"""Copies staged bytes into their targets, and frees each buffer once its copies have landed."""

from collections import defaultdict, deque
from functools import partial

import torch

from shardload._execution import queues
from shardload._execution.landing import Landing
from shardload._execution.reader import Batch, Segment
from shardload._execution.ring import Buffer, Ring
from shardload._types.work import Want


class Placer:
    """For one thread: torch gives each thread its own stream and its own pool of helpers."""

    def __init__(self, landing: Landing, staging_bytes: int) -> None:
        self._landing = landing
        self.devices = {target.device for target in landing.targets}
        self._queues = {device: queues.queue_for(device) for device in self.devices}
        pinned_for = next((q.device for q in self._queues.values() if q.pins), None)
        self.pins = pinned_for is not None
        self.ring = Ring(staging_bytes, pinned_for)
        self.writes_targets = any(queue.is_host for queue in self._queues.values())
        self._in_flight: deque[tuple[Buffer, list[queues.Fence]]] = deque()

    def place(self, batch: Batch) -> None:
        work: dict[torch.device, list[tuple[Segment, Want]]] = defaultdict(list)
        for segment in batch.segments:
            for want in segment.wants:
                work[self._landing.targets[want.target].device].append((segment, want))
        fences = [
            self._queues[device].submit(partial(self._copy, batch.buffer.tensor, device, copies))
            for device, copies in work.items()
        ]
        self._in_flight.append((batch.buffer, [fence for fence in fences if fence]))
        self.reclaim(wait=False)

    def _copy(
        self, data: torch.Tensor, device: torch.device, copies: list[tuple[Segment, Want]]
    ) -> None:
        segment, want = copies[-1]
        is_plain = want.region is None and want.dtype == self._landing.targets[want.target].dtype
        if not self._queues[device].is_host and not (len(copies) == 1 and is_plain):
            # One transfer for the whole batch. The device then scatters and casts, which is cheap.
            used = data[: segment.at + segment.nbytes]
            data = torch.empty_like(used, device=device).copy_(used, non_blocking=self.pins)
        for segment, want in copies:
            self._landing.place(want, data[segment.at : segment.at + segment.nbytes], segment.start)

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

"""Tensors one by one, each handed over only after its batch has passed validation."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import replace

import torch

from shardload._distributed.channel import Channel
from shardload._engine.batch_queue import BatchQueue, Named
from shardload._engine.job import Job
from shardload._engine.report import Report
from shardload._engine.session import Session
from shardload._planning.selection import Selected
from shardload._types.manifest import Mispredicted, Misread


class Streaming:
    """One rank's run of a stream. Every rank gets every tensor, in the same order."""

    def __init__(
        self,
        channel: Channel,
        job: Job,
        select: Callable[[Job], Selected],
        device: torch.device,
        *,
        in_order: bool,
    ) -> None:
        self._channel, self._job, self._select, self._device = channel, job, select, device
        self._in_order = in_order
        self._handed_over: set[str] = set()
        self._earlier: list[Report] = []
        self.selected: Selected | None = None
        self.report: Report | None = None

    def run(self) -> Generator[Named | None, None, None]:
        """Yields None as soon as the reads are under way."""
        hopeful, careful = self._job.tries()
        with suppress(Mispredicted):
            yield from self._try_until_read_right(hopeful)
            return
        yield from self._try_until_read_right(careful)

    def _try_until_read_right(self, job: Job) -> Iterator[Named | None]:
        """A damaged header can be put right only until the first tensor has been handed over."""
        for retries_left in range(job.config.retries, -1, -1):
            try:
                yield from self._try(job)
                return
            except Misread:
                if self._handed_over or not retries_left:
                    raise

    def _try(self, job: Job) -> Iterator[Named | None]:
        channel, ready = self._channel, deque[Named]()
        with channel.sharing_errors(), job.connected() as job:
            self.selected = selected = self._select(job)
            left = {n: info for n, info in selected.tensors.items() if n not in self._handed_over}
            selected = replace(selected, tensors=left)
            with Session(job, selected.manifest, [self._device]) as session:
                session.join(channel)
                queue = BatchQueue(
                    session, channel, job, selected, self._device, in_order=self._in_order
                )
                yield None
                try:
                    while queue.has_more:
                        while ready:
                            yield ready.popleft()
                        ready = queue.take()
                        self._handed_over.update(name for name, _ in ready)
                except Mispredicted:
                    if self._handed_over:
                        self._earlier.append(session.own_report(str(self._device)))
                    raise
                report = session.report(str(self._device), self._earlier)
            channel.vote()
        # The last batch comes after the last call to the others, so a rank may leave during it.
        self.report = report
        while ready:
            yield ready.popleft()

"""One rank's threads: many that read and check, and one that places."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

import torch

from shardload._base.threads import ThreadPool
from shardload._distributed.channel import Channel
from shardload._exchange.lanes import Lanes
from shardload._exchange.stripe import Arrival, StripeBuffer
from shardload._memory.destinations import Destinations
from shardload._memory.placer import Placer
from shardload._read.reader import ChunkReader, ReadContext
from shardload._types.work import Read, ReadTrace, Receipt
from shardload._verify.scanning import Scan, Scanned, Scanner

T = TypeVar("T")


class Pipeline:
    """Reads run in the order of `submit`, whatever the calling thread does. Always `close`."""

    def __init__(
        self,
        context: ReadContext,
        devices: Iterable[torch.device],
        pool: ThreadPool,
        *,
        for_disk: bool,
    ) -> None:
        self._context = context
        self._concurrency, self._is_cache_cold = pool.limit, False
        self._pending: set[Future[Any]] = set()
        self._scanning: ThreadPool | None = None
        self._lanes: Lanes | None = None
        self.placer = Placer(devices, context.source.config.staging_bytes, for_disk=for_disk)
        self.traces: list[ReadTrace] = []
        self._pool = pool

    def widen(self, concurrency: int) -> None:
        self._pool.limit = max(self._pool.limit, concurrency)

    def narrow(self, concurrency: int, *, is_cold: bool) -> None:
        """For reads that all come from the disk cache."""
        self._pool.limit, self._is_cache_cold = concurrency, is_cold

    def restore(self) -> None:
        """Undo `narrow`, also for the reads that are waiting."""
        self._is_cache_cold = False
        if self._pool.limit < self._concurrency:
            self._pool.limit = self._concurrency
            self._pool.start_all(lambda: None)

    def lanes_for(self, channel: Channel) -> Lanes:
        self._lanes = self._lanes or Lanes(channel)
        return self._lanes

    def submit(self, read: Read, into: Destinations | StripeBuffer) -> Arrival:
        """The receipts come only once the bytes have landed."""
        return self._run(partial(self._carry_out, read, into))

    def scan(self, scans: Sequence[Scan], *, fresh: bool) -> Future[list[Scanned]]:
        source, files, stored = self._context.source, self._context.files, self._context.stored
        scanner = Scanner(source, files, stored, self._run, self._concurrency, fresh=fresh)
        self._scanning = self._scanning or ThreadPool(1, "shardload-scanner")
        return self._watched(self._scanning.submit(partial(scanner.run, scans)))

    def _run(self, task: Callable[[], T]) -> Future[T]:
        return self._watched(self._pool.submit(task))

    def _watched(self, future: Future[T]) -> Future[T]:
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    def _carry_out(self, read: Read, into: Destinations | StripeBuffer) -> list[Receipt]:
        context = self._context._replace(is_cold=True) if self._is_cache_cold else self._context
        reader = ChunkReader(context, self.placer, read, into)
        self.traces.append(reader.run())
        return reader.receipts

    def close(self) -> None:
        self._pool.cancel()
        if not all(arrival.done() for arrival in self._pending.copy()):
            self._context.source.interrupt()
        self.placer.ring.close()
        if self._scanning:
            self._scanning.close()
        self._pool.close()
        if self._lanes:
            self._lanes.close()
        self.placer.close()

"""One rank's threads: many that read and check, and one that places."""

from collections.abc import Iterable
from concurrent.futures import Future
from functools import partial

import torch

from shardload._base.threads import ThreadPool
from shardload._engine.destinations import Destinations
from shardload._engine.placer import Placer
from shardload._engine.reader import Held, Origin, Reader
from shardload._types.work import Read, ReadTrace, Receipt

Arrival = Future[list[Receipt]]


class Pipeline:
    """Reads run in the order of `submit`, whatever the calling thread does. Always `close`."""

    def __init__(self, origin: Origin, devices: Iterable[torch.device], concurrency: int) -> None:
        self._origin = origin
        self._pending: set[Arrival] = set()
        self.placer = Placer(devices, origin.source.config.staging_bytes)
        self.traces: list[ReadTrace] = []
        self._pool = ThreadPool(concurrency, "shardload-reader")

    def submit(self, read: Read, into: Destinations | Held) -> Arrival:
        """The receipts come only once the bytes have landed."""
        arrival = self._pool.submit(partial(self._carry_out, read, into))
        self._pending.add(arrival)
        arrival.add_done_callback(self._pending.discard)
        return arrival

    def _carry_out(self, read: Read, into: Destinations | Held) -> list[Receipt]:
        reader = Reader(self._origin, self.placer, read, into)
        self.traces.append(reader.run())
        return reader.receipts

    def close(self) -> None:
        self._pool.cancel()
        if not all(arrival.done() for arrival in self._pending.copy()):
            self._origin.source.interrupt()
        self.placer.ring.close()
        self._pool.close()
        self.placer.close()

"""One rank's pass over its part: threads read, while the calling thread places."""

import queue
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from shardload._engine.destinations import Destinations
from shardload._engine.placer import Placer
from shardload._engine.reader import Batch, Reader, Surroundings
from shardload._storage.source import Source
from shardload._types.work import Outcome, Part, Read, ReadTrace, Receipt

_Result = tuple[list[Receipt], ReadTrace]


class Pass:
    """Call `submit` for each read, `pump` until `is_done`, then `finish`. Always `close`."""

    def __init__(
        self, source: Source, destinations: Destinations, part: Part, *, checksum: bool
    ) -> None:
        self._source, self.destinations, self.part = source, destinations, part
        self._began = time.perf_counter()
        self._before = source.bytes_read, source.requests, source.retries
        self._placer = Placer(destinations, source.config.staging_bytes)
        self.pins, self.devices = self._placer.pins, self._placer.devices
        self._inbox: queue.SimpleQueue[Batch | Future[_Result]] = queue.SimpleQueue()
        ring, direct = self._placer.ring, self._placer.writes_targets
        self._around = Surroundings(
            source, part, destinations, ring, self._inbox.put, checksum, direct
        )
        self._pool = ThreadPoolExecutor(part.concurrency, thread_name_prefix="shardload")
        self._receipts: list[Receipt] = []
        self._traces: list[ReadTrace] = []
        self._place_s = self.exchange_s = 0.0
        self.pending: set[Future[_Result]] = set()

    @property
    def is_done(self) -> bool:
        return not self.pending

    @property
    def bytes_read(self) -> int:
        return self._source.bytes_read - self._before[0]

    def submit(self, read: Read, held: Mapping[int, memoryview] | None = None) -> Future[_Result]:
        future = self._pool.submit(_carry_out, Reader(self._around, read, held or {}))
        self.pending.add(future)
        future.add_done_callback(self._inbox.put)
        return future

    def pump(self, timeout_s: float, until: set[Future[_Result]] | None = None) -> None:
        """Place what arrives until the reads in `until`, by default all, are done."""
        deadline = time.monotonic() + timeout_s
        while self.pending if until is None else not until.isdisjoint(self.pending):
            if (left := deadline - time.monotonic()) <= 0:
                return
            # Readers may be waiting for the very buffers that are being copied.
            if self._inbox.empty() and self._placer.reclaim(wait=True):
                continue
            try:
                item = self._inbox.get(timeout=left)
            except queue.Empty:
                return
            if isinstance(item, Batch):
                began = time.perf_counter()
                with torch.inference_mode():
                    self._placer.place(item)
                self._place_s += time.perf_counter() - began
            else:
                receipts, trace = item.result()
                self.pending.remove(item)
                self._receipts += receipts
                self._traces.append(trace)

    def finish(self, device: str) -> Outcome:
        """The receipts, which are handed out only now that every copy has landed."""
        began, source = time.perf_counter(), self._source
        self._placer.drain()
        self._place_s += time.perf_counter() - began
        for file in self.part.files.values():
            source.confirm(file)
        nbytes, requests, retries = self._before
        return Outcome(
            self._receipts,
            self._traces,
            device,
            source.bytes_read - nbytes,
            source.requests - requests,
            source.retries - retries,
            time.perf_counter() - self._began,
            self._place_s,
            self.exchange_s,
        )

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        if self.pending:
            self._source.interrupt()
            self._placer.ring.close()
        # The threads write through bare pointers, so the targets must outlive them.
        self._pool.shutdown()
        self._placer.drain()


def _carry_out(reader: Reader) -> _Result:
    return reader.receipts, reader.run()

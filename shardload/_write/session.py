"""One save on one rank, from the ranks' agreement to the commit. Ctrl-C never lands in here."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

from shardload._base.config import Config
from shardload._base.errors import MismatchError, WorldError
from shardload._base.threads import ThreadPool, in_thread
from shardload._distributed.channel import MEETING_S, Channel
from shardload._distributed.node import this_node
from shardload._read.report import RankReport, Report
from shardload._storage.location import Location
from shardload._storage.sink import Sink
from shardload._types.file_layout import FileLayout
from shardload._types.upload import PartReceipt, Staged, Upload
from shardload._write.catalog import Catalog
from shardload._write.contents import Contents
from shardload._write.memory import Queues
from shardload._write.plan import Plan
from shardload._write.supply import Supply
from shardload._write.writer import Writer

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    location: Location
    config: Config
    overwrite: bool
    contents: Contents
    in_place: bool = False  # as for a `Sink`


class Session:
    """`stop` is set if the caller is interrupted. It is heeded until the commit begins."""

    def __init__(self, job: Job, channel: Channel, queues: Queues, stop: threading.Event) -> None:
        self._job, self._channel, self._queues, self._stop = job, channel, queues, stop
        self._uri, self._began = job.location.name, time.monotonic()

    def run(self) -> Report:
        channel, job = self._channel, self._job
        # The writers end first, then the sink, which aborts what has not been committed.
        with contextlib.ExitStack() as store, contextlib.ExitStack() as writers:
            try:
                with channel.sharing_errors():
                    self._agree_on_place()
                    sink = store.enter_context(
                        Sink(job.location, job.config, in_place=job.in_place)
                    )
                    staged, ranks = self._write(sink, writers)
            except BaseException:
                # No part is sent after the abort, and no rank raises before it.
                for stack in writers, store:
                    stack.close()
                    with contextlib.suppress(Exception):
                        channel.vote()
                raise
            writers.close()
            ranks[0] = self._commit(sink, staged, ranks[0])
        requests, retries = sum(r.requests for r in ranks), sum(r.retries for r in ranks)
        seconds = time.monotonic() - self._began
        traces: tuple[list[Any], ...] = tuple([] for _ in ranks)
        return Report(self._uri, "written", 0, requests, retries, seconds, tuple(ranks), traces)

    def _agree_on_place(self) -> None:
        job, rank = self._job, self._channel.rank
        if job.location.handle is not None and self._channel.size > 1:
            raise ValueError(
                f"{self._uri} is an open file, which ranks cannot share. Give a path or a URI, "
                "or pass group=False to save alone."
            )
        uri, kind = self._channel.broadcast((self._uri, type(job.contents).__name__))
        if uri != self._uri:
            raise MismatchError(
                f"rank 0 saves to {uri}, but rank {rank} to {self._uri}. All ranks write one file "
                "together. For a file of each rank's own, pass group=False."
            )
        if kind != type(job.contents).__name__:
            raise MismatchError(f"{uri}: ranks 0 and {rank} save in different formats.")

    def _write(
        self, sink: Sink, writers: contextlib.ExitStack
    ) -> tuple[list[Staged], list[RankReport]]:
        channel, contents = self._channel, self._job.contents
        catalog = Catalog(self._uri, contents, channel, self._queues)
        self._on_leader(lambda: contents.look_at(sink))
        files = contents.lay_out(catalog, channel)
        # Rank 0's settings decide, and a file that is too large is refused here.
        cuts = channel.broadcast([] if channel.rank else [sink.parts(f.size) for f in files])
        plan = Plan(files, cuts)
        if not contents.arriving:
            plan.share_out(self._uri, contents, catalog, channel, is_single=sink.is_sequential)
        self._heed_stop()
        uploads = self._on_leader(lambda: self._begin(sink, files))
        writer = Writer(channel.rank, plan, Supply(self._queues, sink.config), sink, uploads)
        running: list[Future[None]] = []
        for step in writer.close, lambda: wait(running), contents.interrupt, writer.stop:
            writers.callback(step)  # they run in reverse
        writer.peers.meet(channel)
        running.append(in_thread(lambda: writer.run(contents.arriving)))
        while True:
            is_busy = not wait(running, MEETING_S).done
            self._heed_stop()
            if not is_busy:
                running[0].result()
            if not channel.vote(busy=is_busy).busy:
                break
        receipts: list[list[PartReceipt]] = [[] for _ in files]
        for theirs in channel.gather(writer.receipts):
            for file, receipt in theirs:
                receipts[file].append(receipt)
        own = self._own_report(sink, writer.retries)
        self._heed_stop()
        return list(zip(uploads, receipts, strict=True)), channel.all_gather(own)

    def _heed_stop(self) -> None:
        if self._stop.is_set():
            raise interrupted(self._channel.rank)

    def _begin(self, sink: Sink, files: Sequence[FileLayout]) -> list[Upload]:
        def begin(file: FileLayout) -> Upload:
            overwrite = self._job.overwrite and self._job.contents.may_replace(file.name)
            return sink.begin(file.name, file.size, overwrite=overwrite)

        with contextlib.closing(ThreadPool(sink.concurrency, "shardload-writer")) as pool:
            begun = [pool.submit(functools.partial(begin, file)) for file in files]
            return [upload.result() for upload in begun]

    def _on_leader(self, action: Callable[[], T], *, is_final: bool = False) -> T:
        """Rank 0 sees it through even if the others are lost. If `is_final`, it then goes on."""
        running: Any = in_thread(action) if self._channel.rank == 0 else None
        try:
            return self._channel.from_leader(lambda: running.result())
        except WorldError as error:
            if is_final and running and not running.exception():
                return running.result()
            if is_final and not running:
                error.add_note(f"Rank 0 was committing, so {self._uri} may be the new file.")
            raise
        finally:
            wait([running] if running else [])

    def _commit(self, sink: Sink, staged: list[Staged], before: RankReport) -> RankReport:
        """Returns rank 0's report."""

        def commit() -> RankReport:
            retries = before.retries - sink.retries
            try:
                self._job.contents.commit(sink, staged)
            except BaseException:
                sink.each(sink.abort, [upload for upload, _ in staged])  # before any rank raises
                raise
            return self._own_report(sink, retries)

        return self._on_leader(commit, is_final=True)

    def _own_report(self, sink: Sink, retries: int) -> RankReport:
        who = self._channel.rank, this_node().node, str(self._queues.device)
        counts = 0, sink.requests, sink.retries + retries
        seconds = time.monotonic() - self._began, 0.0, 0.0, 0.0, 0.0
        return RankReport(*who, *counts, *seconds, bytes_written=sink.bytes_written)


def interrupted(rank: int) -> WorldError:
    return WorldError(f"rank {rank} was interrupted, so nothing was saved. Save again.")

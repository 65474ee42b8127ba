"""Tensors one by one, each handed over only after its batch has passed validation."""

import inspect
import os
import threading
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from shardload._distributed.channel import Channel
from shardload._native.objects import keep_forever
from shardload._planning.selection import Selected
from shardload._read.batch_queue import BatchQueue, Named
from shardload._read.checkpoint import Checkpoint, attempts
from shardload._read.options import LoadOptions
from shardload._read.report import Report
from shardload._types.restart import Restart

_LONGEST_CLOSE_S = 5.0


class BatchStream:
    """One rank's run of a stream. Every rank gets every tensor, in the same order.

    With `arrange`, the stream has the tensors that it returns, in their order and not the file's.
    """

    def __init__(
        self, device: torch.device, arrange: Callable[[Checkpoint], Selected] | None = None
    ) -> None:
        self._device, self._arrange = device, arrange
        self._handed_over: set[str] = set()
        self._ready: deque[Named] = deque()
        self._queue: BatchQueue | None = None
        self._earlier: list[Report] = []
        self._report: Report | None = None
        self.report: Report | None = None  # once all ranks have ended

    def run(
        self, options: LoadOptions, channel: Channel, same: Mapping[str, object]
    ) -> Generator[Named | None, None, None]:
        """Yields None as soon as the reads are under way."""
        same = {**same, "Config.stream_bytes": options.config.stream_bytes}
        yield from attempts(options, channel, self._all_but_the_last, same)
        yield from self._the_last()

    def within(self, checkpoint: Checkpoint) -> Generator[Named, None, None]:
        """In place of `run`, for a caller that is itself inside an attempt."""
        with closing(self._all_but_the_last(checkpoint)) as tensors:
            yield from filter(None, tensors)
        yield from self._the_last()

    def omit(self, names: Collection[str]) -> None:
        """These need not come, though some may. Every rank calls it alike, at the same tensor."""
        if self._queue:
            self._queue.omit(names)

    def _the_last(self) -> Iterator[Named]:
        """It comes after the last call to the others, so a rank may leave during it."""
        self.report = self._report
        while self._ready:
            yield self._ready.popleft()

    def _all_but_the_last(self, checkpoint: Checkpoint) -> Generator[Named | None, None, None]:
        """After a restart, it goes on with the tensors that are left."""
        channel, device, arrange = checkpoint.channel, self._device, self._arrange
        selected = arrange(checkpoint) if arrange else checkpoint.selected
        left = {n: info for n, info in selected.tensors.items() if n not in self._handed_over}
        selected = replace(selected, tensors=left)
        with checkpoint.session([device]) as session:
            try:
                # The others hear of an error before this rank waits for its own reads to end.
                with channel.sharing_errors():
                    session.join(channel)
                    self._queue = queue = BatchQueue(
                        checkpoint, session, selected, device, in_order=bool(arrange)
                    )
                    yield None
                    while queue.has_more:
                        while self._ready:
                            yield self._ready.popleft()
                        self._ready = queue.take()
                        self._handed_over.update(name for name, _ in self._ready)
                    self._report = session.report(str(device), self._earlier)
            except Restart as restart:
                # Only a record's own CRC vouches for what has been handed over.
                if self._handed_over and (restart.is_misread or restart.parts):
                    raise restart.error from None
                if self._handed_over:
                    self._earlier.append(session.own_report(str(device)))
                raise
            finally:
                self._queue = None


def close_dropped(generator: Generator[Any, None, None], pid: int) -> None:
    """For a finalizer of a generator that owns threads, and was started in process `pid`.

    The collector may call this in one of those threads, or under a lock that they need.
    """
    if inspect.getgeneratorstate(generator) == inspect.GEN_CLOSED:
        return
    if os.getpid() != pid:  # closing it, even at exit, would shut down the parent's connections
        keep_forever(generator)
        return
    closer = threading.Thread(target=generator.close, name="shardload-close", daemon=True)
    try:
        closer.start()
    except RuntimeError:  # the interpreter is ending
        generator.close()
    else:
        closer.join(
            0 if threading.current_thread().name.startswith("shardload") else _LONGEST_CLOSE_S
        )

"""Reads one range of an object: from the cache where it has it, else from the store into both."""

import logging
import time
from collections import deque
from contextlib import ExitStack
from typing import NamedTuple

from shardload._base.checksums import Crc
from shardload._storage.cache.lease import Lease
from shardload._storage.cache.range_file import (
    Damaged,
    RangeFileReader,
    RangeFileWriter,
    most_disk_bytes,
)
from shardload._storage.cache.ranges import Claim, Piece, Range, RangeEntry
from shardload._storage.source import RangeReader, Source
from shardload._types.manifest import File

log = logging.getLogger("shardload")


class Step(NamedTuple):
    piece: Piece
    entry: RangeEntry | None = None  # where it is, or is to be kept
    claim: Claim | None = None


class CachedRangeReader(RangeReader):
    """It closes the steps' claims. If it `is_spoiled` in the end, its bytes must be read again."""

    def __init__(
        self,
        source: Source,
        lease: Lease,
        file: File,
        steps: list[Step],
        algorithm: Crc,
        *,
        fresh: bool,
    ) -> None:
        super().__init__(source, file, steps[0].piece.start, steps[-1].piece.stop)
        self._lease, self._algorithm, self._fresh = lease, algorithm, fresh
        self._steps, self._claims = deque(steps), {step.claim for step in steps if step.claim}
        self._opened = ExitStack()  # for the current step
        self._origin: RangeFileReader | RangeReader | None = None
        self._writer: RangeFileWriter | None = None
        self._damaged: Step | None = None

    @property
    def is_spoiled(self) -> bool:
        return self._damaged is not None

    def __exit__(self, *_: object) -> None:
        try:
            self._opened.close()
        finally:
            while self._claims:
                self._claims.pop().close()

    def fill(self, buffer: memoryview) -> None:
        began, total, is_known = time.perf_counter(), 0, True
        while buffer:
            step = self._steps[0]
            origin = self._origin = self._origin or self._open(step)
            count = min(len(buffer), step.piece.stop - self.position)
            if isinstance(origin, RangeFileReader):
                crc = self._copy(step, origin, buffer[:count])
            else:
                crc = self._download(step, origin, buffer[:count])
            total = self._algorithm.join(total, crc or 0, count)
            is_known &= crc is not None
            self.position, buffer = self.position + count, buffer[count:]
            if self.position == step.piece.stop:
                self._opened.close()
                self._origin = self._writer = None
                self._steps.popleft()
        self.last_crc = total if is_known else None
        self.seconds += time.perf_counter() - began

    def _open(self, step: Step) -> RangeFileReader | RangeReader:
        (start, stop, held), entry = step.piece, step.entry
        if entry and held:
            try:
                cached = entry.open(step.piece)
            except (FileNotFoundError, NotADirectoryError):
                entry.refresh()
            except (OSError, Damaged):
                self._drop(step)
            else:
                self._opened.callback(cached.close)
                return cached
        stream = RangeReader(self._source, self._file, start, stop, fresh=self._fresh)
        self._opened.enter_context(stream)
        if entry and self._lease.take_room(entry, room := most_disk_bytes(stop - start)):
            self._opened.callback(self._lease.settle, room)
            draft, _ = entry.paths_for(Range(start, stop, self._lease.owner))
            try:
                self._writer = RangeFileWriter(draft, start, stop, self._algorithm)
                self._opened.callback(self._writer.close)
            except FileExistsError:  # another of our threads is at it
                pass
            except OSError as error:
                self._lease.stop_writing(error)
        stream.skip_to(start)
        return stream

    def _copy(self, step: Step, cached: RangeFileReader, buffer: memoryview) -> int | None:
        if step is self._damaged:
            return None
        try:
            crc = cached.fill(buffer)
        except Damaged:
            self._damaged = step
            self._drop(step)
            return None
        self._source.count(nbytes=len(buffer), from_cache=len(buffer))
        return crc if cached.algorithm is self._algorithm else None

    def _drop(self, step: Step) -> None:
        assert step.entry is not None
        assert step.piece.held_in is not None
        log.warning("%s: the disk cache's copy of a part is damaged; fetching it", self._file.name)
        step.entry.remove(step.piece.held_in)

    def _download(self, step: Step, stream: RangeReader, buffer: memoryview) -> int | None:
        (start, stop, _), entry, claim = step
        stream.fill(buffer)
        if is_last := stream.position == stop:
            stream.skip_to(stream.stop)
        if self._writer is None or entry is None:
            return None
        if claim:
            claim.show_progress()
        crc = self._algorithm.update(buffer, 0)
        try:
            self._writer.add(buffer, crc)
            if is_last:
                self._writer.finish(entry.paths_for(Range(start, stop, self._lease.owner))[1])
        except OSError as error:
            self._writer = None
            self._lease.stop_writing(error)
        return crc

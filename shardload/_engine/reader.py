"""Carries out one request: reads it, checksums and byteswaps it in cache, and passes it on."""

import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy
from zlib_ng import zlib_ng

from shardload._base.config import KIB, MIB
from shardload._engine.destinations import Destinations
from shardload._engine.inflater import Inflater
from shardload._engine.ring import Buffer, Ring
from shardload._storage.source import RangeReader, Source
from shardload._types.manifest import Record
from shardload._types.work import Chunk, Part, Read, ReadItem, ReadTrace, Receipt

# Read, checksum and byteswap take turns on a block, so that it comes from memory only once.
# In smaller blocks the interpreter's cost shows.
_BLOCK_BYTES = 2 * MIB
# Chunks up to this size are read together with their neighbours, and then copied.
_SMALL_BYTES = 64 * KIB


class Segment(NamedTuple):
    """Bytes of a record that wait in a staging buffer."""

    at: int  # in the buffer
    start: int  # in the record
    nbytes: int
    items: list[ReadItem]


class Batch(NamedTuple):
    buffer: Buffer
    segments: list[Segment]


class Surroundings(NamedTuple):
    source: Source
    part: Part
    destinations: Destinations
    ring: Ring
    hand_over: Callable[[Batch], None]
    checksum: bool
    writes_targets: bool  # False if every byte must go through the ring


class Reader:
    """`held` gives the memory for chunks that are kept for an exchange."""

    def __init__(self, around: Surroundings, read: Read, held: Mapping[int, memoryview]) -> None:
        self._around, self._read, self._held = around, read, held
        self._records, self._ring, self._destinations = (
            around.part.records,
            around.ring,
            around.destinations,
        )
        self._check_s = 0.0
        self.receipts: list[Receipt] = []

    def run(self) -> ReadTrace:
        read, began, clock = self._read, time.time(), time.perf_counter()
        file = self._around.part.files[read.file]
        with RangeReader(self._around.source, file, read.start, read.stop) as self._stream:
            done = 0
            while done < len(read.chunks):
                done += self._take_small(done) or self._take_large(read.chunks[done])
            self._skip_to(read.stop)
        seconds, thread = time.perf_counter() - clock, threading.get_ident()
        nbytes = read.stop - read.start
        return ReadTrace(began, seconds, nbytes, thread, self._stream.seconds, self._check_s)

    def _skip_to(self, position: int) -> None:
        while (left := position - self._stream.position) > 0:
            self._stream.fill(memoryview(bytearray(min(left, _BLOCK_BYTES))))

    def _take_small(self, first: int) -> int:
        """Read as many small chunks as fit one buffer. Returns how many."""
        chunks, records, base = self._read.chunks, self._records, self._stream.position
        count, end, room = 0, base, base + self._ring.buffer_bytes
        for index in range(first, len(chunks)):
            chunk = chunks[index]
            record = records[chunk.record]
            is_small = chunk.stop - chunk.start <= _SMALL_BYTES and record.deflated_bytes is None
            if not is_small or record.offset + chunk.stop > room:
                break
            count, end = count + 1, record.offset + chunk.stop
        if count < 2:
            return 0
        buffer = self._ring.take()
        memory, segments = buffer.memory, []
        self._stream.fill(memory[: end - base])
        clock = time.perf_counter()
        for number, index, start, stop, _, _ in chunks[first : first + count]:
            record, flaw = records[index], ""
            if start == 0 and record.mark:
                at = record.mark_offset - base
                flaw = _compare_mark(record, memory[at : at + len(record.mark)])
            at = record.offset + start - base
            data = memory[at : at + stop - start]
            crc = self._check(record, data, 0)
            items = self._destinations.items_in(index, start, stop)
            if (home := self._home(number, items, start, stop)) is not None:
                home[:] = data
            elif items:
                segments.append(Segment(at, start, len(data), items))
            self.receipts.append(Receipt(number, index, start, start + len(data), crc, flaw))
        self._check_s += time.perf_counter() - clock
        self._pass_on(buffer, segments)
        return count

    def _take_large(self, chunk: Chunk) -> int:
        number, index, start, stop, _, _ = chunk
        record, flaw = self._records[index], ""
        if start == 0 and record.mark:
            self._skip_to(record.mark_offset)
            lead = memoryview(bytearray(record.offset - record.mark_offset))
            self._stream.fill(lead)
            flaw = _compare_mark(record, lead[: len(record.mark)])
        self._skip_to(record.offset + start)
        inflater = None if record.deflated_bytes is None else Inflater(self._stream, record)
        fill = inflater.fill if inflater else self._stream.fill
        home = self._home(number, self._destinations.items_in(index, start, stop), start, stop)
        at, crc = start, 0
        while at < stop:
            if home is None:
                buffer = self._ring.take()
                block = buffer.memory[: stop - at]
            else:
                block = home[at - start : at - start + _BLOCK_BYTES]
            fill(block)
            clock = time.perf_counter()
            crc = self._check(record, block, crc)
            self._check_s += time.perf_counter() - clock
            if home is None:
                items = self._destinations.items_in(index, at, at + len(block))
                self._pass_on(buffer, [Segment(0, at, len(block), items)] if items else [])
            at += len(block)
        if inflater:
            flaw = inflater.finish() or flaw
        self.receipts.append(Receipt(number, index, start, at, crc, flaw))
        return 1

    def _home(self, chunk: int, items: list[ReadItem], start: int, stop: int) -> memoryview | None:
        """Where a chunk's bytes can go as they are."""
        if self._held:
            return self._held[chunk]
        if len(items) == 1 and self._around.writes_targets:
            return self._destinations.host_memory(items[0], start, stop)
        return None

    def _check(self, record: Record, data: memoryview, crc: int) -> int:
        if self._around.checksum and record.crc is not None:
            crc = zlib_ng.crc32(data, crc)  # of the stored bytes, so before the swap
        if record.swap_width > 1:
            byteswap(data, record.swap_width)
        return crc

    def _pass_on(self, buffer: Buffer, segments: list[Segment]) -> None:
        if segments:
            self._around.hand_over(Batch(buffer, segments))
        else:
            self._ring.give_back(buffer)


def byteswap(data: memoryview, width: int) -> None:
    native = numpy.frombuffer(data, f"u{width}", len(data) // width)
    # Several times faster than ndarray.byteswap, and it lets other threads run.
    numpy.copyto(native, native.view(native.dtype.newbyteorder()))


def _compare_mark(record: Record, found: memoryview) -> str:
    if found == record.mark:
        return ""
    return f"has a header that contradicts its description (CRC-32 {zlib_ng.crc32(found):08x})"

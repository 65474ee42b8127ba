"""Carries out one request: reads it, checksums and byteswaps it in cache, and passes it on."""

import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy
from zlib_ng import zlib_ng

from shardload._base.checksums import CRCS
from shardload._base.config import KIB, MIB
from shardload._base.errors import damaged
from shardload._base.text import quoted
from shardload._exchange.stripe import StripeBuffer
from shardload._memory.destinations import Destinations
from shardload._memory.placer import Placer, Segment
from shardload._memory.ring import Buffer
from shardload._native.direct_io import ALIGNMENT
from shardload._read.inflater import Inflater
from shardload._storage.source import CRC_32, Source
from shardload._types.checksum import PartialCrc, StoredChecksum
from shardload._types.manifest import File, Record
from shardload._types.restart import Restart
from shardload._types.work import (
    GRAIN,
    Chunk,
    Read,
    ReadItem,
    ReadTrace,
    Receipt,
    file_span,
    lead_start,
)

# Read, checksum and byteswap take turns on a block, so that it comes from memory only once.
# In smaller blocks the interpreter's cost shows.
_BLOCK_BYTES = 2 * MIB
# What a disk has filled is in no cache, and larger blocks wake the thread less often.
_COLD_BLOCK_BYTES = 8 * MIB
# Chunks up to this size are read together with their neighbours, and then copied.
_SMALL_BYTES = 64 * KIB


class ReadContext(NamedTuple):
    """What all reads of a load have in common."""

    source: Source
    files: Sequence[File]
    records: Sequence[Record]
    checksum: bool
    stored: Mapping[int, StoredChecksum]  # by file, where the store's checksum is being checked
    is_cold: bool = False  # it is on a disk, and not in the page cache


class ChunkReader:
    def __init__(
        self, context: ReadContext, placer: Placer, read: Read, into: Destinations | StripeBuffer
    ) -> None:
        self._context, self._placer, self._read, self._into = context, placer, read, into
        self._records, self._ring = context.records, placer.ring
        self._landings: list[Future[None]] = []
        self._check_s = 0.0
        self._file, self._stored = context.files[read.file], context.stored.get(read.file)
        # For the disk cache: the CRC that the load takes anyway, or else the quickest.
        own = CRC_32 if self._records[read.chunks[0].record].has_crc else CRCS["CRC-32C"]
        self._algorithm = self._stored.crc if self._stored else own
        self._object_crcs: list[PartialCrc] = []  # of the chunk that is being read
        self.receipts: list[Receipt] = []

    def run(self) -> ReadTrace:
        """Returns once every byte has landed."""
        read, began, clock = self._read, time.time(), time.perf_counter()
        source, span = self._context.source, (self._file, read.start, read.stop)
        for stream in source.readers(*span, fresh=read.fresh, algorithm=self._algorithm):
            self.receipts.clear()
            with stream as self._stream:
                done = 0
                while done < len(read.chunks):
                    done += self._take_small(done) or self._take_large(read.chunks[done])
                stream.skip_to(stream.stop)
            for landing in self._landings:
                landing.result()
        seconds, thread = time.perf_counter() - clock, threading.get_ident()
        nbytes = read.stop - read.start
        return ReadTrace(began, seconds, nbytes, thread, self._stream.seconds, self._check_s)

    def _take_small(self, first: int) -> int:
        """Read as many small chunks as fit one buffer. Returns how many."""
        chunks, records, base = self._read.chunks, self._records, self._stream.position
        count, end, room = 0, base, base + self._ring.buffer_bytes
        for index in range(first, len(chunks)):
            chunk = chunks[index]
            record = records[chunk.record]
            is_small = chunk.stop - chunk.start <= _SMALL_BYTES and record.deflated_bytes is None
            if not is_small or (last := file_span(record, chunk.start, chunk.stop)[1]) > room:
                break
            count, end = count + 1, last
        if count < 2:
            return 0
        buffer = self._ring.take()
        memory, segments = buffer.memory, []
        self._stream.fill(memory[: end - base])
        clock = time.perf_counter()
        for chunk in chunks[first : first + count]:
            index, start, stop = chunk
            record, flaw = records[index], ""
            if start == 0 and record.expected_header:
                flaw = self._check_header(record, memory[record.header_offset - base :])
            at = record.offset + start - base
            data = memory[at : at + stop - start]
            if self._stored and start == 0:
                self._check_lead(record, memory[:at])
            crc = self._check(record, start, data, 0)
            if record.trailer_bytes and stop == record.nbytes:
                crc ^= _saved_crc(memory[at + len(data) : at + len(data) + record.trailer_bytes])
            items = self._items_in(index, start, stop)
            if (home := self._home(chunk, items)) is not None:
                home[:] = data
            elif items:
                segments.append(Segment(at, start, len(data), items))
            self._issue(index, start, start + len(data), crc, flaw)
        self._check_s += time.perf_counter() - clock
        self._pass_on(buffer, segments)
        return count

    def _take_large(self, chunk: Chunk) -> int:
        index, start, stop = chunk
        record, flaw = self._records[index], ""
        if start == 0 and (first := lead_start(record)) < record.offset:
            self._stream.skip_to(first - _SMALL_BYTES)  # a short gap shares the call
            self._stream.fill(
                before := memoryview(bytearray(record.offset - self._stream.position))
            )
            lead = before[first - record.offset :]
            self._check_lead(record, lead)
            if record.expected_header:
                flaw = self._check_header(record, lead[record.header_offset - first :])
        self._stream.skip_to(record.offset + start)
        inflater = None if record.deflated_bytes is None else Inflater(self._stream, record)
        fill = inflater.fill if inflater else self._stream.fill
        home = self._home(chunk, self._items_in(index, start, stop))
        at, crc = start, 0
        block_bytes = _COLD_BLOCK_BYTES if self._context.is_cold else _BLOCK_BYTES
        while at < stop:
            if home is None:
                buffer = self._ring.take()
                shift = 0 if inflater else self._shift_in(buffer)
                block = buffer.memory[shift : shift + stop - at]
            else:
                block = home[at - start : at - start + block_bytes]
            fill(block)
            clock = time.perf_counter()
            crc = self._check(record, at, block, crc, None if inflater else self._stream.last_crc)
            self._check_s += time.perf_counter() - clock
            if home is None:
                items = self._items_in(index, at, at + len(block))
                self._pass_on(buffer, [Segment(shift, at, len(block), items)] if items else [])
            at += len(block)
        if inflater:
            flaw = inflater.finish() or flaw
        if record.trailer_bytes and stop == record.nbytes:
            self._stream.fill(trailer := memoryview(bytearray(record.trailer_bytes)))
            crc ^= _saved_crc(trailer)
        self._issue(index, start, at, crc, flaw)
        return 1

    def _shift_in(self, buffer: Buffer) -> int:
        """Where in `buffer` the next bytes must start, for a disk to read or write it as it is."""
        shift = (self._stream.position - buffer.tensor.data_ptr()) % ALIGNMENT
        is_worth_it = len(buffer.memory) >= _SMALL_BYTES
        return shift if is_worth_it and shift % GRAIN == 0 else 0

    def _items_in(self, record: int, start: int, stop: int) -> list[ReadItem]:
        return (
            [] if isinstance(self._into, StripeBuffer) else self._into.items_in(record, start, stop)
        )

    def _home(self, chunk: Chunk, items: list[ReadItem]) -> memoryview | None:
        """Where a chunk's bytes can go as they are."""
        if isinstance(self._into, StripeBuffer):
            return self._into.home(chunk)
        if len(items) == 1 and self._placer.has_host_targets:
            return self._into.host_memory(items[0], chunk.start, chunk.stop)
        return None

    def _check_header(self, record: Record, data: memoryview) -> str:
        if (found := data[: len(record.expected_header)]) == record.expected_header:
            return ""
        flaw = f"has a header that contradicts its description (CRC-32 {zlib_ng.crc32(found):08x})"
        if record.is_predicted:  # so may many others be, and reading them would be in vain
            error = damaged(self._file.name, f"record {quoted(record.name)} {flaw}")
            raise Restart(error, [record])
        return flaw

    def _check_lead(self, record: Record, before: memoryview) -> None:
        if self._stored and record.lead_bytes:
            start = record.offset - record.lead_bytes
            self._stored.add(self._object_crcs, start, before[-record.lead_bytes :])

    def _check(
        self, record: Record, start: int, data: memoryview, crc: int, known: int | None = None
    ) -> int:
        """`known` is the CRC of `data` by `_algorithm`, if the disk cache has just taken it."""
        if self._context.checksum and record.has_crc:  # of the stored bytes, so before the swap
            crc = CRC_32.extend(crc, data, known if self._algorithm is CRC_32 else None)
        elif self._stored:
            self._stored.add(self._object_crcs, record.offset + start, data, known)
        if record.swap_width > 1:
            byteswap(data, record.swap_width)
        return crc

    def _issue(self, record: int, start: int, stop: int, crc: int, flaw: str) -> None:
        self.receipts.append(Receipt(record, start, stop, crc, flaw, tuple(self._object_crcs)))
        self._object_crcs.clear()

    def _pass_on(self, buffer: Buffer, segments: list[Segment]) -> None:
        if not (segments and isinstance(into := self._into, Destinations)):
            self._ring.give_back(buffer)
        elif into.is_for_any_thread:
            try:
                self._placer.place(into, buffer.tensor, segments)
            finally:
                self._ring.give_back(buffer)
        else:
            self._landings.append(self._placer.submit(into, buffer, segments))


def byteswap(data: memoryview, width: int) -> None:
    native = numpy.frombuffer(data, f"u{width}", len(data) // width)
    # Several times faster than ndarray.byteswap, and it lets other threads run.
    numpy.copyto(native, native.view(native.dtype.newbyteorder()))


def _saved_crc(trailer: memoryview) -> int:
    return int.from_bytes(trailer[-4:], "little")

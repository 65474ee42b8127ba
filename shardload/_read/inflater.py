"""Reads a deflated record in bounded memory."""

from zlib_ng import zlib_ng

from shardload._base.config import KIB
from shardload._storage.source import RangeReader
from shardload._types.manifest import Record

_INPUT_BYTES = 256 * KIB


class Inflater:
    """Bad input is no error here: it may have been damaged on the way, and be worth a new read."""

    def __init__(self, stream: RangeReader, record: Record) -> None:
        self._stream, self._stop = stream, record.offset + (record.deflated_bytes or 0)
        self._zlib = zlib_ng.decompressobj(-15)
        self._input_crc, self._failed = 0, False

    def fill(self, buffer: memoryview) -> None:
        while buffer and not self._failed:
            data = self._inflate(len(buffer))
            buffer[: len(data)] = data
            buffer = buffer[len(data) :]
            self._failed |= not data
        buffer[:] = bytes(len(buffer))

    def finish(self) -> str:
        """What was wrong with the record, if anything."""
        too_long = not self._failed and self._inflate(1)
        while self._more_input():
            pass
        if too_long or self._failed:
            return f"does not inflate to its size (stored CRC-32 {self._input_crc:08x})"
        return ""

    def _inflate(self, most: int) -> bytes:
        try:
            while not self._zlib.eof:
                given = self._zlib.unconsumed_tail or self._more_input()
                if (data := self._zlib.decompress(given, most)) or not given:
                    return data
        except zlib_ng.error:  # type: ignore[misc]
            self._failed = True
        return b""

    def _more_input(self) -> bytearray:
        data = bytearray(min(_INPUT_BYTES, self._stop - self._stream.position))
        self._stream.fill(memoryview(data))
        self._input_crc = zlib_ng.crc32(data, self._input_crc)
        return data

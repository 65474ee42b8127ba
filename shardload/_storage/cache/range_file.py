"""The file that holds one downloaded range. It is written once, and checked on each read.

    padding    so that each byte lies within its page as it does in the object, for direct I/O
    the bytes
    table      for each block, where it stops in the object and its CRC
    footer     where the bytes start and stop, the CRCs' algorithm, and a CRC-32 of the folder's
               name, the table and the footer

Nothing is synced: what a power cut loses fails its CRC.
"""

import contextlib
import os
import struct
from bisect import bisect_right
from pathlib import Path
from typing import NamedTuple

from zlib_ng import zlib_ng

from shardload._base.checksums import CRCS, Crc
from shardload._base.config import KIB
from shardload._base.errors import ShardloadError
from shardload._storage.backends.disk import DiskStore
from shardload._storage.store import Body
from shardload._types.manifest import File

_PAGE = 4 * KIB
# Above this, blocks end where the downloader's buffers did, and so where the next load's will.
_LEAST_BLOCK = 256 * KIB
_ALGORITHMS = (CRCS["CRC-32"], CRCS["CRC-32C"], CRCS["CRC-64/NVME"])
_BLOCK, _FOOTER = struct.Struct("<QQ"), struct.Struct("<QQI")
_SEAL_BYTES = 4


class Damaged(Exception):
    """A file of the cache is not as it was written."""


class Block(NamedTuple):
    stop: int
    crc: int


def most_disk_bytes(nbytes: int) -> int:
    """With its padding, its table, its last page and its name in the folder."""
    return nbytes + nbytes // _LEAST_BLOCK * _BLOCK.size + 4 * _PAGE


def seal(path: Path, data: bytes) -> bytes:
    """It takes in the entry's name, so a file that has strayed from another fails it too."""
    crc = zlib_ng.crc32(data, zlib_ng.crc32(path.parent.name.encode()))
    return crc.to_bytes(_SEAL_BYTES, "little")


def open_own(path: Path) -> tuple[int, os.stat_result]:
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    if (status := os.fstat(fd)).st_uid != os.geteuid():
        os.close(fd)
        raise PermissionError(f"{path} belongs to another user")
    return fd, status


def create(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)


class RangeFileWriter:
    """Any method may raise OSError. Always `close`, which removes a file that is not finished."""

    def __init__(self, path: Path, start: int, stop: int, algorithm: Crc) -> None:
        self._path, self._start, self._stop, self._algorithm = path, start, stop, algorithm
        self._at, self._position = start % _PAGE, start
        self._blocks: list[Block] = []
        self._block_start, self._crc = start, 0
        self._fd = create(path)
        with contextlib.suppress(OSError):  # it only makes the writes cheaper
            os.posix_fallocate(self._fd, 0, self._at + stop - start)

    def add(self, data: memoryview, crc: int) -> None:
        self._write(data)
        self._position += len(data)
        self._crc = self._algorithm.join(self._crc, crc, len(data))
        if self._position - self._block_start >= _LEAST_BLOCK or self._position == self._stop:
            self._blocks.append(Block(self._position, self._crc))
            self._block_start, self._crc = self._position, 0

    def finish(self, path: Path) -> None:
        table = b"".join(_BLOCK.pack(*block) for block in self._blocks)
        table += _FOOTER.pack(self._start, self._stop, _ALGORITHMS.index(self._algorithm))
        self._write(memoryview(table + seal(path, table)))
        self._path.rename(path)

    def _write(self, data: memoryview) -> None:
        while data:
            count = os.pwrite(self._fd, data, self._at)
            self._at, data = self._at + count, data[count:]

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self._fd)
        with contextlib.suppress(OSError):
            self._path.unlink()


class RangeFileReader:
    """Reads `start` to `stop` of the object, and the rest of the blocks that they lie in.

    A block is judged at its end, so `fill` may raise Damaged about bytes that it gave before.
    Opening raises Damaged or OSError. Always `close`.
    """

    def __init__(self, path: Path, start: int, stop: int, disk: DiskStore) -> None:
        self._fd, status = open_own(path)
        self._disk = disk
        # The very file that is open, which may be renamed or evicted at any time.
        where = f"/proc/self/fd/{self._fd}"
        self._file = File(where, str(path), status.st_size, str(status.st_mtime_ns))
        self._body: Body | None = None
        try:
            first, self.algorithm, blocks = _table(self._fd, status.st_size, path)
            if not first <= start < stop <= blocks[-1].stop:
                raise Damaged
        except BaseException:
            self.close()
            raise
        stops = [block.stop for block in blocks]
        skipped = bisect_right(stops, start)
        self._blocks = blocks[skipped : bisect_right(stops, stop - 1) + 1][::-1]
        self._position = stops[skipped - 1] if skipped else first
        self._start, self._stop, self._crc = start, stop, 0
        self._shift = first - first % _PAGE

    def is_in_page_cache(self) -> bool | None:
        return self._disk.is_cached(self._file)

    def fill(self, buffer: memoryview) -> int:
        """Returns the CRC of `buffer`, by `algorithm`."""
        try:
            if self._body is None:
                span = self._position - self._shift, self._blocks[0].stop - self._shift
                self._body = self._disk.open(self._file, *span, 0.0)
                self._skip_to(self._start)
            crc = self._read(buffer)
            if self._position == self._stop and self._blocks:
                self._skip_to(self._blocks[0].stop)
        except (OSError, ShardloadError) as error:
            raise Damaged from error
        return crc

    def _skip_to(self, position: int) -> None:
        if position > self._position:
            self._read(memoryview(bytearray(position - self._position)))

    def _read(self, buffer: memoryview) -> int:
        assert self._body is not None
        self._body.fill(buffer, 0.0)
        (update, join, _), total = self.algorithm, 0
        while buffer:
            block = self._blocks[-1]
            count = min(len(buffer), block.stop - self._position)
            crc, buffer = update(buffer[:count], 0), buffer[count:]
            total, self._crc = join(total, crc, count), join(self._crc, crc, count)
            self._position += count
            if self._position == block.stop:
                if self._crc != self._blocks.pop().crc:
                    raise Damaged
                self._crc = 0
        return total

    def close(self) -> None:
        if self._body:
            self._body.close()
        self._disk.forget(self._file)
        os.close(self._fd)


def _table(fd: int, size: int, path: Path) -> tuple[int, Crc, list[Block]]:
    """Where the file's bytes start in the object, the algorithm, and the blocks."""
    length = _FOOTER.size + _SEAL_BYTES
    if size < length or len(footer := os.pread(fd, length, size - length)) < length:
        raise Damaged
    start, stop, algorithm = _FOOTER.unpack_from(footer)
    at = start % _PAGE + stop - start
    table_bytes = size - length - at
    if not 0 < table_bytes <= ((stop - start) // _LEAST_BLOCK + 1) * _BLOCK.size:
        raise Damaged
    table = os.pread(fd, table_bytes, at)
    if seal(path, table + footer[: _FOOTER.size]) != footer[_FOOTER.size :]:
        raise Damaged
    return start, _ALGORITHMS[algorithm], [Block(*row) for row in _BLOCK.iter_unpack(table)]

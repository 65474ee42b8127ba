"""Reads and writes with O_DIRECT, whose offset, length and memory must be whole pages."""

import contextlib
import ctypes
import mmap
import os

from shardload._base.config import KIB, MIB
from shardload._native.arena import huge_pages
from shardload._native.page_cache import is_on_local_disk

ALIGNMENT = 4 * KIB
# Read past the end of each block. It holds the next record's header, and often a bias or a norm.
_READ_AHEAD_BYTES = 16 * KIB
# One huge page, which a disk fills in one transfer. Ordinary pages take one each, and may be
# several times slower.
_BLOCK_BYTES = 2 * MIB
# Less than this is not worth a read of its own.
_LEAST_IN_PLACE = MIB // 2


_fork_steps = 0  # one for each start of a fork, and one for each end


def _count_fork_step() -> None:
    global _fork_steps
    _fork_steps += 1


os.register_at_fork(before=_count_fork_step, after_in_parent=_count_fork_step)


def _preadv(fd: int, buffers: list[memoryview], position: int) -> int:
    # After a fork, older kernels may let the disk fill the child's copy of a page and not ours.
    while True:
        steps = _fork_steps
        count = os.preadv(fd, buffers, position)
        if _fork_steps == steps:
            return count


def _address(buffer: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


class DirectReader:
    """Reads a file up to `stop` in large blocks, however little each call asks for.

    Large memory that lies within a page as its bytes do in the file is filled by the disk itself.
    All else passes through one of `bounce_buffers`, which later readers use again.
    """

    def __init__(self, fd: int, stop: int, bounce_buffers: list[memoryview]) -> None:
        self._stop, self._bounce_buffers = stop + -stop % ALIGNMENT, bounce_buffers
        self._ahead = memoryview(mmap.mmap(-1, _READ_AHEAD_BYTES, mmap.MAP_PRIVATE))
        self._bounce: memoryview | None = None
        self._holder, self._held = self._ahead, range(0)  # which bytes of the file it holds
        # The very file that `fd` is, whatever has happened to its name.
        self._fd = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_DIRECT)

    def close(self) -> None:
        os.close(self._fd)
        if self._bounce:
            self._bounce_buffers.append(self._bounce)

    def read(self, buffer: memoryview, position: int) -> int:
        """As `os.preadv`."""
        if position not in self._held:
            # A range often begins with a header, which is followed by memory that fits.
            is_header = not self._held.stop and len(buffer) < ALIGNMENT
            self._held = range(0)
            lead, size = position % ALIGNMENT, len(buffer)
            first = position - lead
            fits = size >= _LEAST_IN_PLACE and (_address(buffer) - position) % ALIGNMENT == 0
            if fits and not lead:
                return self._read_in_place(buffer[: size - size % ALIGNMENT], position)
            self._holder = self._ahead if fits or is_header else self._block(self._stop - first)
            self._held = range(first, first + _preadv(self._fd, [self._holder], first))
        count = max(0, min(len(buffer), self._held.stop - position))
        at = position - self._held.start
        if count > _READ_AHEAD_BYTES:  # lets other threads run
            ctypes.memmove(_address(buffer), _address(self._holder) + at, count)
        else:
            buffer[:count] = self._holder[at : at + count]
        return count

    def _block(self, nbytes: int) -> memoryview:
        """Taken at the first need, since its first byte costs a whole huge page."""
        if nbytes <= _READ_AHEAD_BYTES:
            return self._ahead[:nbytes]
        if self._bounce is None:
            try:
                self._bounce = self._bounce_buffers.pop()
            except IndexError:
                self._bounce = huge_pages(_BLOCK_BYTES)
        return self._bounce[:nbytes]

    def _read_in_place(self, pages: memoryview, position: int) -> int:
        count = _preadv(self._fd, [pages, self._ahead], position)
        self._holder, self._held = self._ahead, range(position + len(pages), position + count)
        return min(count, len(pages))


def write(fd: int, data: memoryview, position: int) -> None:
    """Large memory that is in step with the file goes around the page cache, for almost no CPU."""
    # No page of the cache may lie under both kinds of write.
    unit = max(ALIGNMENT, mmap.PAGESIZE, os.fstat(fd).st_blksize)
    lead, done = -position % unit, 0
    pages = data[lead : max(0, len(data) - (position + len(data)) % unit)]
    if len(pages) >= _LEAST_IN_PLACE and not _address(pages) % ALIGNMENT and is_on_local_disk(fd):
        with contextlib.suppress(OSError):  # if the disk is at fault, the ordinary write says so
            direct = os.open(f"/proc/self/fd/{fd}", os.O_WRONLY | os.O_DIRECT)
            try:
                done = os.pwrite(direct, pages, position + lead)
            finally:
                os.close(direct)
    for rest, at in ((data[:lead], position), (data[lead + done :], position + lead + done)):
        while rest:
            count = os.pwrite(fd, rest, at)
            rest, at = rest[count:], at + count

"""Reads with O_DIRECT, which needs the offset, the length and the memory to be whole pages."""

import ctypes
import mmap
import os

from shardload._base.config import KIB, MIB

ALIGNMENT = 4 * KIB
# Read past the end of each block. It holds the next record's header, and often a bias or a norm.
_READ_AHEAD_BYTES = 16 * KIB
_BOUNCE_BYTES = MIB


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
    """Memory that lies within a page as its bytes do in the file is filled by the disk itself.

    Other bytes, and the partial pages at the ends, pass through a buffer from `bounce_buffers`.
    """

    def __init__(self, fd: int, bounce_buffers: list[memoryview]) -> None:
        self._bounce_buffers = bounce_buffers
        try:
            self._bounce = bounce_buffers.pop()
        except IndexError:  # only the pages that get used take memory
            self._bounce = memoryview(mmap.mmap(-1, _BOUNCE_BYTES, mmap.MAP_PRIVATE))
        self._held = range(0)  # the bytes of the file that the buffer holds
        # The very file that `fd` is, whatever has happened to its name.
        self._fd = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_DIRECT)

    def close(self) -> None:
        os.close(self._fd)
        self._bounce_buffers.append(self._bounce)

    def read(self, buffer: memoryview, position: int) -> int:
        """As `os.preadv`."""
        if position not in self._held:
            self._held = range(0)
            lead, size = position % ALIGNMENT, len(buffer)
            in_step = (_address(buffer) - position) % ALIGNMENT == 0
            if in_step and not lead and size >= ALIGNMENT:
                return self._read_in_place(buffer[: size - size % ALIGNMENT], position)
            wanted = _READ_AHEAD_BYTES + (0 if in_step else size - size % ALIGNMENT)
            count = _preadv(self._fd, [self._bounce[:wanted]], position - lead)
            self._held = range(position - lead, position - lead + count)
        count = max(0, min(len(buffer), self._held.stop - position))
        at = position - self._held.start
        if count > _READ_AHEAD_BYTES:  # lets other threads run
            ctypes.memmove(_address(buffer), _address(self._bounce) + at, count)
        else:
            buffer[:count] = self._bounce[at : at + count]
        return count

    def _read_in_place(self, pages: memoryview, position: int) -> int:
        count = _preadv(self._fd, [pages, self._bounce[:_READ_AHEAD_BYTES]], position)
        self._held = range(position + len(pages), position + count)
        return min(count, len(pages))

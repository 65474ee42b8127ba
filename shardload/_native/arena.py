"""Memory in huge pages: faulting in ordinary pages costs more than the read itself."""

import contextlib
import ctypes
import mmap
import weakref
from collections.abc import Callable

from shardload._base.config import MIB

HUGE_PAGE = 2 * MIB
_MADV_POPULATE_WRITE = 23  # Linux 5.14
_POPULATE_STEP = 4 * MIB
_MOST_ARENAS = 4096
# Not mmap.madvise, which keeps the interpreter lock.
_madvise = ctypes.CDLL(None)["madvise"]
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


_live_maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def is_worth_one(nbytes: int) -> bool:
    """Each arena takes up to three of a process's 65,530 mappings, while any tensor lives."""
    return nbytes >= HUGE_PAGE and len(_live_maps) < _MOST_ARENAS


def new_mapping(nbytes: int) -> mmap.mmap:
    """Private, so a forked child keeps what it saw, whatever the parent writes later."""
    _live_maps.add(mapping := mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANON))
    return mapping


def footprint(nbytes: int) -> int:
    """The most that `Arena.take` uses up for this many bytes."""
    return nbytes + mmap.PAGESIZE


class Arena:
    """One mapping, handed out from its start."""

    def __init__(self, nbytes: int) -> None:
        self._map = new_mapping(nbytes + 2 * HUGE_PAGE)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        self._at = -self._address % HUGE_PAGE
        self._stop = self._at + nbytes
        self._has_released = False
        if nbytes >= HUGE_PAGE:
            with contextlib.suppress(OSError, AttributeError):  # not every kernel has them
                self._map.madvise(mmap.MADV_HUGEPAGE, self._at, nbytes)

    def take(self, nbytes: int, page_offset: int) -> memoryview | None:
        """Memory that starts this far into a page; None if there is no room."""
        start = self._at + (page_offset - self._at) % mmap.PAGESIZE
        if start + nbytes > self._stop:
            return None
        self._at = start + nbytes
        memory = memoryview(self._map)[start : self._at]
        # One tensor that is kept must not hold on to the pages of all the others.
        first, last = start + -start % mmap.PAGESIZE, self._at - self._at % mmap.PAGESIZE
        if first < last:
            weakref.finalize(memory, self._release, first, last - first).atexit = False
        return memory

    def _release(self, start: int, nbytes: int) -> None:
        # The mapping is filled by now. Advice for each range would split it, toward max_map_count.
        if not self._has_released:
            self._stop_huge_pages(0)
            self._has_released = True
        self._map.madvise(mmap.MADV_DONTNEED, start, nbytes)

    def _stop_huge_pages(self, start: int) -> None:
        """Or khugepaged would in time fill up each huge page that has one ordinary page left."""
        with contextlib.suppress(OSError, AttributeError):
            self._map.madvise(mmap.MADV_NOHUGEPAGE, start)

    def populate(self, is_wanted: Callable[[], bool]) -> None:
        """Fault the pages in, from the start, for as long as that is wanted."""
        for at in range(self._at, self._stop, _POPULATE_STEP):
            step = min(_POPULATE_STEP, self._stop - at)
            if not is_wanted() or _madvise(self._address + at, step, _MADV_POPULATE_WRITE):
                return

    def close(self) -> None:
        """Give back what was not taken."""
        unused, self._stop = self._at + -self._at % mmap.PAGESIZE, self._at
        self._stop_huge_pages(unused)
        self._map.madvise(mmap.MADV_DONTNEED, unused)


def huge_pages(nbytes: int) -> memoryview:
    """Memory that starts at a huge page's edge, and is freed with its last view."""
    memory = Arena(nbytes).take(nbytes, 0)
    assert memory is not None
    return memory

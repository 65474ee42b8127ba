"""Host memory that is used again once its tensor is gone: the kernel zeroes every new page."""

import contextlib
import ctypes
import mmap
import weakref
from collections import deque

import numpy

from shardload._base.config import MIB
from shardload._native.arena import HUGE_PAGE, is_worth_one, new_mapping

_PAGE = mmap.PAGESIZE
# So that tensors that are all kept take few mappings, however small the stream's budget.
_LEAST_MAPPING_BYTES = 64 * MIB


class PagePool:
    """One thread makes the calls. Memory may be dropped on any thread, and after `close`.

    A tensor's storage holds what `take` returns, and every view, array or capsule holds the
    storage. So the end of that object is the proof that nothing can reach its pages.
    """

    def __init__(self, mapping_bytes: int) -> None:
        self._mapping_bytes = max(mapping_bytes, _LEAST_MAPPING_BYTES)
        self._mapping: _Mapping | None = None

    def take(self, nbytes: int, page_offset: int) -> memoryview | None:
        """Memory that starts this far into a page; None if the process has too many mappings."""
        if self._mapping and (memory := self._mapping.take(nbytes, page_offset)):
            return memory
        self.close()
        size = max(self._mapping_bytes, page_offset + nbytes)
        if not is_worth_one(size):
            return None
        self._mapping = _Mapping(-(-size // _PAGE))
        return self._mapping.take(nbytes, page_offset)

    def idle_bytes(self) -> int:
        """Of pages that no tensor has, and that the system has not been given back."""
        return self._mapping.idle_pages() * _PAGE if self._mapping else 0

    def keep_at_most(self, nbytes: int) -> None:
        """Give back idle memory beyond this, now and as more is dropped."""
        if self._mapping:
            self._mapping.keep_at_most(max(0, nbytes) // _PAGE)

    def close(self) -> None:
        if self._mapping:
            self._mapping.close()
        self._mapping = None


class _Mapping:
    """Tensors share no page. Low pages are taken first and given back last, so stay in cache."""

    def __init__(self, pages: int) -> None:
        self._map = new_mapping(pages * _PAGE + HUGE_PAGE)
        self._origin = -ctypes.addressof(ctypes.c_char.from_buffer(self._map)) % HUGE_PAGE
        self._advise_all("MADV_HUGEPAGE")
        # A flag for each page. Idle pages are the free ones that are still in memory.
        self._free, self._idle = bytearray(b"\1") * pages, bytearray(pages)
        self._idle_pages = self._room = 0
        # A finalizer may interrupt any line, so it takes no lock, and only leaves a note here.
        self._dropped: deque[tuple[int, int, bool]] = deque()
        self._is_closed = False

    def take(self, nbytes: int, page_offset: int) -> memoryview | None:
        self._collect()
        count = -(-(page_offset + nbytes) // _PAGE)
        run = b"\1" * count
        if (first := self._idle.find(run)) < 0 and (first := self._free.find(run)) < 0:
            return None
        stop = first + count
        self._idle_pages -= self._idle.count(1, first, stop)
        self._free[first:stop] = self._idle[first:stop] = bytes(count)
        start = self._origin + first * _PAGE + page_offset
        # Not a slice of a memoryview, which its own slices would not keep alive.
        owner = numpy.frombuffer(self._map, numpy.uint8, nbytes, start)
        weakref.finalize(owner, self._drop, first, stop).atexit = False
        return owner.data

    def idle_pages(self) -> int:
        self._collect()
        return self._idle_pages

    def keep_at_most(self, pages: int) -> None:
        while (excess := self.idle_pages() - pages) > 0:
            stop = self._idle.rfind(1) + 1
            first = max(self._idle.rfind(0, 0, stop) + 1, stop - excess)
            self._release(first, stop)
            self._idle[first:stop] = bytes(stop - first)
            self._idle_pages -= stop - first
        self._room = -excess

    def close(self) -> None:
        self._is_closed = True
        # Or khugepaged would in time fill up each huge page that has one ordinary page left.
        self._advise_all("MADV_NOHUGEPAGE")
        self._collect()
        # All free pages, since a huge page brings in more than was taken.
        flags, stop = self._free + b"\0", 0
        while (first := flags.find(1, stop)) >= 0:
            self._release(first, stop := flags.find(0, first))

    def _drop(self, first: int, stop: int) -> None:
        if not self._is_closed:
            if is_kept := stop - first <= self._room:
                self._room -= stop - first
            else:
                self._release(first, stop)
            self._dropped.append((first, stop, is_kept))
        if self._is_closed:  # perhaps only just now, and without seeing the note
            self._release(first, stop)

    def _collect(self) -> None:
        while self._dropped:
            first, stop, is_kept = self._dropped.popleft()
            self._free[first:stop] = run = b"\1" * (stop - first)
            if is_kept:
                self._idle[first:stop] = run
                self._idle_pages += stop - first

    def _release(self, first: int, stop: int) -> None:
        self._map.madvise(mmap.MADV_DONTNEED, self._origin + first * _PAGE, (stop - first) * _PAGE)

    def _advise_all(self, advice: str) -> None:
        """Advice for a part would split the mapping."""
        with contextlib.suppress(OSError, AttributeError):  # not every kernel has huge pages
            self._map.madvise(getattr(mmap, advice))

"""Whether a part of a local file is in the page cache, and the quickest way to get it there."""

import ctypes
import mmap
import os
import random
import sys
import weakref

# statfs's numbers for ext4, XFS, Btrfs, F2FS and overlayfs. On a network or FUSE filesystem the
# cache is what lets a node's ranks share one download, and ZFS has a cache that cannot be seen.
_LOCAL_FILESYSTEMS = {0xEF53, 0x58465342, 0x9123683E, 0xF2F52010, 0x794C7630}
_PROT_NONE, _MAP_FAILED = 0, ctypes.c_void_p(-1).value
# Further past the end of a file than its last page in the cache can reach.
_PAST_THE_END = 1 << 30
_MADV_HUGEPAGE, _MADV_POPULATE_READ = 14, 22  # Linux 5.14

# These calls are quicker than getting the interpreter lock back, so they keep it.
_libc = ctypes.PyDLL(None)
_mmap, _munmap, _mincore = _libc["mmap"], _libc["munmap"], _libc["mincore"]
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)
_madvise = ctypes.CDLL(None)["madvise"]  # it waits for the disk
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def fetch(fd: int, start: int, stop: int) -> None:
    """Bring a range into the cache in huge pages, where the kernel can. A plain read takes twice
    as long to fill it. The mapping is never touched, so truncation cannot crash it.
    """
    start -= start % mmap.PAGESIZE
    address = _mmap(None, stop - start, mmap.PROT_READ, mmap.MAP_SHARED, fd, start)
    if address != _MAP_FAILED:
        try:
            _madvise(address, stop - start, _MADV_HUGEPAGE)
            _madvise(address, stop - start, _MADV_POPULATE_READ)
        finally:
            _munmap(address, stop - start)


def is_on_local_disk(fd: int) -> bool:
    if sys.platform != "linux":
        return False
    status = (ctypes.c_ulong * 32)()  # a struct statfs, which starts with the type
    return _libc.fstatfs(fd, status) == 0 and status[0] & 0xFFFFFFFF in _LOCAL_FILESYSTEMS


class PageCache:
    """Judges a range by one of its pages: a file leaves the cache in long runs."""

    def __init__(self, fd: int, size: int) -> None:
        # A mapping that cannot be touched: it takes no memory, and truncation cannot crash it.
        length = size + _PAST_THE_END
        self._base = _mmap(None, length, _PROT_NONE, mmap.MAP_SHARED, fd, 0)
        self._sees_pages = False
        if self._base != _MAP_FAILED:
            weakref.finalize(self, _munmap, self._base, length).atexit = False
            # Of a file that we neither own nor may write, Linux says that every page is cached.
            self._sees_pages = not self._is_resident(length - 1)
        self._random = random.Random()

    def holds(self, fd: int, start: int, stop: int) -> bool:
        """True where it cannot tell."""
        if self._sees_pages:
            return self._is_resident((start + stop) // 2)
        # A read that misses fetches its page, so the next load must not ask for the same one.
        at = self._random.randrange(start, stop)
        try:
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_RANDOM)  # no pages but that one
            os.preadv(fd, [bytearray(1)], at, os.RWF_NOWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)
        finally:
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_NORMAL)
        return True

    def _is_resident(self, position: int) -> bool:
        found = ctypes.create_string_buffer(1)
        failed = _mincore(self._base + position - position % mmap.PAGESIZE, 1, found)
        return bool(failed or found.raw[0] & 1)

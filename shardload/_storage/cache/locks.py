"""Locks between processes. They end with their process, and no wait for one is unbounded."""

import contextlib
import fcntl
import os
import time

from shardload._storage.range_lock import range_lock

_POLL_S = 0.005


def acquire(fd: int, *, shared: bool = False, wait_s: float = 0.0) -> bool:
    """Lock an open file or folder. It polls, since a holder may be stopped for good."""
    deadline = time.monotonic() + wait_s
    while True:
        try:
            fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(_POLL_S)


def release(fd: int) -> None:
    """Unlock and close. Closing alone would leave the lock with any child forked since."""
    try:
        fcntl.flock(fd, fcntl.LOCK_UN)
    finally:
        os.close(fd)


def acquire_range(fd: int, start: int, stop: int) -> bool:
    """Lock some offsets against every other opening of the file, in this process too."""
    try:
        range_lock(fd, fcntl.F_OFD_SETLK, fcntl.F_WRLCK, start, stop - start)
    except BlockingIOError:
        return False
    return True


def release_ranges(fd: int) -> None:
    """Unlock and close."""
    with contextlib.suppress(OSError):
        range_lock(fd, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, 0, 0)
    os.close(fd)

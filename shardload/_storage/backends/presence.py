"""Lets the loads of one node see that they read the same local file."""

import contextlib
import fcntl
import io
import time

from shardload._storage.range_lock import range_lock

# Each load holds a read lock on one byte from here on, far past the end of any file. Such a lock
# changes nothing in the file, is seen from other containers, and dies with its process.
_FIRST = 1 << 62
LOAD_IDS = 1 << 60
# Each look lets go of the interpreter lock twice, which slows a fast disk.
_LOOK_EVERY_S = 0.01


class Presence:
    """All ranks of a load have the same `load_id`, from 1 to below `LOAD_IDS`. Always `close`."""

    def __init__(self, handle: io.FileIO, load_id: int) -> None:
        self._handle, self._byte = handle, _FIRST + load_id
        self._sees_others, self._next_look = False, 0.0
        self._lock(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, self._byte, 1)

    def sees_others(self) -> bool:
        if (now := time.monotonic()) >= self._next_look:
            spans = (_FIRST, self._byte - _FIRST), (self._byte + 1, LOAD_IDS)
            found = (self._lock(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, *span) for span in spans)
            self._sees_others, self._next_look = fcntl.F_RDLCK in found, now + _LOOK_EVERY_S
        return self._sees_others

    def close(self) -> None:
        # A forked child has the handle too, so closing it would not be enough.
        self._lock(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, self._byte, 1)
        self._handle.close()

    def _lock(self, command: int, kind: int, start: int, length: int) -> int | None:
        with contextlib.suppress(OSError):  # it only costs speed
            return range_lock(self._handle.fileno(), command, kind, start, length)
        return None

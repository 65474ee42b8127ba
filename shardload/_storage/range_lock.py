"""Locks on some offsets of a file, which belong to one opening of it and not to its process."""

import fcntl
import os
import struct

_FLOCK = struct.Struct("hhqqi4x")


def range_lock(fd: int, command: int, kind: int, start: int, length: int) -> int:
    """Set or test a lock. After a test, it returns the kind of lock that is in the way."""
    asked = _FLOCK.pack(kind, os.SEEK_SET, start, length, 0)
    return int(_FLOCK.unpack(fcntl.fcntl(fd, command, asked))[0])

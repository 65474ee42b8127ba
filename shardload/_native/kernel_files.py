"""Reads files of /proc and /sys, which never block, without letting go of the interpreter lock.

Python lets go of it seven times for each file, and beside a busy thread each time costs 5 ms.
"""

import ctypes
import os

_libc = ctypes.PyDLL(None)
_open, _read, _close = _libc["open"], _libc["read"], _libc["close"]
_read.argtypes, _read.restype = (ctypes.c_int, ctypes.c_char_p, ctypes.c_size_t), ctypes.c_ssize_t
_BLOCK_BYTES = 8192


def text_of(path: os.PathLike[str]) -> str:
    """Empty if it cannot be read."""
    if (fd := _open(os.fsencode(path), os.O_RDONLY | os.O_CLOEXEC)) < 0:
        return ""
    try:
        block, data = ctypes.create_string_buffer(_BLOCK_BYTES), b""
        while (count := _read(fd, block, _BLOCK_BYTES)) > 0:
            data += block.raw[:count]
    finally:
        _close(fd)
    return os.fsdecode(data).strip()

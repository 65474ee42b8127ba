"""What bare Python threads reach on a local file: large reads into huge pages, and a CRC-32.

They parse nothing while timed, and compare the CRC with nothing. Each is a contender.
"""

import bisect
import mmap
import os
import struct
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from zlib_ng import zlib_ng

from benchmarks import checkpoints

_BLOCK = 2 << 20  # a huge page


def _huge_pages(size):
    pages = mmap.mmap(-1, size + 2 * _BLOCK, mmap.MAP_PRIVATE | mmap.MAP_ANON)
    pages.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(pages, np.uint8)
    return array[-array.ctypes.data % _BLOCK :]


def _read_all(source, threads, direct, memory=None, use=None):
    """Each block lands at its own offset in `memory`, or else in its thread's one huge page."""
    offsets = iter(range(0, source.size, _BLOCK))

    def work(_):
        own, total = _huge_pages(_BLOCK)[:_BLOCK], 0
        for offset in offsets:
            block = own if memory is None else memory[offset : offset + _BLOCK]
            count = os.preadv(file, [block], offset)
            zlib_ng.crc32(block[:count])
            if use:
                use(offset, block[:count])
            total += count
        return total

    file = os.open(source.uri, os.O_RDONLY | (os.O_DIRECT if direct else 0))
    try:
        with ThreadPoolExecutor(threads) as pool:
            return sum(pool.map(work, range(threads)))
    finally:
        os.close(file)


def _record_starts(path):
    with zipfile.ZipFile(path) as archive, open(path, "rb", 0) as file:
        for entry in archive.infolist():
            if "/data/" in entry.filename:
                lengths = struct.unpack("<HH", os.pread(file.fileno(), 4, entry.header_offset + 26))
                yield entry.header_offset + 30 + sum(lengths)


def into_nothing(source, threads, direct=False):
    return lambda: _read_all(source, threads, direct)


def into_new_memory(source, threads, direct=False):
    kept = []  # giving the pages back is no part of a load

    def load():
        kept.append(_huge_pages(source.size))
        return _read_all(source, threads, direct, memory=kept[-1])

    return load


def into_model(source, threads, direct=False):
    state, starts = checkpoints.model().state_dict(), list(_record_starts(source.uri))
    targets = [state[name].view(-1).view(torch.uint8).numpy() for name in checkpoints.shapes_for(1)]

    def copy(offset, block):
        stop = offset + len(block)
        first = max(bisect.bisect(starts, offset) - 1, 0)
        for index in range(first, bisect.bisect(starts, stop)):
            start, target = starts[index], targets[index]
            low, high = max(start, offset), min(start + len(target), stop)
            if low < high:
                target[low - start : high - start] = block[low - offset : high - offset]

    def fill():
        _read_all(source, threads, direct, use=copy)
        return state

    return fill

"""What bare Python threads reach on a local file: large reads into huge pages, and a CRC-32.

They parse nothing while timed, and compare the CRC with nothing. Each is a contender.
"""

import bisect
import contextlib
import itertools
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
_REQUEST, _BATCH = 8 << 20, 64 << 20


def _huge_pages(size):
    pages = mmap.mmap(-1, size + 2 * _BLOCK, mmap.MAP_PRIVATE | mmap.MAP_ANON)
    pages.madvise(mmap.MADV_HUGEPAGE)
    array = np.frombuffer(pages, np.uint8)
    return array[-array.ctypes.data % _BLOCK :]


@contextlib.contextmanager
def _opened(source, direct):
    file = os.open(source.uri, os.O_RDONLY | (os.O_DIRECT if direct else 0))
    try:
        yield file
    finally:
        os.close(file)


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

    with _opened(source, direct) as file, ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(work, range(threads)))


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


def streamed(source, threads, direct=False):
    """Threads fill three buffers in turn, and the caller's thread does each tensor's `copy_`."""
    state, starts = checkpoints.model().state_dict(), _record_starts(source.uri)
    batches = [[]]
    for start, name in zip(starts, checkpoints.shapes_for(1), strict=True):
        if batches[-1] and start + state[name].nbytes - batches[-1][0][0] > _BATCH:
            batches.append([])
        batches[-1].append((start, state[name].view(-1).view(torch.uint8)))

    def read(file, memory, offset):
        for at in range(0, len(memory), _BLOCK):
            block = memory[at : at + _BLOCK]
            zlib_ng.crc32(block[: os.preadv(file, [block], offset + at)])

    def begin(pool, file, batch, memory):
        first = batch[0][0] // _BLOCK * _BLOCK
        memory = memory[: -(-(batch[-1][0] + len(batch[-1][1]) - first) // _BLOCK) * _BLOCK]
        steps = range(0, len(memory), _REQUEST)
        reads = [pool.submit(read, file, memory[at : at + _REQUEST], first + at) for at in steps]
        return batch, torch.from_numpy(memory), first, reads

    def finish(batch, memory, first, reads):
        for done in reads:
            done.result()
        for start, target in batch:
            target.copy_(memory[start - first : start - first + len(target)])

    def fill():
        buffers, flying = [_huge_pages(2 * _BATCH) for _ in range(3)], []
        with _opened(source, direct) as file, ThreadPoolExecutor(threads) as pool:
            for batch, memory in zip(batches, itertools.cycle(buffers)):
                if len(flying) == len(buffers):
                    finish(*flying.pop(0))
                flying.append(begin(pool, file, batch, memory))
            for each in flying:
                finish(*each)
        return state

    return fill

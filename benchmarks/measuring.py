"""Times one call, in a process of its own."""

import contextlib
import mmap
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.checkpoints import digest


def _memory(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def warm_memory(nbytes):
    """A virtual machine is slow to touch pages, of either size, that it gave back to its host."""
    with contextlib.ExitStack() as held:
        ordinary = min(nbytes, 1 << 30)  # more would push a large file out of the page cache
        for advice, size in ((mmap.MADV_NOHUGEPAGE, ordinary), (mmap.MADV_HUGEPAGE, nbytes)):
            pages = held.enter_context(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANON))
            pages.madvise(advice)
            torch.frombuffer(pages, dtype=torch.uint8)[::4096].fill_(1)
        # Linux gives free pages back in sweeps 2 s apart. Let a pending one pass first.
        time.sleep(2.1)


def measure(call):
    """What `call` returns, and its time, CPU time and peak memory above the idle process's."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    idle, cpu, began = _memory("VmRSS"), time.process_time(), time.perf_counter()
    result = call()
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    return result, {"seconds": seconds, "cpu_s": cpu, "peak_bytes": _memory("VmHWM") - idle}


def _trial(contender, source, settings, expected):
    call = contender(source, **settings)
    warm_memory(source.size + (128 << 20))
    result, figures = measure(call)
    # A contender that keeps no tensors returns the number of bytes that it covered.
    if not (result == source.size if isinstance(result, int) else digest(result) == expected):
        raise AssertionError(f"{contender.__name__} got {source.uri} wrong")
    return figures


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def trial(contender, source, settings, expected):
    return in_fresh_process(_trial, contender, source, settings, expected)

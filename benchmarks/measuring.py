"""Times one call, in a process of its own."""

import contextlib
import ctypes
import mmap
import multiprocessing
import os
import re
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.checkpoints import digest

BASELINE = " (baseline)"
# A peer that takes this long is so far behind that one trial will do, unless it is quoted.
_SLOW_S = 4.0
FEWEST_QUOTED_TRIALS = 3
_LONGEST_TRIAL_S = 600
_MCL_CURRENT = 1

# Processes are forked from one that has imported torch, which takes longer than most trials.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["benchmarks.measuring"])


def _memory(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def warm_memory(nbytes, since=None):
    """A virtual machine is slow to touch pages, of either size, that it gave back to its host.

    `since` is a monotonic time after which no large process has ended.
    """
    since = since or time.monotonic()
    with contextlib.ExitStack() as held:
        ordinary = min(nbytes, 1 << 30)  # more would push a large file out of the page cache
        for advice, size in ((mmap.MADV_NOHUGEPAGE, ordinary), (mmap.MADV_HUGEPAGE, nbytes)):
            pages = held.enter_context(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANON))
            pages.madvise(advice)
            torch.frombuffer(pages, dtype=torch.uint8)[::4096].fill_(1)
        # Linux gives free pages back in sweeps 2 s apart. Let a pending one pass first.
        time.sleep(max(0.0, since + 2.1 - time.monotonic()))


def measure(call):
    """What `call` returns, and its time, CPU time and peak memory above the idle process's."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    idle, cpu, began = _memory("VmRSS"), time.process_time(), time.perf_counter()
    result = call()
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    return result, {"seconds": seconds, "cpu_s": cpu, "peak_bytes": _memory("VmHWM") - idle}


def measure_beside_busy_thread(call):
    """As `measure`, while another thread runs Python. That thread's CPU time is left out."""
    is_done, busy_s = False, []

    def spin():
        while not is_done:
            pass

    def timed():
        busy_s.append(time.clock_gettime(clock))
        result = call()
        busy_s.append(time.clock_gettime(clock))
        return result

    (thread := threading.Thread(target=spin, daemon=True)).start()
    clock = time.pthread_getcpuclockid(thread.ident)
    result, figures = measure(timed)
    is_done = True
    thread.join()
    return result, {**figures, "cpu_s": figures["cpu_s"] - (busy_s[1] - busy_s[0])}


def _start(checkout):
    # Take our own copy of each page now, or the first write to each would be part of the trial.
    libc = ctypes.CDLL(None)
    libc.mlockall(_MCL_CURRENT)
    libc.munlockall()
    if checkout:
        assert "shardload" not in sys.modules
        sys.path.insert(0, str(checkout))
        # Ray's workers look in both.
        os.chdir(checkout)
        os.environ["PYTHONPATH"] = f"{checkout}{os.pathsep}{Path(__file__).parents[1]}"


class FreshProcess(contextlib.AbstractContextManager):
    """It imports shardload from `checkout`, one of the values of `Stage.checkouts`."""

    def __init__(self, checkout=None):
        self._pool = ProcessPoolExecutor(1, _context, _start, (checkout,))
        self._pid = self._pool.submit(os.getpid).result()

    def submit(self, function, *arguments):
        return self._pool.submit(function, *arguments)

    def run(self, function, *arguments):
        return self.submit(function, *arguments).result(_LONGEST_TRIAL_S)

    def __exit__(self, kind, *_):
        if kind:  # it may be stuck
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, 9)
        self._pool.shutdown()


def in_fresh_process(function, *arguments, checkout=None):
    with FreshProcess(checkout) as process:
        return process.run(function, *arguments)


def check(result, source, expected):
    # A contender that keeps no tensors returns the number of bytes that it covered.
    if not (result == source.size if isinstance(result, int) else digest(result) == expected):
        raise AssertionError(f"a contender got {source.uri} wrong")


def _trial(contender, source, settings, expected, busy, later, began):
    call = contender(source, **settings)
    if later:
        call()
        began = time.monotonic()
    warm_memory(source.size + (128 << 20), began)
    result, figures = (measure_beside_busy_thread if busy else measure)(call)
    check(result, source, expected)
    return figures


def trial(contender, source, settings, expected, *, busy=False, later=False, checkout=None):
    """With `later`, the process's second load is timed."""
    arguments = contender, source, settings, expected, busy, later, time.monotonic()
    return in_fresh_process(_trial, *arguments, checkout=checkout)


def take_turns(stage, repeats, contenders, *, all_are_ours=False):
    """Trials by label. `contenders` gives each label a function from a checkout to one trial.

    Ours, which have "shardload" in their labels, are run for the baseline too.
    """
    ours = tuple(label for label in contenders if all_are_ours or "shardload" in label)
    entrants = {
        label + suffix: (once, checkout)
        for label, once in contenders.items()
        for suffix, checkout in stage.checkouts.items()
        if (label in ours or not checkout) and stage.wants(label + suffix)
    }
    results = {label: [] for label in entrants}
    for repeat in range(repeats):
        # To and fro, since a contender gains from memory that the one before it has just freed.
        for label, (once, checkout) in list(entrants.items())[:: -1 if repeat % 2 else 1]:
            trials = results[label]
            is_close = label.startswith((*ours, "Run:ai", "dcp.save"))
            fewest = FEWEST_QUOTED_TRIALS if label.startswith("torch.load") else 1
            if is_close or len(trials) < fewest or trials[0]["seconds"] < _SLOW_S:
                trials.append(once(checkout))
                print(f"{label}: {trials[-1]['seconds']:.3f} s", flush=True)
    stage.trials |= results
    return results

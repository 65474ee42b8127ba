"""Several processes of one node, with no group, each load all of one cold file at once."""

import contextlib
import functools
import time

import psutil
import torch

from benchmarks import contenders as by
from benchmarks.measuring import FreshProcess, check, measure, take_turns, warm_memory
from benchmarks.one_process import BUFFERED, LIMITS, MAPPED, RUNAI, SAFE, TWO_THREADS, Entry
from benchmarks.sections import Section

_PROCESSES, _STORE = 4, "cold disk"
_ENTRIES = [
    Entry("shardload", by.shardload_into),
    Entry("shardload stream", by.shardload_stream_into),
    Entry(RUNAI, by.runai_into, SAFE, (BUFFERED | TWO_THREADS | LIMITS[1],)),
    Entry("safetensors", by.safetensors_into, SAFE),
    Entry("torch.load", by.torch_into, settings=(MAPPED,)),
    Entry("shardload load, into new tensors", by.shardload_load),
]
_kept = {}  # in each process, from one step of a trial to the next


def _prepare(entry, source):
    torch.set_num_threads(1)  # as under torchrun
    _kept["call"] = entry.contender(source, **entry.settings[0])


def _load(start):
    counters = psutil.Process().io_counters  # /proc/PID/io
    before = counters().read_bytes
    time.sleep(max(0.0, start - time.monotonic()))
    _kept["result"], figures = measure(_kept["call"])
    ended = time.monotonic()
    return figures | {"seconds": ended - start, "disk_bytes": counters().read_bytes - before}


def _check(source, expected):
    check(_kept["result"], source, expected)


def _trial(stage, entry, checkout):
    """Seconds until the last is done, the worst peak, and the sums of CPU time and bytes read."""
    source, began = stage.source(_STORE, entry.file), time.monotonic()
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(FreshProcess(checkout)) for _ in range(_PROCESSES)]

        def on_each(*call):
            return [done.result() for done in [process.submit(*call) for process in processes]]

        on_each(_prepare, entry, source)
        stage.set_cache(_STORE, entry.file)
        copies = _PROCESSES if entry.contender is by.shardload_load else 1
        warm_memory(copies * source.size + (128 << 20), began)
        each = on_each(_load, time.monotonic() + 0.05)
        on_each(_check, source, stage.digests[entry.file])
    combine = {"seconds": max, "peak_bytes": max, "cpu_s": sum, "disk_bytes": sum}
    figures = {key: how(one[key] for one in each) for key, how in combine.items()}
    return figures | {"size": source.size, "settings": entry.settings[0]}


def _run(stage, repeats):
    turns = {entry.label: functools.partial(_trial, stage, entry) for entry in _ENTRIES}
    return take_turns(stage, repeats, turns)


_TITLE = f"Into a model in each of {_PROCESSES} processes at once, cold disk"
SECTIONS = [Section("one-node", _TITLE, _run, 3, place=6)]

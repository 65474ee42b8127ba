"""`stream` against `load`: 3 GB from the throttled store, each tensor dropped as it comes."""

import functools
import math
import statistics
import time

import torch

from benchmarks import checkpoints
from benchmarks.measuring import in_fresh_process, measure, take_turns, warm_memory
from benchmarks.sections import Section

_GIGABYTES, _MIB = 3, 1 << 20


def _write(path):
    torch.save(checkpoints.weights(_GIGABYTES), draft := path.with_suffix(".draft"))
    draft.rename(path)


def _trial(call, uri, options):
    import shardload

    shardload.inspect(uri, storage_options=options)  # imports are no part of the trial
    load, stream, times = shardload.load, shardload.stream, []

    def consume():
        times.append(time.perf_counter())
        for _ in stream(uri, storage_options=options):
            times.append(time.perf_counter())
        assert len(times) - 1 == len(checkpoints.shapes_for(_GIGABYTES))

    warm_memory((_GIGABYTES << 30) + 128 * _MIB)
    _, figures = measure(
        consume if call == "stream" else lambda: load(uri, storage_options=options)
    )
    return figures | {"first_s": times[1] - times[0] if times else figures["seconds"]}


def _run(stage, repeats):
    if not (path := stage.bucket.folder / "3gb.pt").exists():
        in_fresh_process(_write, path)

    def once(call, checkout):
        stage.set_cache("https", path.name)
        where = f"s3://bucket/{path.name}", stage.nginx.storage_options
        return in_fresh_process(_trial, call, *where, checkout=checkout)

    turns = {call: functools.partial(once, call) for call in ("load", "stream")}
    trials = take_turns(stage, repeats, turns, all_are_ours=True)
    largest = 2 * max(map(math.prod, checkpoints.shapes_for(_GIGABYTES).values()))

    def median(call, figure):
        return statistics.median(trial[figure] for trial in trials[call])

    return [
        {
            "Call": f"`{call}`",
            "Seconds": f"{median(call, 'seconds'):.2f}",
            "Against `load`": f"{median(call, 'seconds') / median('load', 'seconds'):.2f}",
            "First tensor after": f"{median(call, 'first_s') / median(call, 'seconds'):.0%}",
            "Peak above idle": f"{median(call, 'peak_bytes') / _MIB:,.0f} MiB",
            "Less the largest tensor": f"{(median(call, 'peak_bytes') - largest) / _MIB:,.0f} MiB",
        }
        for call in turns
    ]


SECTIONS = [Section("stream", "`stream`, 3 GB, throttled HTTPS", _run, 5, ("nginx",), place=60)]

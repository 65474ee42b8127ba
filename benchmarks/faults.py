"""1 GB from a throttled store that misbehaves. Every trial checks the tensors, as always."""

import collections
import contextlib
import functools
import itertools

import shardload
from benchmarks import checkpoints, contenders
from benchmarks.measuring import FreshProcess, measure, take_turns, warm_memory
from benchmarks.sections import Section

FAULTS = {
    "no faults": {},
    "2% stalls": {"stall": 0.02},
    "10% stalls": {"stall": 0.1},
    "20% errors": {"error": 0.2},
    "20% cut bodies": {"cut": 0.2},
    "10% flipped bits": {"flip": 0.1},
    "5% of each": dict.fromkeys(["stall", "error", "cut", "flip"], 0.05),
}


def _get_ready(sources):
    for source in sources:
        contenders.shardload_load(source)
    warm_memory(sources[0].size)


def _trial(source, expected):
    reports = []
    warm_memory(source.size, since=1)  # with no wait
    state, figures = measure(
        lambda: shardload.load(source.uri, storage_options=source.options, on_report=reports.append)
    )
    assert (checkpoints.digest(state), reports[0].checksum) == (expected, "verified")
    return {**figures, "retries": reports[0].retries}


def run(stage, repeats):
    """Waits dominate here, so one process serves all of a checkout's trials."""
    sources = {store: stage.source(store, "1gb.pt") for store in ("s3", "gs")}
    processes, seeds = {}, collections.defaultdict(itertools.count)

    def once(store, faults, checkout):
        stage.bucket.faults = faults
        stage.bucket.random.seed(next(seeds[checkout]))  # the same luck for the baseline
        stage.take_counts(store)
        figures = processes[checkout].run(_trial, sources[store], stage.digests["1gb.pt"])
        return {**figures, **stage.take_counts(store), "size": sources[store].size}

    cases = itertools.product(sources, FAULTS)
    turns = {
        f"shardload, {store}://, {name}": functools.partial(once, store, FAULTS[name])
        for store, name in cases
    }
    stage.set_cache("s3", "1gb.pt")
    with contextlib.ExitStack() as stack:
        for checkout in stage.checkouts.values():
            processes[checkout] = stack.enter_context(FreshProcess(checkout))
            processes[checkout].run(_get_ready, list(sources.values()))
        return take_turns(stage, repeats, turns)


SECTIONS = [Section("faults", "A failing store, throttled HTTP", run, 4, place=40)]

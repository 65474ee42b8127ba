"""The disk cache: a load from it against the same local file, and the load that fills it."""

import functools
import os
import shutil
import statistics
import time
from unittest import mock

from benchmarks.checkpoints import digest
from benchmarks.measuring import in_fresh_process, measure, take_turns, warm_memory
from benchmarks.sections import Section

_FILES = ("1gb.pt", "1gb.safetensors")
# Each case, and the one that it is held against.
_CASES = {
    "no cache": "no cache",
    "filling the cache": "no cache",
    "local file": "local file",
    "from the cache": "local file",
    "cold local file": "cold local file",
    "from the cold cache": "cold local file",
}


def _trial(source, cache_dir, expected):
    import shardload
    from shardload._storage.source import Source

    # Imports are no part of the trial. With a folder, this adds nothing to the cache.
    config, look_ups = shardload.Config(cache_dir=cache_dir), []
    shardload.inspect(source.uri, storage_options=source.options, config=config)

    def timed(method):
        def call(*arguments, **keywords):
            began = time.perf_counter()
            result = method(*arguments, **keywords)
            look_ups.append(time.perf_counter() - began)
            return result

        return mock.patch.object(Source, method.__name__, call)

    warm_memory(source.size + (128 << 20))
    with timed(Source.__init__), timed(Source.stat):
        state, figures = measure(
            lambda: shardload.load(source.uri, storage_options=source.options, config=config)
        )
    assert digest(state) == expected
    return figures | {"size": source.size, "look_up_s": sum(look_ups)}


def _set_page_cache(folder, *, is_cold):
    buffer = bytearray(1 << 20)
    for path in filter(os.path.isfile, folder.rglob("*")):
        with path.open("rb", 0) as file:
            if is_cold:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not is_cold and file.readinto(buffer):
                pass


def _once(stage, name, case, checkout):
    store = "https" if "local" not in case else "cold disk" if "cold" in case else "disk"
    source, folder = stage.source(store, name), stage.folder / f"cache of {name}"
    stage.set_cache(store, name)
    cache_dir = folder if "the" in case.split() else None
    if case == "filling the cache":
        shutil.rmtree(folder, ignore_errors=True)
    elif cache_dir:
        if not folder.exists():
            in_fresh_process(_trial, source, folder, stage.digests[name])
        _set_page_cache(folder, is_cold="cold" in case)
    os.sync()
    stage.take_counts("https")
    figures = in_fresh_process(_trial, source, cache_dir, stage.digests[name], checkout=checkout)
    if case.startswith("from"):
        figures["seconds"] -= figures["look_up_s"]
    return figures | {"bytes": stage.take_counts("https").get("bytes", 0)}


def _run(stage, repeats):
    turns = {
        f"{name}, {case}": functools.partial(_once, stage, name, case)
        for name in _FILES
        for case in _CASES
    }
    try:
        trials = take_turns(stage, repeats, turns)
    finally:
        for name in _FILES:
            shutil.rmtree(stage.folder / f"cache of {name}", ignore_errors=True)

    def median(name, case, figure):
        return statistics.median(trial[figure] for trial in trials[f"{name}, {case}"])

    return [
        {
            "File": name,
            "Load": case,
            "GB/s": f"{median(name, case, 'size') / median(name, case, 'seconds') / 1e9:.2f}",
            "Against": f"{median(name, other, 'seconds') / median(name, case, 'seconds'):.2f}"
            f" of {other}" * (case != other),
            "Look-up, apart": f"{median(name, case, 'look_up_s') * 1e3:.0f} ms"
            * case.startswith("from"),
            "Served": f"{median(name, case, 'bytes') / median(name, case, 'size'):.3f}",
        }
        for name in _FILES
        for case, other in _CASES.items()
        if {f"{name}, {case}", f"{name}, {other}"} <= trials.keys()
    ]


SECTIONS = [Section("cache", "The disk cache, throttled HTTPS", _run, 5, ("nginx",), place=62)]

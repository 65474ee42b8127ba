"""Two Ray actors load from the throttled store."""

import contextlib
import functools
import importlib
import time
from pathlib import Path

import ray

import shardload
from benchmarks import checkpoints, contenders
from benchmarks.measuring import FreshProcess, take_turns, warm_memory
from benchmarks.sections import Section


@ray.remote(num_cpus=0.25)
class _Actor:
    def get_ready(self, source):
        contenders.shardload_load(source)
        for module in Path(shardload.__file__).parent.glob("*/*worker.py"):
            importlib.import_module(f"shardload.{module.parent.name}.{module.stem}")

        self._load = contenders.torch_load(source)
        warm_memory(source.size)
        return shardload.__file__

    def load(self):
        self._state = self._load()

    def digest(self):
        return checkpoints.digest(self._state)


def _timed(call):
    began = time.perf_counter()
    return call(), time.perf_counter() - began


def _ready_actors(source):
    actors = [_Actor.remote() for _ in range(2)]
    found = ray.get([actor.get_ready.remote(source) for actor in actors])
    assert found == [shardload.__file__] * 2, found
    return actors


def _ours(source, expected, world):
    loaded, seconds = _timed(
        lambda: shardload.load_distributed(source.uri, world, storage_options=source.options)
    )
    with loaded:
        assert checkpoints.digest(loaded.gather()) == expected
    return seconds


def _each(source, expected):
    actors = _ready_actors(source)
    seconds = _timed(lambda: ray.get([actor.load.remote() for actor in actors]))[1]
    assert ray.get([actor.digest.remote() for actor in actors]) == [expected] * 2
    return seconds


def _bare_start(source, expected):
    @ray.remote(num_cpus=0.25)
    class Bare:
        def imports(self):
            import s3fs  # noqa: F401
            import torch  # noqa: F401

    def start():
        actors = [Bare.remote() for _ in range(2)]
        ray.get([actor.imports.remote() for actor in actors])

    return _timed(start)[1]


def _running_actors(source, expected):
    return _ours(source, expected, _ready_actors(source))


def _new_actors(source, expected):
    return _ours(source, expected, 2)


CONTENDERS = {
    "shardload, running actors": _running_actors,
    "torch.load in each actor": _each,
    "shardload, new actors": _new_actors,
    "starting actors and importing, no load": _bare_start,
}


def _start_ray(source):
    contenders.shardload_load(source)
    contenders.private("start_local_ray")()


def _stop_ray():
    ray.shutdown()


def run(stage, repeats):
    source, drivers = stage.source("s3", "1gb.pt"), {}

    def once(contender, checkout):
        # The wait lets the last actors end, and Ray refill its pool of processes.
        warm_memory(source.size)
        stage.take_counts("s3")
        seconds = drivers[checkout].run(contender, source, stage.digests["1gb.pt"])
        return {"seconds": seconds, **stage.take_counts("s3"), "size": source.size}

    stage.set_cache("s3", "1gb.pt")
    with contextlib.ExitStack() as stack:
        for checkout in stage.checkouts.values():  # each has a Ray of its own
            drivers[checkout] = stack.enter_context(FreshProcess(checkout))
            drivers[checkout].run(_start_ray, source)
            stack.callback(drivers[checkout].run, _stop_ray)
        turns = {label: functools.partial(once, each) for label, each in CONTENDERS.items()}
        return take_turns(stage, repeats, turns)


SECTIONS = [Section("ray", "2 Ray actors, throttled HTTP", run, 4, place=21)]

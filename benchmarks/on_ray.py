"""Two Ray actors load from the throttled store."""

import time

import ray

import shardload
from benchmarks import checkpoints, contenders
from benchmarks.measuring import warm_memory
from shardload._ray.start import start_local_ray


@ray.remote(num_cpus=0.25)
class _Actor:
    def get_ready(self, source):
        contenders.shardload_load(source)
        import shardload._ray.worker  # noqa: F401

        self._load = contenders.torch_load(source)
        warm_memory(source.size)

    def load(self):
        self._state = self._load()

    def digest(self):
        return checkpoints.digest(self._state)


def _timed(call):
    began = time.perf_counter()
    return call(), time.perf_counter() - began


def _ready_actors(source):
    actors = [_Actor.remote() for _ in range(2)]
    ray.get([actor.get_ready.remote(source) for actor in actors])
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


CONTENDERS = {
    "shardload, running actors": lambda source, crc: _ours(source, crc, _ready_actors(source)),
    "torch.load in each actor": _each,
    "shardload, new actors": lambda source, crc: _ours(source, crc, 2),
    "starting actors and importing, no load": _bare_start,
}


def run(stage, repeats):
    source, results = stage.source("s3", "1gb.pt"), {label: [] for label in CONTENDERS}
    contenders.shardload_load(source)
    start_local_ray()
    try:
        for _ in range(repeats):
            for label, contender in CONTENDERS.items():
                time.sleep(2)  # lets the last actors end, and Ray refill its pool of processes
                warm_memory(source.size)
                stage.take_counts("s3")
                seconds = contender(source, stage.digests["1gb.pt"])
                results[label].append(
                    {"seconds": seconds, **stage.take_counts("s3"), "size": source.size}
                )
                print(f"ray: {label} {seconds:.3f} s", flush=True)
    finally:
        ray.shutdown()
    return results

"""`load_distributed` on a real Ray."""

import argparse
import contextlib
import os
import pathlib
import random
import signal
import zlib

import pytest
import s3fs
import torch

import shardload
from integration.support.workers import (
    assert_nothing_left,
    once_under_way,
    wait_until,
    worker_processes,
)
from shardload import Config
from tests.support import fp8, samples
from tests.support import minio as minio_server
from tests.support.bucket import patient
from tests.support.cases import CASES, LOADABLE, flip, save
from tests.support.compare import assert_same, raw
from tests.support.trees import random_checkpoint, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore")


def state():
    seeded = torch.Generator().manual_seed(0)
    return {f"t{n}": torch.randn(500_000, generator=seeded) for n in range(6)}


def test_the_driver_and_its_workers_share_the_disk_cache(actors, bucket, tmp_path):
    size = bucket.put("x.pt", state()).stat().st_size
    where = bucket.at("x.pt", "http") | {"config": patient(cache_dir=tmp_path / "cache")}
    for most, world, split in (
        (1.02 * size, actors[:2], "rows"),
        (0.01 * size, actors, "replicate"),
    ):
        with shardload.load_distributed(**where, world=world, split=split) as loaded:
            assert_same(loaded.gather(), state(), layout=False)
        assert bucket.take_counts()["bytes"] <= most
    assert loaded.report.bytes_from_cache >= 0.99 * size


def test_every_case_gathers_as_torch_loads_it(actors, tmp_path):
    for name in LOADABLE:
        case, path = CASES[name], tmp_path / f"{name}.pt"
        path.write_bytes(case.data)
        with shardload.load_distributed(
            path, actors[:2], weights_only=case.kwargs["weights_only"]
        ) as loaded:
            assert_same(loaded.gather(), case.expected())


@pytest.mark.parametrize("split", ["records", "ordered", "rows", "replicate"])
def test_random_objects(split, actors, tmp_path):
    for seed in range(25):
        rng, (data, expected) = random.Random(seed), random_checkpoint(seed, scale=3)
        (tmp_path / "x.pt").write_bytes(data)
        config, world = Config(chunk_bytes=rng.choice([None, 64, 999])), actors[: rng.randint(1, 3)]
        with shardload.load_distributed(
            tmp_path / "x.pt", world, split=split, config=config
        ) as loaded:
            assert_same(loaded.gather(), expected, layout=split != "rows")
            for name, tensor in list(tensors_in(expected))[:3]:
                assert raw(loaded.fetch(name)) == raw(tensor)


@pytest.mark.parametrize("kind", samples.FORMATS)
def test_every_format(kind, actors, bucket):
    name = samples.write(kind, bucket.folder / "ckpt").relative_to(bucket.folder).as_posix()
    with shardload.load_distributed(**bucket.at(name), world=actors) as loaded:
        assert_same(samples.by_name(loaded.gather()), samples.weights())
    assert len(shardload.verify(**bucket.at(name), world=actors).ranks) == 3


@pytest.mark.hub
@pytest.mark.parametrize("store", [pytest.param("minio", marks=pytest.mark.minio), "s3", "gs"])
def test_real_gpt2_weights(store, actors, bucket, gpt2_file, request):
    os.link(gpt2_file, bucket.folder / "gpt2.pt")
    where = bucket.at("gpt2.pt", "gs" if store == "gs" else "s3")
    if store == "minio":
        where["storage_options"] = request.getfixturevalue("minio")
        s3fs.S3FileSystem(**where["storage_options"]).put_file(gpt2_file, "bucket/gpt2.pt")
    expected, size = torch.load(gpt2_file), gpt2_file.stat().st_size
    for count in (1, 2, 3):
        with shardload.load_distributed(**where, world=actors[:count], config=patient()) as loaded:
            gathered, report = loaded.gather(), loaded.report
        assert_same(gathered, expected)
        assert (
            gathered["lm_head.weight"].data_ptr() == gathered["transformer.wte.weight"].data_ptr()
        )
        assert max(bucket.take_counts()["bytes"], report.bytes_read) <= 1.02 * size
        assert max(rank.bytes_read for rank in report.ranks) <= 1.1 * report.bytes_read / count
        assert report.checksum == "verified"
    (bucket.folder / "gpt2.pt").unlink()


@pytest.mark.hub
@pytest.mark.minio
def test_real_gpt2_weights_over_https(actors, gpt2_file, tmp_path):
    with minio_server.serve(tmp_path, tls=True) as options:
        s3fs.S3FileSystem(**options).put_file(gpt2_file, "bucket/gpt2.pt")
        where = {"uri": "s3://bucket/gpt2.pt", "storage_options": options}
        with shardload.load_distributed(**where, world=actors[:2]) as loaded:
            assert_same(loaded.gather(), torch.load(gpt2_file))
            assert loaded.report.checksum == "verified"


def test_workers_get_memory_ready_while_the_manifest_is_read(cluster, bucket):
    @cluster.remote(num_cpus=0)
    class Watched:
        def __init__(self):
            from shardload._native.arena import Arena

            def note(arena, nbytes):
                self.arenas.append(nbytes)
                real(arena, nbytes)

            self.arenas, real = [], Arena.__init__
            Arena.__init__ = note

    saved = {f"t{n}": torch.full((1 << 20,), float(n)) for n in range(10)}
    size, world = bucket.put("x.pt", saved).stat().st_size, [Watched.remote() for _ in range(2)]
    with shardload.load_distributed(**bucket.at("x.pt"), world=world) as loaded:
        assert_same(loaded.gather(), saved)
        assert loaded.map(lambda shard: shard.actor.arenas) == [[size // 2]] * 2


def test_shards_live_in_the_callers_actors(actors, bucket):
    bucket.put("x.pt", {"model": state(), "step": 7, "args": argparse.Namespace(lr=2)})
    with torch.serialization.safe_globals([argparse.Namespace]):
        loaded = shardload.load_distributed(**bucket.at("x.pt"), world=actors, dtype=torch.half)

    def look(shard):
        shard.actor.kept = dict(shard)
        dtypes = {tensor.dtype for tensor in shard.values()}
        return (
            shard.rank,
            shard.world_size,
            len(shard),
            dtypes,
            shard.extra["args"].lr,
            shard.actor.label,
        )

    assert loaded.map(look) == [(rank, 3, 2, {torch.half}, 2, "mine") for rank in range(3)]
    with pytest.raises(ZeroDivisionError):
        loaded.map(lambda shard: 1 / 0)
    with pytest.raises(KeyError, match=r"nearest are 'model\.t"):
        loaded.fetch("model.t9")
    loaded.close()
    with pytest.raises(shardload.WorldError, match="closed"):
        loaded.gather()

    def left(actor):
        from shardload._ray import worker

        return len(actor.kept), len(worker._workers)

    assert in_actors(actors, left) == [(2, 0)] * 3


def in_actors(actors, function):
    import ray

    return ray.get([actor.__ray_call__.remote(function) for actor in actors])


def gloo_threads():
    def names(_):
        found = []
        for task in pathlib.Path("/proc/self/task").glob("*/comm"):
            with contextlib.suppress(OSError):  # it has just ended
                found.append(task.read_text())
        return [name for name in found if "gloo" in name]

    return names


def test_a_finished_load_keeps_no_thread_or_connection_in_the_actors(actors, bucket):
    bucket.put("x.pt", state())
    with shardload.load_distributed(**bucket.at("x.pt"), world=actors, split="replicate") as loaded:
        wait_until(lambda: loaded.map(gloo_threads()) == [[]] * 3, timeout_s=20)


@pytest.mark.parametrize("fails", ["at once", "once greeted", "once the group is made"])
def test_the_group_is_made_early_and_ends_with_a_failed_manifest(
    fails, actors, bucket, monkeypatch
):
    from shardload._read import checkpoint

    def groups_made(_):
        from shardload._ray import worker

        return [bool(w.rendezvous and w.rendezvous.joined.done()) for w in worker._workers.values()]

    def read_manifest(source, reading):
        if fails != "at once" and not reading.fresh:
            wait_until(lambda: in_actors(world, groups_made) == [[False]] * 2)
        if fails == "once the group is made" and not reading.fresh:
            wait_until(
                lambda: source._on_large_file(1) or in_actors(world, groups_made) == [[True]] * 2,
                timeout_s=20,
            )
        raise shardload.CorruptCheckpointError("no manifest")

    world = actors[:2]
    monkeypatch.setattr(checkpoint, "read_manifest", read_manifest)
    with pytest.raises(shardload.CorruptCheckpointError, match="no manifest"):
        shardload.load_distributed(**bucket.at("x.pt"), world=world)
    wait_until(lambda: in_actors(world, groups_made) == [[]] * 2, timeout_s=20)
    wait_until(lambda: in_actors(world, gloo_threads()) == [[]] * 2, timeout_s=20)


def test_a_group_that_nobody_took_ends_with_its_rendezvous(cluster):
    from shardload._base.pausing import gc_paused
    from shardload._ray.rendezvous import Rendezvous

    with gc_paused():
        before, ranks = len(gloo_threads()(None)), [Rendezvous(n, 2, Config()) for n in range(2)]
        entries = {}
        while not all(rank.joined.done() for rank in ranks):
            entries |= ranks[0].relay(entries, 0.1) | ranks[1].relay(entries, 0.1)
        assert len(gloo_threads()(None)) > before
        ranks.clear()
        wait_until(lambda: len(gloo_threads()(None)) <= before, timeout_s=10)


def test_a_load_that_fails_before_a_threaded_actor_is_ready_leaves_nothing(cluster, tmp_path):
    @cluster.remote(num_cpus=0, max_concurrency=4)
    class Slow:
        def __init__(self):
            import time

            from shardload._ray import worker

            def this_device(*arguments):
                time.sleep(1)
                self.was_greeted = True
                return real(*arguments)

            self.was_greeted, real, worker.this_device = False, worker.this_device, this_device

    def left(actor):
        import time

        from shardload._ray import worker

        while not actor.was_greeted:
            time.sleep(0.02)
        time.sleep(0.5)
        return len(worker._workers)

    world = [Slow.remote() for _ in range(2)]
    with pytest.raises(FileNotFoundError):
        shardload.load_distributed(tmp_path / "absent.pt", world=world)
    assert in_actors(world, left) == [0, 0]


@pytest.mark.parametrize("split", ["records", "rows", "replicate"])
def test_fp8_is_dequantized_once_on_the_actors(split, actors, bucket):
    (saved, values), cache = fp8.sample(torch.bfloat16), shardload.TensorCache()
    bucket.put("x.pt", saved)
    fp8.write_config(bucket.folder, (16, 32), dtype="bfloat16")
    options = {"world": actors, "split": split, "dequantize": True, "cache": cache}
    for _ in ("from the store", "from the cache"):
        with shardload.load_distributed(**bucket.at("x.pt"), **options) as checkpoint:
            assert_same(checkpoint.gather(), values, layout=False)


def test_an_async_actor(cluster, bucket):
    @cluster.remote(num_cpus=0)
    class Replica:
        async def serve(self):
            pass

    bucket.put("x.pt", state())
    with shardload.load_distributed(
        **bucket.at("x.pt", "http"), world=[Replica.remote()]
    ) as loaded:
        assert_same(loaded.gather(), state())


def test_a_cache_lives_in_each_actor(actors, bucket):
    bucket.put("x.pt", state())
    cache, seen = shardload.TensorCache(), []
    for step in range(3):
        if step == 2:
            cache.clear()
        with shardload.load_distributed(**bucket.at("x.pt"), world=actors, cache=cache) as loaded:
            assert_same(loaded.gather(), state())
            seen.append((loaded.report.bytes_read > 0, loaded.report.checksum))
    assert seen == [(True, "verified"), (False, "verified"), (True, "verified")]


@pytest.mark.parametrize(
    ("fault", "message"), [("drop", "is missing"), ("repeat", "arrived twice")]
)
def test_a_dropped_or_repeated_chunk(fault, message, actors, bucket):
    def sabotage(_):
        from shardload._read.session import Session

        read_directly = Session._read_directly

        def once(self, requests, destinations):
            Session._read_directly = read_directly
            first, *rest = requests.direct
            reads = [first] * 2 * (fault == "repeat") + rest
            return read_directly(self, type(requests)(reads, {}), destinations)

        Session._read_directly = once

    bucket.put("x.pt", state())
    in_actors(actors[1:2], sabotage)
    with pytest.raises(shardload.IncompleteLoadError, match=rf"data/\d.*'t\d'.*rank 1, {message}"):
        shardload.load_distributed(**bucket.at("x.pt"), world=actors)


def test_errors_arrive_as_themselves(actors, bucket):
    bucket.put("x.pt", flip(save(state()), state()["t4"][:4].numpy().tobytes()))
    with pytest.raises(shardload.CorruptCheckpointError) as caught:
        shardload.load_distributed(**bucket.at("x.pt"), world=actors)
    assert (caught.type, caught.value.tensors) == (shardload.CorruptCheckpointError, ("t4",))
    bucket.latency_s = 0.05
    options = {"config": Config(chunk_bytes="256KiB", concurrency=1), "world": actors}
    replace = once_under_way(lambda: bucket.put("x.pt", state()))
    with pytest.raises(shardload.SourceChangedError) as caught:
        shardload.load_distributed(**bucket.at("x.pt"), progress=replace, **options)
    assert caught.type is shardload.SourceChangedError


@pytest.mark.parametrize("split", ["records", "rows", "replicate"])
def test_store_faults(split, actors, bucket):
    bucket.put("x.pt", state())
    bucket.faults = dict.fromkeys(["error", "cut", "flip"], 0.07)
    config = Config(chunk_bytes="256KiB")
    with shardload.load_distributed(
        **bucket.at("x.pt"), world=actors, split=split, config=config
    ) as loaded:
        sums = loaded.map(
            lambda shard: sum(t.view(torch.int32).sum().item() for t in shard.values())
        )
        assert loaded.report.retries > 0
    whole = sum(tensor.view(torch.int32).sum().item() for tensor in state().values())
    assert sum(sums) == whole * (3 if split == "replicate" else 1)


def test_replicas_read_each_byte_once_and_leave_the_default_group_alone(actors, cluster, bucket):
    def join_a_group(_, folder=bucket.root):
        torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=0, world_size=1)

    def own_group(shard):
        sizes = torch.distributed.get_world_size() if torch.distributed.is_initialized() else None
        return sizes, {name: zlib.crc32(raw(tensor)) for name, tensor in shard.items()}

    size = bucket.put("x.pt", state()).stat().st_size
    world = [*actors, cluster.remote(num_cpus=0)(type("Fourth", (), {})).remote()]
    in_actors(world[3:], join_a_group)
    options = {"world": world, "split": "replicate", "config": patient()}
    with shardload.load_distributed(**bucket.at("x.pt"), **options) as loaded:
        crcs = {name: zlib.crc32(raw(tensor)) for name, tensor in state().items()}
        assert loaded.map(own_group) == [(None, crcs)] * 3 + [(1, crcs)]
        assert loaded.report.checksum == "verified"
    assert size * 0.99 < bucket.take_counts()["bytes"] <= 1.02 * size


def test_workers_find_each_other_by_their_nodes_addresses(actors, bucket):
    bucket.put("x.pt", state())
    names = in_actors(actors, lambda _: os.environ.pop("GLOO_SOCKET_IFNAME", None))
    with shardload.load_distributed(**bucket.at("x.pt"), world=actors, split="replicate") as loaded:
        assert_same(loaded.gather(), state())
    if names[0]:
        in_actors(actors, lambda _: os.environ.update(GLOO_SOCKET_IFNAME=names[0]))


@pytest.fixture
def slow(cluster, bucket):
    bucket.put("x.pt", state())
    bucket.latency_s = 0.05
    return bucket.at("x.pt", "http"), {"chunk_bytes": "256KiB", "concurrency": 1}


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_lost_worker_is_replaced_and_only_its_share_is_read_again(blow, slow, bucket):
    where, settings = slow
    strike = once_under_way(lambda: worker_processes()[0].send_signal(blow))
    config = patient(**settings, worker_timeout_s=600 if blow == signal.SIGKILL else 20)
    with shardload.load_distributed(**where, world=2, progress=strike, config=config) as loaded:
        assert_same(loaded.gather(), state())
        assert loaded.report.retries == 1
        assert loaded.map(lambda shard: shard.actor) == [None, None]
        assert 12e6 < bucket.take_counts()["bytes"] < 1.3 * 12e6
        worker_processes()[0].kill()
        with pytest.raises(shardload.WorldError, match=r"rank \d was lost"):
            loaded.gather()
    assert_nothing_left()


def test_a_worker_lost_in_the_middle_of_an_exchange_is_replaced(slow):
    where, settings = slow
    kill = once_under_way(lambda: worker_processes()[0].kill())
    config = patient(**settings, staging_bytes="1MiB")
    options = {"world": 3, "split": "replicate", "progress": kill, "config": config}
    with shardload.load_distributed(**where, **options) as loaded:
        expected = {name: zlib.crc32(raw(tensor)) for name, tensor in state().items()}
        found = loaded.map(lambda shard: {n: zlib.crc32(raw(t)) for n, t in shard.items()})
        assert (found, loaded.report.retries) == ([expected] * 3, 1)
    assert_nothing_left()


def test_a_worker_that_may_not_be_replaced(slow):
    where, settings = slow
    kill = once_under_way(lambda: worker_processes()[0].kill())
    with pytest.raises(shardload.WorldError, match=r"rank 0 was lost.*worker_restarts"):
        shardload.load_distributed(
            **where, world=1, progress=kill, config=Config(**settings, worker_restarts=0)
        )
    assert_nothing_left()


def test_a_lost_actor_of_the_callers(slow, actors, cluster):
    where, settings = slow
    doomed = cluster.remote(num_cpus=0)(type("Doomed", (), {})).remote()
    kill = once_under_way(lambda: cluster.kill(doomed))
    with pytest.raises(shardload.WorldError, match=r"rank 1 was lost.*your own actors"):
        shardload.load_distributed(
            **where, world=[actors[0], doomed], progress=kill, config=Config(**settings)
        )

    def readers(_):
        import threading

        return [thread.name for thread in threading.enumerate() if "shardload" in thread.name]

    assert in_actors(actors[:1], readers) == [[]]


@pytest.fixture
def ctrl_c():
    """A process that a shell starts in the background inherits an ignored SIGINT."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, inherited)


def test_ctrl_c_and_errors_leave_nothing_behind(slow, ctrl_c):
    where, settings = slow
    interrupt = once_under_way(ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        shardload.load_distributed(**where, world=2, progress=interrupt, config=Config(**settings))
    assert_nothing_left()
    with pytest.raises(FileNotFoundError):
        shardload.load_distributed(where["uri"] + ".pt", world=2)
    assert_nothing_left()


def test_a_world_that_does_not_fit(slow, cluster):
    with pytest.raises(shardload.WorldError, match=r"needs 20 CPU, and the cluster has [\d.]+ CPU"):
        shardload.load_distributed(
            **slow[0], world=5, config=Config(worker_cpus=4, world_timeout_s=1)
        )
    assert_nothing_left()
    wait_until(lambda: cluster.available_resources().get("CPU") == 8)

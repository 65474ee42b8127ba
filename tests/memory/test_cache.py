import gc
import pickle
import weakref

import pytest
import torch

import shardload
from tests.support.compare import assert_same


@pytest.fixture
def saved(bucket):
    weight = torch.randn(200, 100)
    state = {"w": weight, "tied": weight[5:], "b": torch.randn(100)}
    bucket.put("x.pt", state)
    return state


def load(bucket, cache, **options):
    reports = []
    loaded = shardload.load(**bucket.at("x.pt"), cache=cache, on_report=reports.append, **options)
    return loaded, reports[0]


def test_a_second_load_reads_nothing_and_shares_memory(bucket, saved):
    cache = shardload.TensorCache()
    (first, _), (second, report) = load(bucket, cache), load(bucket, cache)
    assert (report.bytes_read, report.checksum, cache.nbytes) == (0, "verified", 80_400)
    assert first["w"].data_ptr() == second["w"].data_ptr()
    first["w"].requires_grad_().data = torch.ones(1)
    assert_same(load(bucket, cache)[0], saved)


def test_a_changed_object_misses(bucket, saved):
    cache = shardload.TensorCache()
    load(bucket, cache)
    saved["w"].add_(1)
    bucket.put("x.pt", saved)
    assert_same(load(bucket, cache)[0], saved)


@pytest.mark.parametrize(
    "first", [{"dtype": torch.half}, {"checksum": False}, {"map_location": "meta"}]
)
def test_another_dtype_check_or_device_gets_its_own_copy(first, bucket, saved):
    cache = shardload.TensorCache()
    load(bucket, cache, **first)
    loaded, report = load(bucket, cache)
    assert report.bytes_read > 80_000
    assert_same(loaded, saved)


def test_the_size_limit_holds(bucket, saved):
    cache = shardload.TensorCache("1 kB")
    load(bucket, cache)
    assert cache.nbytes == 400
    small = shardload.TensorCache(80_100)
    load(bucket, small)
    assert 0 < small.nbytes <= 80_100
    small.clear()
    assert small.nbytes == 0


def test_a_failed_load_leaves_nothing_behind(bucket, saved):
    path, cache = bucket.folder / "x.pt", shardload.TensorCache()
    path.write_bytes(path.read_bytes().replace(saved["b"].numpy().tobytes(), bytes(400)))
    with pytest.raises(shardload.CorruptCheckpointError):
        load(bucket, cache)
    assert cache.nbytes == 0


def test_tensors_do_not_travel_with_it(bucket, saved):
    cache = shardload.TensorCache()
    load(bucket, cache)
    assert len(pickle.dumps(cache)) < 200


def test_an_unpickled_cache_is_shared_while_it_is_held_and_then_freed(bucket, saved):
    sent = pickle.dumps(shardload.TensorCache())
    received = pickle.loads(sent)
    load(bucket, received)
    assert pickle.loads(sent).nbytes == 80_400
    still_there = weakref.ref(received)
    del received
    gc.collect()
    assert still_there() is None


def test_replicas_built_on_meta_share_their_weights(bucket):
    bucket.put("x.pt", torch.nn.Linear(9, 9).state_dict())
    cache = shardload.TensorCache()
    replicas = [torch.nn.Linear(9, 9, device=device) for device in ("meta", "meta", "cpu")]
    loads = [
        shardload.load_into(m, **bucket.at("x.pt"), cache=cache, device="cpu") for m in replicas
    ]
    assert [done.report.bytes_read > 0 for done in loads] == [True, False, False]
    assert replicas[0].weight.data_ptr() == replicas[1].weight.data_ptr()
    assert torch.equal(replicas[2].weight, replicas[0].weight)

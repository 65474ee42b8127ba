"""The real GPU path. These need neither Ray nor s3fs."""

import io

import pytest
import torch

import shardload
from tests.support.cases import CASES, save
from tests.support.compare import assert_same, raw
from tests.support.trees import random_checkpoint, tensors_in

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.mark.parametrize("seed", range(60))
def test_random_objects(seed):
    data, expected = random_checkpoint(seed, scale=50)
    config = shardload.Config(staging_bytes=1 << 16, concurrency=4)
    loaded = dict(tensors_in(shardload.load(io.BytesIO(data), "cuda", config=config)))
    for name, tensor in tensors_in(expected):
        assert loaded[name].is_cuda
        assert raw(loaded[name]) == raw(tensor)


@pytest.mark.parametrize("name", ["tied", "views", "adam", "sparse_coo", "conj_neg", "parameter"])
def test_as_torch_maps_to_cuda(name):
    data = CASES[name].data
    assert_same(shardload.load(io.BytesIO(data), "cuda"), torch.load(io.BytesIO(data), "cuda"))


def test_a_busy_stream_does_not_spoil_a_small_ring(tmp_path):
    values = torch.randn(64 << 20)
    torch.save(values, tmp_path / "x.pt")
    busy = torch.randn(8192, 8192, device="cuda")
    for _ in range(20):
        busy = busy @ busy
    config = shardload.Config(staging_bytes="8MiB")
    loaded = shardload.load(tmp_path / "x.pt", "cuda", dtype=torch.bfloat16, config=config)
    assert torch.equal(loaded.cpu(), values.bfloat16())


def test_load_into_a_model_and_its_optimizer():
    model = torch.nn.Linear(300, 200)
    adam = torch.optim.AdamW(model.parameters())
    model(torch.ones(300)).sum().backward()
    adam.step()
    data = save({"model": model.state_dict(), "optimizer": adam.state_dict()})
    fresh = torch.nn.Linear(300, 200, device="meta")
    resumed = torch.optim.AdamW(fresh.parameters())
    shardload.load_into(fresh, io.BytesIO(data), optimizer=resumed)
    assert torch.equal(fresh.weight, model.weight.cuda())
    assert torch.equal(
        resumed.state[fresh.bias]["exp_avg"], adam.state[model.bias]["exp_avg"].cuda()
    )


def test_each_device_has_its_own_cached_copy(tmp_path):
    torch.save(torch.ones(1000), tmp_path / "x.pt")
    cache = shardload.TensorCache()
    first, host = (shardload.load(tmp_path / "x.pt", d, cache=cache) for d in ("cuda", "cpu"))
    with torch.cuda.stream(torch.cuda.Stream()):
        second = shardload.load(tmp_path / "x.pt", "cuda", cache=cache)
    assert first.data_ptr() == second.data_ptr() != host.data_ptr()


def test_too_little_device_memory_is_known_before_reading(tmp_path, monkeypatch):
    torch.save(torch.ones(1 << 20), tmp_path / "x.pt")
    torch.cuda.empty_cache()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (-(1 << 40), 0))
    with pytest.raises(shardload.LimitError, match=r"need 4\.0 MiB on cuda"):
        shardload.load(tmp_path / "x.pt", "cuda")

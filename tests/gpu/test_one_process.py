"""Each call, in a process that loads alone."""

import io

import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardload
import shardload.dcp
from shardload._distributed import container
from shardload._memory.ring import Ring
from shardload._native.page_pool import PagePool
from tests.support import fp8
from tests.support.cases import CASES, flip, save
from tests.support.compare import assert_same, raw
from tests.support.on_device import (
    TIGHT,
    assert_on,
    assert_resumed,
    busy_stream,
    cast,
    network,
    trained,
    weights,
)
from tests.support.trees import random_checkpoint, tensors_in

DTYPES = [None, torch.bfloat16, torch.float16, torch.float64]


@pytest.fixture
def path(tmp_path):
    torch.save(weights(), tmp_path / "x.pt")
    return tmp_path / "x.pt"


@pytest.mark.parametrize("seed", range(60))
def test_random_objects(device, seed):
    data, expected = random_checkpoint(seed, scale=50)
    config = shardload.Config(staging_bytes=1 << 16, concurrency=4)
    loaded = dict(tensors_in(shardload.load(io.BytesIO(data), device, config=config)))
    for name, tensor in tensors_in(expected):
        assert loaded[name].device.type == device
        assert raw(loaded[name]) == raw(tensor)


@pytest.mark.parametrize("name", ["tied", "views", "adam", "sparse_coo", "conj_neg", "parameter"])
def test_as_torch_maps_to_the_device(device, name):
    data = CASES[name].data
    assert_same(shardload.load(io.BytesIO(data), device), torch.load(io.BytesIO(data), device))


def test_tensors_return_to_the_devices_that_they_were_saved_from(device):
    data = save({"there": torch.randn(100_000, device=device), "host": torch.randn(100_000)})
    assert_same(shardload.load(io.BytesIO(data), config=TIGHT), torch.load(io.BytesIO(data)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_busy_stream_does_not_spoil_a_small_ring(device, path, dtype):
    with busy_stream(device):
        loaded = shardload.load(path, device, dtype=dtype, config=TIGHT)
        assert_on(device, loaded, cast(weights(), dtype))


def test_a_load_has_landed_for_every_stream_when_it_returns(device, path):
    with busy_stream(device):
        loaded = shardload.load(path, device)
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            assert_on(device, loaded, weights())


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_a_stream_does_not_write_to_memory_that_the_caller_still_reads(device, path, dtype):
    """Each tensor is dropped while its copy is still queued, and its memory is then reused."""
    with busy_stream(device):
        tensors = shardload.stream(path, device=device, dtype=dtype, config=TIGHT)
        copies = {}
        for name, tensor in tensors:
            if device == "cuda":
                torch.cuda._sleep(50_000_000)
            copies[name] = tensor.clone()
        assert_on(device, copies, cast(weights(), dtype))


def test_all_batches_of_a_stream_pass_through_one_ring(device, tmp_path, monkeypatch):
    """And on a GPU they take no other host memory."""
    state = {f"t{n}": torch.full((100_000,), float(n)) for n in range(40)}
    torch.save(state, tmp_path / "x.pt")
    rings, staged, pooled = set(), {}, []
    take_buffer, take_pages = Ring.take, PagePool.take

    def from_ring(ring):
        rings.add(ring)
        tensor = (buffer := take_buffer(ring)).tensor
        staged[tensor.data_ptr()] = tensor
        return buffer

    monkeypatch.setattr(Ring, "take", from_ring)
    monkeypatch.setattr(PagePool, "take", lambda *given: pooled.append(1) or take_pages(*given))
    config = shardload.Config(staging_bytes=1 << 20, stream_bytes=2 << 20)
    tensors = shardload.stream(tmp_path / "x.pt", device=device, config=config)
    assert_on(device, {name: tensor.clone() for name, tensor in tensors}, state)
    assert len(rings) == 1
    assert 0 < sum(tensor.nbytes for tensor in staged.values()) <= config.staging_bytes
    if device == "cuda":
        assert all(tensor.is_pinned() for tensor in staged.values())
        assert not pooled


def test_a_host_tensor_may_be_dropped_while_its_upload_is_pending(device, tmp_path):
    state = {f"t{n}": torch.full((100_000,), float(n)) for n in range(40)}
    torch.save(state, tmp_path / "x.pt")
    with busy_stream(device):
        tensors = shardload.stream(tmp_path / "x.pt", config=shardload.Config(stream_bytes=2 << 20))
        copies = {name: t.to(device, non_blocking=True, copy=True) for name, t in tensors}
        assert_on(device, copies, state)


def test_a_stream_can_be_left_early(device, path):
    with shardload.stream(path, device=device, config=TIGHT) as tensors:
        name, tensor = next(tensors)
    assert_on(device, {name: tensor}, {name: weights()[name]})


def test_load_into_comes_after_the_writes_that_the_caller_has_queued(device, path):
    want = cast(weights(), torch.float16)
    state = {name: torch.empty_like(tensor, device=device) for name, tensor in want.items()}
    with busy_stream(device):
        for tensor in state.values():
            tensor.zero_()
        shardload.load_into(state, path, config=TIGHT)
    assert_on(device, state, want)


@pytest.mark.parametrize("is_meta", [False, True], ids=["plain", "meta"])
def test_load_into_a_model_and_its_optimizer(device, is_meta):
    saved, model = trained(), network("meta" if is_meta else device)
    adam = torch.optim.AdamW(model.parameters())
    shardload.load_into(model, io.BytesIO(save(saved)), optimizer=adam, device=device, config=TIGHT)
    assert_resumed(device, model, adam, saved)
    model(torch.ones(300, device=device)).sum().backward()
    adam.step()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_dcp_reader(device, tmp_path):
    dcp.save(weights(), checkpoint_id=tmp_path, no_dist=True)
    state = {name: torch.zeros_like(tensor, device=device) for name, tensor in weights().items()}
    dcp.load(state, storage_reader=shardload.dcp.Reader(tmp_path, config=TIGHT), no_dist=True)
    assert_on(device, state, weights())


def test_each_device_has_its_own_cached_copy(device, path):
    cache = shardload.TensorCache()
    first, host = (shardload.load(path, place, cache=cache) for place in (device, "cpu"))
    with busy_stream(device):
        second = shardload.load(path, device, cache=cache)
        assert_on(device, second, weights())
    assert first["w0"].data_ptr() == second["w0"].data_ptr()
    assert (first["w0"].data_ptr() == host["w0"].data_ptr()) == (device == "cpu")


def test_a_device_without_an_index_is_the_current_one(device, path):
    module = torch.get_device_module(device)
    module.set_device(module.device_count() - 1)
    try:
        assert_on(device, shardload.load(path, device), weights())
        assert_on(device, shardload.load_shard(path, device=device), weights())
        assert_on(device, dict(shardload.stream(path, device=device)), weights())
    finally:
        module.set_device(0)


def test_a_flipped_bit_is_refused(device):
    data = flip(save(weights()), raw(weights()["w3"][100]))
    with pytest.raises(shardload.CorruptCheckpointError, match="w3"):
        shardload.load(io.BytesIO(data), device, config=TIGHT)


def test_too_little_memory_is_known_before_reading(device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (-(1 << 40), 0))
    if device == "cpu":
        monkeypatch.setattr(container, "free_memory_bytes", lambda swap: 0)
    with pytest.raises(shardload.LimitError, match=rf"need 4\.0 MiB on {device}"):
        shardload.load_shard(io.BytesIO(save({"x": torch.ones(1 << 20)})), device=device)


@pytest.mark.parametrize("call", ["load", "stream", "load_into"])
def test_fp8_is_dequantized_on_the_device(device, tmp_path, call):
    saved, values = fp8.sample(torch.bfloat16)
    torch.save(saved, path := tmp_path / "x.pt")
    fp8.write_config(tmp_path, (16, 32), dtype="bfloat16")
    loaded = {name: torch.zeros_like(value, device=device) for name, value in values.items()}
    with busy_stream(device):
        if call == "load":
            loaded = shardload.load(path, device, dequantize=True, config=TIGHT)
        elif call == "stream":
            loaded = dict(shardload.stream(path, device=device, dequantize=True, config=TIGHT))
        else:
            shardload.load_into(loaded, path, dequantize=True, config=TIGHT)
        assert_on(device, loaded, values)


def test_an_atomic_load_fills_the_device_or_leaves_it(device, path):
    tensors = {name: torch.zeros_like(value, device=device) for name, value in weights().items()}
    before = {name: tensor.cpu().clone() for name, tensor in tensors.items()}
    damaged = io.BytesIO(flip(path.read_bytes(), raw(max(weights().values(), key=torch.numel))))
    with busy_stream(device):
        with pytest.raises(shardload.CorruptCheckpointError):
            shardload.load_into(tensors, damaged, atomic=True, config=TIGHT)
        assert_on(device, tensors, before)
        shardload.load_into(tensors, path, atomic=True, config=TIGHT)
        assert_on(device, tensors, weights())

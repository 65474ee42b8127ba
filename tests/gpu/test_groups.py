"""Each call on the ranks of a real group. Functions without `test_` run on every rank."""

import contextlib
import dataclasses
import types
from unittest import mock

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard

import shardload
import shardload.dcp
from shardload._distributed import group_channel, process_groups
from tests.support.cases import flip, save
from tests.support.compare import raw
from tests.support.late_copies import like_a_gpu, like_nccl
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
from tests.support.ranks import Ranks


class ImpatientRanks(Ranks):
    timeout_s = 60


def start(kind, device):
    """NCCL refuses two ranks on one GPU. Gloo for CUDA alone takes its path through our code."""
    if kind == "nccl":
        gpus = list(range(torch.cuda.device_count())) if device == "cuda" else None
        return ImpatientRanks(len(gpus), "nccl", gpus) if gpus else ImpatientRanks(1)
    size, backend = (3, "gloo") if kind == "gloo" else (2, f"{device}:gloo")
    return ImpatientRanks(size, backend, [0] * size if device == "cuda" else None)


@pytest.fixture(scope="module", params=["nccl", "gloo", "gloo-on-device"])
def on_ranks(request, device):
    """Calls `function(device, *arguments)` on every rank, and returns the results."""
    with contextlib.ExitStack() as stack:
        current = []

        def run(function, *arguments):
            if not current or current[0].is_broken:
                stack.close()
                current[:] = [stack.enter_context(start(request.param, device))]
            results = current[0].run(as_a_rank, request.param, function, device, *arguments)
            assert not current[0].is_broken, "a rank died"
            return results

        yield run


def as_a_rank(kind, function, device, *arguments):
    # A group of one rank would get no group channel, and one GPU would then never use NCCL.
    never_alone = types.SimpleNamespace(**vars(dist) | {"get_world_size": lambda group: 2})
    on_device = contextlib.nullcontext() if kind == "gloo" else like_nccl(device)
    with like_a_gpu(device), on_device, mock.patch.object(process_groups, "dist", never_alone):
        return function(device, *arguments)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    torch.save(weights(), folder / "x.pt")
    torch.save(trained(), folder / "trained.pt")
    (folder / "bad.pt").write_bytes(flip(save(weights()), raw(weights()["w3"][100])))
    return folder


def own_part(whole, dim=0):
    parts = whole.chunk(dist.get_world_size(), dim)
    return parts[dist.get_rank()]


def mesh_on(device):
    # `init_device_mesh` would put an NCCL group in the place of a gloo one.
    return DeviceMesh.from_group(dist.group.WORLD, device)


def assert_exchanged(report, path):
    """The ranks shared the read."""
    assert report.checksum == "verified"
    assert report.bytes_read < 1.2 * path.stat().st_size
    assert all(rank.exchange_s > 0 for rank in report.ranks) == (dist.get_world_size() > 1)


def trade(device):
    channel = process_groups.channel_for(None, device)
    assert isinstance(channel, group_channel.GroupChannel)
    assert channel.device.type == ("cpu" if dist.get_backend() == "gloo" else device)
    rank, size = channel.rank, channel.size

    def message(sender, receiver):
        seeded = torch.Generator().manual_seed(sender * size + receiver)
        nbytes = 1_000_001 * (sender + 1) + receiver
        return torch.randint(256, (nbytes,), dtype=torch.uint8, generator=seeded)

    going = [message(rank, peer) for peer in range(size)]
    coming = [message(peer, rank) for peer in range(size)]
    sizes = [numpy.array([len(part) for part in parts]) for parts in (going, coming)]
    send = torch.cat(going).to(channel.device)
    for _ in range(2):  # the first also connects, which takes longer than the stream is busy
        receive = torch.empty_like(torch.cat(coming), device=channel.device)
        with busy_stream(device):
            receive.zero_()
            channel.all_to_all(send, sizes[0], receive, sizes[1])
            assert torch.equal(receive.cpu(), torch.cat(coming))
    table = torch.stack([message(peer, 0)[:1_000_001] for peer in range(size)])
    own, rows = table[rank].to(channel.device), torch.empty_like(table, device=channel.device)
    for spread in (
        lambda: channel.all_gather_bytes(rows.view(-1)),
        lambda: channel.broadcast_bytes(list(rows), range(size), numpy.zeros(size)),
    ):
        with busy_stream(device):
            rows.zero_()[rank] = own
            spread()
            assert torch.equal(rows.cpu(), table)
    assert channel.all_gather(rank) == list(range(size))


def test_the_channel_trades_bytes_in_order_with_the_callers_stream(on_ranks):
    """Each rank also sends to itself, so the backend carries bytes even with one GPU."""
    on_ranks(trade)


def load_a_shard(device, path, split, dtype):
    want = cast(weights(), dtype)
    with busy_stream(device):
        shard = shardload.load_shard(path, device=device, split=split, dtype=dtype, config=TIGHT)
        cut = own_part if split == "rows" else lambda whole: whole
        assert_on(device, shard, {name: cut(want[name]) for name in shard})
    if split == "replicate":
        assert_exchanged(shard.report, path)
    return list(shard)


@pytest.mark.parametrize("dtype", [None, torch.float16], ids=str)
@pytest.mark.parametrize("split", ["records", "ordered", "rows", "replicate"])
def test_load_shard(on_ranks, folder, split, dtype):
    names = on_ranks(load_a_shard, folder / "x.pt", split, dtype)
    copies = len(names) if split in ("rows", "replicate") else 1
    assert sorted(name for own in names for name in own) == sorted([*weights()] * copies)


def stream_together(device, path, stream_bytes):
    config = dataclasses.replace(TIGHT, stream_bytes=stream_bytes)
    tensors = shardload.stream(path, device=device, group=dist.group.WORLD, config=config)
    with busy_stream(device):  # not the one on which the first tensors were allocated
        got = {name: tensor.clone() for name, tensor in tensors}
        assert_on(device, got, weights())
    assert_exchanged(tensors.report, path)
    return list(got)


@pytest.mark.parametrize("stream_bytes", ["1KiB", "1MiB"])
def test_stream(on_ranks, folder, stream_bytes):
    """In a batch of one small tensor, the rank that reads it receives nothing."""
    orders = on_ranks(stream_together, folder / "x.pt", stream_bytes)
    assert orders == [orders[0]] * len(orders)


def resume_ddp(device, path):
    model = torch.nn.parallel.DistributedDataParallel(network(device))
    adam = torch.optim.AdamW(model.parameters())
    restored = shardload.load_into(model, path, optimizer=adam, config=TIGHT)
    assert_resumed(device, model.module, adam, torch.load(path))
    assert_exchanged(restored.report, path)


def test_load_into_ddp(on_ranks, folder):
    on_ranks(resume_ddp, folder / "trained.pt")


def resume_fsdp(device, path, is_meta):
    model, saved = network("meta" if is_meta else device), torch.load(path)
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh_on(device))
    adam = torch.optim.AdamW(model.parameters())
    shardload.load_into(model, path, optimizer=adam, config=TIGHT)
    assert_resumed(device, model, adam, saved, own_part)
    # FSDP computes with its own padded copy of each shard. Gloo on a GPU cannot be relied on here.
    if device == "cpu" or dist.get_backend() == "nccl":
        (whole := network(device)).load_state_dict(saved["model"])
        batch = torch.ones(2, 300, device=device)
        torch.testing.assert_close(model(batch), whole(batch))


@pytest.mark.parametrize("is_meta", [False, True], ids=["plain", "meta"])
def test_load_into_fsdp2(on_ranks, folder, is_meta):
    on_ranks(resume_fsdp, folder / "trained.pt", is_meta)


def fill_columns(device, path, call):
    """As tensor parallelism cuts them: no rank's part is contiguous in the file."""
    mesh, want = mesh_on(device), {n: t for n, t in weights().items() if n.startswith("w")}
    state = {
        name: DTensor.from_local(
            torch.zeros(own_part(whole, 1).shape, device=device),
            mesh,
            [Shard(1)],
            shape=whole.shape,
            stride=whole.stride(),
        )
        for name, whole in want.items()
    }
    with busy_stream(device):
        if call == "load_into":
            report = shardload.load_into(state, path, include="w*", config=TIGHT).report
        else:
            dcp.load(state, storage_reader=(reader := shardload.dcp.Reader(path, config=TIGHT)))
            report = reader.report
    got = {name: tensor.to_local() for name, tensor in state.items()}
    assert_on(device, got, {name: own_part(whole, 1) for name, whole in want.items()})
    assert_exchanged(report, path)


@pytest.mark.parametrize("call", ["load_into", "dcp.load"])
def test_columns(on_ranks, folder, call):
    on_ranks(fill_columns, folder / "x.pt", call)


def fill_the_host(device, path):
    shard = shardload.load_shard(path, device="cpu", split="replicate", config=TIGHT)
    assert_on("cpu", shard, weights())


def test_a_group_on_the_device_can_fill_host_memory(on_ranks, folder):
    on_ranks(fill_the_host, folder / "x.pt")


def load_twice(device, path):
    keywords = {"device": device, "split": "replicate", "cache": shardload.TensorCache()}
    first, second = (shardload.load_shard(path, **keywords) for _ in range(2))
    assert_on(device, second, weights())
    assert first["w0"].data_ptr() == second["w0"].data_ptr()


def test_the_cache(on_ranks, folder):
    on_ranks(load_twice, folder / "x.pt")


def fail(device, path, step):
    is_last = dist.get_rank() == dist.get_world_size() - 1
    failing = mock.patch(f"shardload.{step}", side_effect=RuntimeError("no luck"))
    try:
        with failing if step and is_last else contextlib.nullcontext():
            shardload.load_shard(path, device=device, split="replicate", config=TIGHT)
    except Exception as error:
        return repr(error)
    return "it loaded"


def add_up(device):
    dist.all_reduce(one := torch.ones(1, device=device))
    assert one.item() == dist.get_world_size()


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("x.pt", "_memory.allocator.allocate"),
        ("x.pt", "_read.reader.ChunkReader.run"),
        ("x.pt", "_memory.destinations.Destinations.place"),
        ("bad.pt", None),
    ],
)
def test_the_group_works_after_a_load_that_failed_on_one_rank(on_ranks, folder, name, step):
    for error in on_ranks(fail, folder / name, step):
        assert "no luck" in error if step else error.startswith("CorruptCheckpointError")
    on_ranks(add_up)
    on_ranks(load_a_shard, folder / "x.pt", "replicate", None)


def save_sharded(device, folder):
    model = network(device)
    model.load_state_dict(trained()["model"])
    fully_shard(model, mesh=DeviceMesh(device, list(range(dist.get_world_size()))))
    state = {"model": model.state_dict(), "plain": weights()["w0"].to(device)}
    config = dataclasses.replace(TIGHT, chunk_bytes="100KiB")
    shardload.save(state, folder / "now.pt", config=config)
    future = shardload.async_save(state, folder / "later.pt", config=config)
    for tensor in *state["model"].values(), state["plain"]:
        tensor.zero_()
    dist.all_reduce(torch.ones(1, device=device))
    future.result()


def test_saves(on_ranks, tmp_path):
    on_ranks(save_sharded, tmp_path)
    for name in "now.pt", "later.pt":
        saved = torch.load(tmp_path / name)
        assert_on("cpu", saved["model"], trained()["model"])
        assert saved["plain"].cpu().equal(weights()["w0"])

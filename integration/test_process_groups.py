"""`load_into` and `load_shard` on real processes."""

import os
import random
import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import shardload
from shardload import Config
from tests.support.bucket import patient
from tests.support.cases import flip, save
from tests.support.compare import assert_same, raw
from tests.support.trees import random_checkpoint, tensors_in


def net(seed, device="cpu"):
    torch.manual_seed(seed)
    with torch.device(device):  # sizes that divide unevenly, and one that leaves shards empty
        return nn.Sequential(
            nn.Linear(701, 1204), nn.Tanh(), nn.Linear(1204, 355), nn.Linear(355, 1)
        )


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-3, foreach=False)


def step(model, optimizer, number):
    optimizer.zero_grad()
    batch = torch.randn(8, 701, generator=torch.Generator().manual_seed(number))
    model(batch).square().mean().backward()
    optimizer.step()


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def parallel(model, style):
    size = dist.get_world_size()
    if style == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if style in ("fsdp", "tp"):
        outer = inner = init_device_mesh("cpu", (size,))
    else:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
        outer, inner = mesh if style == "hsdp" else mesh["outer"], mesh["inner"]
    if "tp" in style:
        parallelize_module(model, inner, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if style != "tp":
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=outer)
    return model


def resume_and_step(where, style, device, config=None):
    model = parallel(net(9, device), style)
    optimizer = adamw(model)
    restored = shardload.load_into(model, **where, optimizer=optimizer, device="cpu", config=config)
    step(model, optimizer, restored.extra["step"])
    return [whole(p) for p in model.parameters()], restored.report


def unbroken_run(bucket=None):
    model = net(0)
    optimizer = adamw(model)
    for number in range(3):
        if number == 2 and bucket:
            bucket.put(
                "x.pt",
                {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 2},
            )
        step(model, optimizer, number)
    return [p.detach() for p in model.parameters()]


def assert_resumed(results, expected):
    for parameters, report in results:
        torch.testing.assert_close(parameters, expected, rtol=0, atol=2e-6)
        assert report.checksum == "verified"


@pytest.mark.parametrize(
    ("size", "style", "device"),
    [
        (4, "fsdp+tp", "cpu"),
        (4, "fsdp+tp", "meta"),
        (4, "hsdp", "meta"),
        (3, "fsdp", "cpu"),
        (3, "fsdp", "meta"),
        (2, "fsdp", "cpu"),
        (2, "ddp", "cpu"),
        (2, "tp", "cpu"),
        (2, "tp", "meta"),
    ],
)
def test_the_next_step_matches_an_unbroken_run(size, style, device, ranks, bucket):
    expected = unbroken_run(bucket)
    config = patient(staging_bytes="4MiB")  # several rounds
    assert_resumed(
        ranks(size).run(resume_and_step, bucket.at("x.pt"), style, device, config), expected
    )
    assert bucket.take_counts()["bytes"] <= 1.05 * (bucket.folder / "x.pt").stat().st_size


@pytest.mark.parametrize("style", ["ddp", "tp"])
def test_faults_are_repaired_across_the_exchange(style, ranks, bucket):
    expected = unbroken_run(bucket)
    bucket.faults = dict.fromkeys(["error", "cut", "flip"], 0.07)
    results = ranks(2).run(
        resume_and_step, bucket.at("x.pt"), style, "cpu", Config(chunk_bytes="256KiB")
    )
    assert_resumed(results, expected)
    assert results[0][1].retries > 0


def test_one_ranks_error_is_raised_on_all(ranks, bucket):
    good = save(net(0).state_dict())
    bucket.put("good.pt", good)
    bucket.put("bad.pt", flip(good, raw(net(0)[2].weight[-1, -4:])))

    def attempt(name, trouble=None):
        model, where = net(1), bucket_at(name)
        if dist.get_rank() == 1 and trouble == "shape":
            model[3] = nn.Linear(355, 2)
        if dist.get_rank() == 1 and trouble == "uri":
            where = bucket_at("bad.pt")
        if dist.get_rank() == 1 and trouble == "endpoint":
            where["storage_options"] = {**where["storage_options"], "no_such_option": 1}
        if dist.get_rank() == 1 and trouble == "hook":
            model.register_load_state_dict_post_hook(lambda *_: 1 / 0)
        return shardload.load_into(model, **where).report.checksum

    bucket_at = {name: bucket.at(name) for name in ("good.pt", "bad.pt", "absent.pt")}.get
    for arguments, error in [
        (["absent.pt"], FileNotFoundError),
        (["bad.pt"], shardload.CorruptCheckpointError),
        (["good.pt", "shape"], shardload.MismatchError),
        (["good.pt", "uri"], shardload.MismatchError),
        (["good.pt", "endpoint"], shardload.ShardloadError),
        (["good.pt", "hook"], ZeroDivisionError),
    ]:
        first, second = ranks(2).outcomes(attempt, *arguments)
        assert (type(first), type(second), str(first)) == (error, error, str(second))
    assert ranks(2).run(attempt, "good.pt") == ["verified"] * 2


def test_a_read_that_fails_on_one_rank_stops_all(ranks, bucket):
    def attempt(where):
        from unittest import mock

        from shardload._read.reader import ChunkReader

        failing = mock.patch.object(ChunkReader, "run", side_effect=OSError("the disk is gone"))
        with failing if dist.get_rank() == 1 else mock.patch.dict({}):
            shardload.load_into(net(1), **where)

    bucket.put("x.pt", net(0).state_dict())
    assert list(map(str, ranks(2).outcomes(attempt, bucket.at("x.pt")))) == ["the disk is gone"] * 2


def test_partial_placements_are_refused(ranks, bucket):
    def attempt(where):
        partial = DTensor.from_local(torch.zeros(4), init_device_mesh("cpu", (2,)), [Partial()])
        shardload.load_into({"w": partial}, **where)

    bucket.put("x.pt", {"w": torch.ones(4)})
    for outcome in ranks(2).outcomes(attempt, bucket.at("x.pt")):
        assert isinstance(outcome, shardload.MismatchError)
        assert "Partial" in str(outcome)


@pytest.mark.hub
@pytest.mark.parametrize("source", ["torch", "safetensors"])
def test_gpt2_on_meta_gives_the_logits_of_from_pretrained(
    source, ranks, bucket, gpt2_file, gpt2_folder
):
    from transformers import GPT2LMHeadModel

    tokens = torch.arange(16).view(1, -1) * 997

    def logits(where):
        from transformers import GPT2Config, GPT2LMHeadModel

        with torch.device("meta"):
            model = GPT2LMHeadModel(GPT2Config.from_pretrained(gpt2_folder))
        mesh = init_device_mesh("cpu", (2,))
        for module in (*model.transformer.h, model):
            fully_shard(module, mesh=mesh)
        # The Hub's file is the bare transformer, with each layer's causal mask.
        hub = {"add_prefix": "transformer.", "exclude": "h.*.attn.bias"}
        shardload.load_into(model, **where, **(hub if source == "safetensors" else {}))
        assert model.lm_head.weight is model.transformer.wte.weight
        with torch.no_grad():
            return model.eval()(tokens).logits

    (bucket.folder / "gpt2").symlink_to(gpt2_file if source == "torch" else gpt2_folder)
    name = "gpt2" if source == "torch" else "gpt2/model.safetensors"
    expected = GPT2LMHeadModel.from_pretrained(gpt2_folder)(tokens).logits.detach()
    for found in ranks(2).run(logits, bucket.at(name)):
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)


def test_a_dead_rank_is_an_error_on_the_others(ranks, bucket):
    def attempt(where):
        def die(*_):
            os._exit(1)

        shardload.load_into(net(1), **where, progress=die)

    bucket.put("x.pt", net(0).state_dict())
    dead, alive = ranks(2).outcomes(attempt, bucket.at("x.pt"))
    assert (dead, type(alive)) == (None, shardload.WorldError)


def test_a_distributed_checkpoint_of_three_ranks_loads_on_two(ranks, bucket):
    def train_and_save(folder):
        model = parallel(net(0), "fsdp")
        optimizer = adamw(model)
        for number in range(2):
            step(model, optimizer, number)
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments, "step": 2}, checkpoint_id=folder)
        return {name: whole(tensor) for name, tensor in weights.items()}

    saved = ranks(3).run(train_and_save, bucket.folder / "dcp")[0]
    assert_same(shardload.load(**bucket.at("dcp"), include="model")["model"], saved)
    for style in ("fsdp", "tp"):
        assert_resumed(
            ranks(2).run(resume_and_step, bucket.at("dcp"), style, "meta"), unbroken_run()
        )


@pytest.mark.parametrize("split", ["records", "ordered", "rows", "replicate"])
def test_load_shard(split, ranks, bucket):
    def load(where, config):
        shard = shardload.load_shard(**where, split=split, config=config, device="cpu")
        return {name: raw(tensor) for name, tensor in shard.items()}, shard.report.bytes_read

    for seed in range(20):
        data, expected = random_checkpoint(seed, scale=30)
        bucket.put("x.pt", data)
        config = Config(staging_bytes=random.Random(seed).choice([16384, 1 << 20]))
        shards, counts = zip(*ranks(3).run(load, bucket.at("x.pt", "file"), config), strict=True)
        is_deflated = data[8] == 8  # each rank inflates for itself
        assert counts[0] <= len(data) * (3 if is_deflated else 1) + 4096
        for name, tensor in tensors_in(expected):
            held = [shard[name] for shard in shards if name in shard]
            if split == "rows" and tensor.dim():
                assert b"".join(held) == raw(tensor)
            else:
                assert held == [raw(tensor)] * (3 if split in ("rows", "replicate") else 1)


def test_a_stream_over_a_group_with_the_consumers_own_collectives(ranks, bucket):
    def consume(where):
        sums = {}
        config = patient(stream_bytes="1MiB")
        with shardload.stream(**where, group=dist.group.WORLD, config=config) as tensors:
            for name, tensor in tensors:
                dist.all_reduce(tensor)
                sums[name] = tensor.unique().tolist()
        return sums, tensors.report.checksum

    size = bucket.put("x.pt", {f"t{n}": torch.full((30_000,), n) for n in range(40)}).stat().st_size
    expected = {f"t{n}": [3 * n] for n in range(40)}, "verified"
    assert ranks(3).run(consume, bucket.at("x.pt", "http")) == [expected] * 3
    assert bucket.take_counts()["bytes"] <= 1.02 * size


def test_an_interrupted_rank_that_lives_on_tells_the_others(ranks, bucket):
    def attempt(where):
        def ctrl_c(done, total):
            if done < total:
                signal.signal(signal.SIGINT, signal.default_int_handler)
                signal.raise_signal(signal.SIGINT)

        try:
            config = Config(chunk_bytes="256KiB", concurrency=1)
            shardload.load_shard(**where, split="replicate", progress=ctrl_c, config=config)
        except KeyboardInterrupt:
            return "interrupted"
        return "loaded"

    bucket.put("x.pt", net(0).state_dict())
    bucket.latency_s = 0.05
    first, *others = ranks(3).outcomes(attempt, bucket.at("x.pt", "http"))
    assert first == "interrupted"
    for other in others:
        assert isinstance(other, shardload.WorldError)
        assert "rank 0 was interrupted" in str(other)
    assert ranks(3).run(lambda: dist.all_reduce(one := torch.ones(1)) or one.item()) == [3] * 3


def test_a_subgroup_loads_on_its_own(ranks, bucket):
    def load(where):
        group = dist.new_group([1, 2])
        if dist.get_rank() == 0:
            return None
        shard = shardload.load_shard(**where, group=group, split="replicate")
        return shard.rank, shard.world_size, shard["w"].sum().item(), shard.extra

    bucket.put("x.pt", {"w": torch.ones(1 << 20), "step": 1})
    expected = [None, *((rank, 2, 1 << 20, {"step": 1}) for rank in range(2))]
    assert ranks(3).run(load, bucket.at("x.pt")) == expected


def test_dtensors_in_any_placement_from_any_view(ranks, bucket):
    def load(where, shapes, seed):
        rng, mesh = random.Random(seed), init_device_mesh("cpu", (2, 2))
        tensors, placements = {}, {}
        for name, shape in shapes.items():
            choices = [Replicate(), *(Shard(dim) for dim in range(len(shape)))]
            placements[name] = [rng.choice(choices), rng.choice(choices)]
            if name == "even":
                placements[name] = [_StridedShard(0, split_factor=3), Shard(1)]
            tensors[name] = distribute_tensor(
                torch.zeros(shape), mesh, placements[name], src_data_rank=None
            )
        shardload.load_into(tensors, **where, config=Config(staging_bytes=8192))
        for name, saved in torch.load(where["uri"]).items():
            expected = distribute_tensor(saved.float(), mesh, placements[name], src_data_rank=None)
            assert torch.equal(tensors[name].to_local(), expected.to_local()), placements[name]

    base = torch.randn(13, 17, 9, dtype=torch.float64)
    saved = {"a": base, "b": base.permute(2, 0, 1)[1:, ::2], "c": base[3].t(), "d": base[0, 0, :1]}
    saved |= {"even": torch.randn(12, 6).half(), "scalar": torch.tensor(3.0)}
    bucket.put("x.pt", saved)
    for seed in range(8):
        ranks(4).run(load, bucket.at("x.pt", "file"), {n: t.shape for n, t in saved.items()}, seed)

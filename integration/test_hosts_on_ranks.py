"""`dcp.load` and Lightning's DDP through our plugins, on real ranks that read from S3."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils._pytree import tree_map_only

import shardload
from shardload.dcp import Reader
from tests.support import samples
from tests.support.bucket import patient
from tests.support.compare import assert_same
from tests.support.dcp_planners import OneBuffer, failure_of


def training_state(steps, mesh=None):
    """FSDP2 with AdamW, a tensor that is sharded by columns, a replicated one and plain values."""
    torch.manual_seed(steps)
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    model = fully_shard(nn.Sequential(nn.Linear(1000, 1001), nn.Linear(1001, 1)), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 / steps)
    for _ in range(steps):
        model(torch.randn(2, 1000)).square().mean().backward()
        optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    return {
        "model": weights,
        "optimizer": moments,
        "columns": distribute_tensor(torch.randn(500, 1000), mesh, [Shard(1)]),
        "replicated": torch.randn(1000, 1000),
        "progress": {"step": steps, "name": f"run {steps}", "seen": [steps, (1.5, None)]},
    }


def local(state):
    return tree_map_only(DTensor, lambda tensor: tensor.to_local().detach(), state)


def save_on_two_ranks(folder):
    pair = dist.new_group([0, 1])
    if dist.get_rank() < 2:
        state = training_state(2, DeviceMesh.from_group(pair, "cpu"))
        dcp.save(state, checkpoint_id=folder, process_group=pair)
    dist.barrier()


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_saved_on_two_ranks_and_loaded_on_three(ranks, bucket):
    def load(where, folder):
        got, want, reader = training_state(1), training_state(1), Reader(**where, config=patient())
        dcp.load(got, storage_reader=reader)
        dcp.load(want, storage_reader=dcp.FileSystemReader(folder))
        assert_same(local(got), local(want))
        return got["progress"]["step"], reader.report.checksum, len(reader.report.ranks)

    def fail(where):
        return failure_of(training_state(1), Reader(**where))

    folder = bucket.folder / "step-2"
    ranks(3).run(save_on_two_ranks, folder)
    assert sorted(path.name for path in folder.glob("*.distcp")) == ["__0_0.distcp", "__1_0.distcp"]
    assert ranks(3).run(load, bucket.at("step-2"), folder) == [(2, "verified", 3)] * 3
    assert bucket.take_counts()["bytes"] <= 1.05 * size_of(folder)

    bucket.flip_at_rest("step-2/__1_0.distcp", (folder / "__1_0.distcp").stat().st_size - 500_000)
    for error in ranks(3).outcomes(fail, bucket.at("step-2")):
        assert type(error) is shardload.CorruptCheckpointError
        assert "__1_0.distcp" in str(error) and error.tensors


@pytest.mark.parametrize("kind", ["torch", "safetensors-shards"])
@pytest.mark.parametrize("is_custom", [False, True])
def test_a_plain_checkpoint_is_resharded_and_read_once(kind, is_custom, ranks, bucket):
    def weights():
        seeded = torch.Generator().manual_seed(0)
        return {f"w{index}": torch.randn(700, 1000, generator=seeded) for index in range(6)}

    def load(where):
        mesh, saved = init_device_mesh("cpu", (3,)), weights()
        want = {k: distribute_tensor(saved[k], mesh, [Shard(i % 2)]) for i, k in enumerate(saved)}
        state = {name: torch.zeros_like(tensor) for name, tensor in want.items()}
        reader = Reader(**where, config=patient(stream_bytes=2 << 20))
        dcp.load(state, storage_reader=reader, planner=OneBuffer() if is_custom else None)
        assert_same(local(state), {k: -v if is_custom else v for k, v in local(want).items()})

    path = samples.write(kind, bucket.folder / "saved", weights())
    ranks(3).run(load, bucket.at(path.relative_to(bucket.folder)))
    assert bucket.take_counts()["bytes"] <= 1.1 * size_of(bucket.folder / "saved")


def test_only_the_ranks_that_load_take_part(ranks, bucket):
    def load(where):
        pair, counts = dist.new_group([1, 2]), []
        if dist.get_rank() == 0:
            assert list(Reader(**where).read_metadata().state_dict_metadata) == ["w"]
        calls = [({}, {"no_dist": True})]
        if dist.get_rank():
            calls = [(ours, {"process_group": pair}) for ours in ({"group": pair}, {})]
        for ours, theirs in calls:
            state, reader = {"w": torch.zeros(4)}, Reader(**where, **ours)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                dcp.load(state, storage_reader=reader, **theirs)
            assert state["w"].all()
            is_warned = any("each rank reads for itself" in str(w.message) for w in caught)
            counts.append((len(reader.report.ranks), is_warned))
        return counts

    bucket.put("w.pt", {"w": torch.ones(4)})
    in_the_pair = [(2, False), (1, True)]
    assert ranks(3).run(load, bucket.at("w.pt")) == [[(1, False)], in_the_pair, in_the_pair]


def test_one_ranks_planner_error_is_raised_on_all(ranks, bucket):
    def load(where):
        planner = OneBuffer(lambda: 1 / (dist.get_rank() - 1))
        return type(failure_of({"w": torch.zeros(4)}, Reader(**where), planner=planner))

    bucket.put("w.pt", {"w": torch.ones(4)})
    assert ranks(3).run(load, bucket.at("w.pt")) == [ZeroDivisionError] * 3


def test_lightning_resumes_under_ddp_and_reads_once(ranks, bucket):
    """On two ranks: among more, DDP's first step sums gradients in another order than the rest."""

    def train(*arguments):
        from tests.support import lightning_runs

        return lightning_runs.fit(*arguments)

    def load_one_each(options):
        from shardload.lightning import CheckpointIO

        return CheckpointIO(storage_options=options).load_checkpoint(
            f"s3://bucket/{dist.get_rank()}.ckpt"
        )

    options = bucket.storage_options("s3")
    whole = ranks(2).run(train, bucket.folder, options)
    bucket.take_counts()
    resumed = ranks(2).run(train, None, options, "s3://bucket/epoch=1.ckpt")
    for before, after in zip(whole, resumed, strict=True):
        assert len(after.losses) == 8 and after.losses == before.losses[8:]
        assert (after.report.checksum, len(after.report.ranks)) == ("verified", 2)
    assert whole[0].losses != whole[1].losses
    assert bucket.take_counts()["bytes"] <= 1.05 * (bucket.folder / "epoch=1.ckpt").stat().st_size

    for rank in range(2):
        bucket.put(f"{rank}.ckpt", {"rank": rank})
    assert ranks(2).run(load_one_each, options) == [{"rank": rank} for rank in range(2)]

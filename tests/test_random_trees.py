"""Seeded random objects come out as torch.load gives them, however the work is divided."""

import io
import random

import pytest
import torch

import shardload
from shardload._api.options import make_job
from shardload._engine.allocation import Allocation
from shardload._engine.coordinator import Coordinator
from shardload._engine.passes import Pass
from shardload._planning.splits import shares_of
from shardload._rebuild.builder import Builder
from shardload._rebuild.resolver import Resolver
from shardload._storage.source import Source
from shardload._types.work import NodeInfo
from tests.support.compare import assert_same, raw
from tests.support.trees import random_checkpoint, tensors_in


def random_config(rng):
    return shardload.Config(
        chunk_bytes=rng.choice([None, 16, 100, 1000]),
        staging_bytes=rng.choice([1024, 1 << 20]),
        gap_bytes=rng.choice([0, 8192]),
        concurrency=rng.choice([1, 3]),
    )


@pytest.mark.parametrize("seed", range(200))
def test_one_process(seed):
    data, expected = random_checkpoint(seed)
    config = random_config(random.Random(seed))
    assert_same(shardload.load(io.BytesIO(data), config=config), expected)


def load_rank_by_rank(path, split, world_size, config):
    """What Ray workers do, in turn. Returns each rank's tensors, and the report."""
    job = make_job(path, storage_options=None, byteorder=None, weights_only=True, config=config)
    selected = job.select(manifest := job.read_manifest())
    shares = shares_of(selected, split, world_size)
    demands, nodes = [share.demand for share in shares], [NodeInfo("node", 2)] * world_size
    coordinator = Coordinator(job, manifest, demands, (), nodes, exchanges=False)
    shards = []
    for rank, share in enumerate(shares):
        allocation = Allocation(
            "", share.demand, [torch.device("cpu")] * len(share.demand.targets), None
        )
        work = Pass(
            Source(job.location, config),
            allocation.destinations,
            coordinator.parts[rank],
            checksum=True,
        )
        for read in work.part.reads:
            work.submit(read)
        work.pump(60)
        coordinator.accept(rank, work.finish("cpu"))
        work.close()
        builder = Builder(Resolver("", True), share.slots, allocation.targets, "cpu")
        shards.append({info.name: builder.build(info.node) for info in share.tensors})
    assert not coordinator.plan_repairs()
    return shards, coordinator.report(())


@pytest.mark.parametrize("split", ["records", "ordered", "rows", "replicate"])
@pytest.mark.parametrize("seed", range(60))
def test_many_ranks(seed, split, tmp_path):
    rng, path = random.Random(seed), tmp_path / "file.pt"
    data, expected = random_checkpoint(1000 + seed)
    path.write_bytes(data)
    world_size, tensors = rng.randint(2, 7), dict(tensors_in(expected))
    shards, report = load_rank_by_rank(path, split, world_size, random_config(rng))
    assert report.checksum == "verified" or data[:2] != b"PK" or not report.bytes_read
    if split in ("records", "ordered"):
        assert sorted(name for shard in shards for name in shard) == sorted(tensors)
        merged = {name: tensor for shard in shards for name, tensor in shard.items()}
        assert_same({name: merged[name] for name in tensors}, tensors)
    for rank, shard in enumerate(shards):
        if split == "replicate":
            assert_same(shard, tensors)
        for name, whole in tensors.items() if split == "rows" else ():
            step = -(-len(whole) // world_size) if whole.dim() else 0
            rows = whole[rank * step : (rank + 1) * step] if whole.dim() else whole
            assert (shard[name].shape, raw(shard[name])) == (rows.shape, raw(rows))


@pytest.mark.parametrize("seed", range(60))
def test_casting_and_filtering(seed):
    rng = random.Random(seed)
    data, expected = random_checkpoint(2000 + seed)
    tensors = dict(tensors_in(expected))
    dropped = [name for name in tensors if rng.random() < 0.3]
    loaded = shardload.load(
        io.BytesIO(data), exclude=dropped, dtype=torch.float64, config=random_config(rng)
    )
    found = dict(tensors_in(loaded))
    assert found.keys() == tensors.keys() - set(dropped)
    for name, tensor in found.items():
        if tensors[name].is_floating_point():
            torch.testing.assert_close(
                tensor, tensors[name].double(), rtol=0, atol=0, equal_nan=True
            )
        else:
            assert raw(tensor) == raw(tensors[name])

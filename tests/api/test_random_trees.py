"""Seeded random objects come out as torch.load gives them, however the work is divided."""

import io
import random

import pytest
import torch

import shardload
from tests.support.compare import assert_same, raw
from tests.support.simulated import run_ranks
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


@pytest.mark.parametrize("split", ["records", "ordered", "rows", "replicate"])
@pytest.mark.parametrize("seed", range(30))
def test_many_ranks(seed, split, tmp_path):
    rng, path = random.Random(seed), tmp_path / "file.pt"
    data, expected = random_checkpoint(1000 + seed)
    path.write_bytes(data)
    world_size, tensors = rng.randint(2, 7), dict(tensors_in(expected))
    config = random_config(rng)
    found = run_ranks(
        world_size,
        lambda group: shardload.load_shard(path, group=group, split=split, config=config),
    )
    shards, report = list(map(dict, found)), found[0].report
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

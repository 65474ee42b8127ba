"""The GPU's path on the CPU: the ring, batching, and copies that finish late."""

import io
import random

import pytest
import torch

import shardload
from shardload._memory import destinations, queues, ring
from tests.support.cases import save
from tests.support.compare import assert_same
from tests.support.late_copies import LateFence, LateQueue
from tests.support.trees import random_checkpoint


@pytest.fixture
def staged(monkeypatch):
    monkeypatch.setattr(queues, "queue_for", LateQueue)
    monkeypatch.setattr(LateQueue, "submitted", 0)


@pytest.mark.parametrize("seed", range(60))
def test_late_copies_give_the_same_tensors(seed, staged):
    data, expected = random_checkpoint(seed, scale=20)
    staging = random.Random(seed).choice([1024, 8192, 1 << 20])
    config = shardload.Config(staging_bytes=staging, concurrency=4, chunk_bytes=5000)
    assert_same(shardload.load(io.BytesIO(data), config=config), expected)


def test_a_buffer_reused_too_early_would_be_noticed(staged, monkeypatch):
    monkeypatch.setattr(LateFence, "query", lambda self: True)
    values = torch.arange(100_000)
    loaded = shardload.load(io.BytesIO(save(values)), config=shardload.Config(staging_bytes=4096))
    assert not torch.equal(loaded, values)


def test_small_records_share_one_copy(staged):
    saved = [torch.full((8,), n) for n in range(1000)]
    assert_same(shardload.load(io.BytesIO(save(saved))), saved)
    assert LateQueue.submitted == 1


@pytest.mark.parametrize("options", [{}, {"dtype": torch.float16}])
def test_host_memory_is_bounded_by_the_ring(options, staged, monkeypatch):
    sizes, make = [], ring.Buffer.of_size

    def counted(nbytes, *how):
        sizes.append(nbytes)
        return make(nbytes, *how)

    monkeypatch.setattr(ring.Buffer, "of_size", counted)
    config = shardload.Config(staging_bytes="1MiB", concurrency=16, chunk_bytes="1MiB")
    assert shardload.load(io.BytesIO(save(torch.ones(8 << 20))), config=config, **options).all()
    assert 0 < sum(sizes) <= 1 << 20


def test_small_records_take_huge_pages_only_from_a_disk(bucket, monkeypatch):
    taken, real = [], ring.huge_pages
    monkeypatch.setattr(ring, "huge_pages", lambda n: taken.append(n) or real(n))
    monkeypatch.setattr(ring, "is_worth_one", lambda _: True)
    path = bucket.put("small.pt", saved := [torch.rand(1000) for _ in range(300)])
    assert_same(shardload.load(**bucket.at("small.pt")), saved)
    assert not taken
    assert_same(shardload.load(path), saved)
    assert taken


def test_the_cpu_needs_no_copy(monkeypatch):
    monkeypatch.setattr(ring.Ring, "take", None)
    monkeypatch.setattr(destinations.Destinations, "place", None)
    saved = [torch.randn(100_000), torch.randn(50_000)]
    assert_same(shardload.load(io.BytesIO(save(saved))), saved)

"""Our own path between ranks: its calls, its CRCs, and its fallback to the group's store."""

import itertools
import random

import numpy
import pytest
import torch

import shardload
from shardload import Config
from shardload._distributed import links
from shardload._distributed.process_groups import channel_for
from tests.support.simulated import outcomes_of_ranks, run_ranks

SAVED = {f"t{n}": torch.arange(3000.0).view(60, 50) + n for n in range(4)}


@pytest.fixture
def path(tmp_path):
    torch.save(SAVED, tmp_path / "x.pt")
    return tmp_path / "x.pt"


@pytest.fixture(params=["sockets", "store"])
def either_path(request, monkeypatch):
    def blocked(*_):
        raise ConnectionRefusedError

    if request.param == "store":
        monkeypatch.setattr(links.SocketLinks, "open", blocked)
        monkeypatch.setattr(links, "_LARGEST_VALUE", 1000)


def replicate(path, group):
    config = Config(staging_bytes="64KiB")
    return shardload.load_shard(path, group=group, split="replicate", config=config)


@pytest.mark.parametrize("size", [2, 3, 7, 12])
def test_each_call_gives_what_all_ranks_put_in(size, either_path):
    def calls(group):
        channel, rank = channel_for(group), group.rank()
        own, peers = numpy.array([rank, 1]), numpy.arange(2 * size) % size
        rows, senders = channel.route(1000 * rank + numpy.arange(2 * size), peers)
        assert rows.tolist() == [1000 * s + rank + n for s in range(size) for n in (0, size)]
        assert senders.tolist() == sorted([*range(size)] * 2)
        assert channel.sum(own).tolist() == [sum(range(size)), size]
        assert channel.maximum(own).tolist() == [size - 1, 1]
        assert channel.xor(own).tolist() == [numpy.bitwise_xor.reduce(range(size)), size % 2]
        assert channel.gather(rank) == ([] if rank else [*range(size)])
        assert channel.all_gather(rank) == [*range(size)]
        for nbytes in range(950, 1001):  # some fill a value of the store exactly
            assert channel.broadcast(bytes([rank + 1]) * nbytes) == b"\1" * nbytes
        return channel.vote(busy=rank > 0, nbytes=2)

    assert run_ranks(size, calls) == [(size - 1, 2 * size)] * size


def test_a_load_works_after_one_that_failed(path, either_path):
    def load(group):
        with pytest.raises(shardload.MismatchError, match="absent"):
            shardload.load_shard(path, group=group, split="replicate", exclude=excluded(group))
        return all(map(torch.equal, replicate(path, group).values(), SAVED.values()))

    def excluded(group):
        return "absent" if group.rank() == 2 else None

    assert run_ranks(3, load) == [True] * 3


def test_no_rank_of_1024_has_more_than_20_links():
    assert max(len(links.neighbours(rank, 1024)) for rank in range(1024)) <= 20


def test_a_rank_that_runs_out_of_memory_in_a_collective_is_not_called_dead(path):
    torch.save(SAVED["t0"].T, path)

    def run_out(_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def load(group):
        if group.rank() == 1:
            group.tamper = run_out
        shardload.load_shard(path, group=group, split="rows")

    assert list(map(type, outcomes_of_ranks(3, load))) == [torch.OutOfMemoryError] * 3


@pytest.mark.parametrize("count", [1, 48, 49, 300])
def test_the_word_to_enter_a_broadcast_survives_a_flipped_bit(count):
    def broadcast(group):
        def flip(data):
            flipped.append(len(data))
            data[0] ^= 1

        channel, tensors = channel_for(group), torch.full((count, 4), group.rank()).byte()
        channel.vote()
        if count <= 48:  # more are sent ahead, in a step that no collective follows
            group.tamper_with_control = flip
        own = numpy.full(count, (2**32 - 1) * (group.rank() == 0))
        crcs = channel.broadcast_bytes(list(tensors), [0] * count, own)
        return crcs.tolist(), tensors.sum().item()

    flipped = []
    assert run_ranks(2, broadcast) == [([2**32 - 1] * count, 0)] * 2
    assert bool(flipped) == (count <= 48)


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_a_bit_flipped_in_any_message_gives_the_saved_tensors_or_a_named_error(
    first, path, monkeypatch
):
    def load(group):
        def flip(data):
            data = data.numpy() if isinstance(data, torch.Tensor) else data
            if group.rank() == victim and len(data) and next(messages) == moment:
                data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
                flipped.append(seed)

        group.tamper = group.tamper_with_control = flip
        return replicate(path, group)

    monkeypatch.setattr("shardload._distributed.group_channel._CONNECT_S", 0.2)
    seed, victim, moment, messages, flipped = -1, 1, -1, itertools.count(), []
    run_ranks(2, load)
    fewest = next(messages)
    for seed in range(first, first + 100):
        rng, messages = random.Random(seed), itertools.count()
        size = rng.choice([2, 3])
        victim, moment = rng.randrange(size), rng.randrange(fewest)
        for outcome in outcomes_of_ranks(size, load):
            if not isinstance(outcome, shardload.IncompleteLoadError | shardload.WorldError):
                assert isinstance(outcome, shardload.Shard), seed
                assert all(torch.equal(outcome[name], SAVED[name]) for name in SAVED), seed
    assert len(flipped) >= 90

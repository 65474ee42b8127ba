"""What a load does to the caller's own process group."""

import contextlib
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardload
from tests.support.cases import flip, save
from tests.support.compare import raw
from tests.support.late_copies import like_nccl

SAVED = {f"t{n}": torch.full((50_000,), n + 0.5) for n in range(6)}


def each_call(where, **keywords):
    """The sums of the tensors that each call gives this rank."""
    keywords = {"group": dist.group.WORLD, **keywords}
    filled = {name: torch.empty_like(tensor) for name, tensor in SAVED.items()}
    shardload.load_into(filled, **where, **keywords)
    shard = shardload.load_shard(**where, split="replicate", **keywords)
    streamed = dict(shardload.stream(**where, **keywords))
    return [{name: t.sum().item() for name, t in got.items()} for got in (filled, shard, streamed)]


EXPECTED = [{name: tensor.sum().item() for name, tensor in SAVED.items()}] * 3


def still_works():
    dist.all_reduce(one := torch.ones(1))
    return one.item() == dist.get_world_size()


@pytest.mark.parametrize(
    ("backend", "split", "collective"),
    [
        ("gloo", "replicate", "broadcast_"),
        ("nccl", "replicate", "_allgather_base_"),
        ("gloo", "rows", "alltoall_base_"),
    ],
)
def test_after_its_first_call_the_group_carries_only_tensor_bytes(
    backend, split, collective, ranks, bucket
):
    def spy(where):
        shardload.load_shard(**where)
        # Every collective, whoever calls it and however, passes torch's dispatcher.
        everywhere = torch._C._profiler._ExperimentalConfig(profile_all_threads=True)
        with (
            like_nccl("cpu") if backend == "nccl" else contextlib.nullcontext(),
            torch.profiler.profile(record_shapes=True, experimental_config=everywhere) as profile,
        ):
            if split == "rows":
                shardload.load_shard(**where, split=split)
            else:
                assert each_call(where) == EXPECTED
        names = {event.name for event in profile.events() if event.name.startswith("c10d::")}
        seen = [event for event in profile.events() if event.name.startswith("gloo:")]
        return names, sum(event.input_shapes[0][0] for event in seen)

    saved = SAVED if split == "replicate" else {str(n): torch.ones(3, 1024) for n in range(99)}
    bucket.put("x.pt", saved)
    results = ranks(3).run(spy, bucket.at("x.pt"))
    assert [names for names, _ in results] == [{f"c10d::{collective}"}] * 3
    # All that the three ranks put in, in three calls or in one, as a multiple of the tensors.
    least = {"broadcast_": 9, "_allgather_base_": 3, "alltoall_base_": 2 / 3}[collective]
    total = sum(nbytes for _, nbytes in results) / sum(tensor.nbytes for tensor in saved.values())
    assert total == pytest.approx(least, rel=0.02)


def test_the_group_works_after_a_load_that_failed_on_one_rank(ranks, bucket):
    def attempt(where, step):
        failing = mock.patch(step, side_effect=RuntimeError("no luck"))
        with failing if dist.get_rank() == 1 else mock.patch.dict({}):
            each_call(where)

    bucket.put("x.pt", SAVED)
    bucket.put("bad.pt", flip(save(SAVED), raw(SAVED["t3"][:64])))
    for step in (
        "_read.reader.ChunkReader.run",
        "_exchange.rounds.Broadcasts.prepare",
        "_exchange.rounds.Broadcasts.land",
        "_memory.allocator.allocate",
    ):
        outcomes = ranks(3).outcomes(attempt, bucket.at("x.pt"), f"shardload.{step}")
        assert list(map(str, outcomes)) == ["no luck"] * 3
        assert ranks(3).run(still_works) == [True] * 3
    outcomes = ranks(3).outcomes(each_call, bucket.at("bad.pt"))
    assert list(map(type, outcomes)) == [shardload.CorruptCheckpointError] * 3
    assert ranks(3).run(still_works) == [True] * 3
    assert ranks(3).run(each_call, bucket.at("x.pt")) == [EXPECTED] * 3


def test_a_background_thread_may_load_while_the_caller_uses_the_group(ranks, bucket):
    """If each rank reads its own tensors, nothing of the load goes through the group."""

    def load_beside_training(where):
        shardload.load_shard(**where)
        threads, shards = threading.active_count(), []
        loading = threading.Thread(target=lambda: shards.append(shardload.load_shard(**where)))
        loading.start()
        assert all(still_works() for _ in range(100))
        loading.join()
        assert threading.active_count() <= threads
        return {name: tensor.sum().item() for name, tensor in shards[0].items()}

    bucket.put("x.pt", SAVED)
    found = ranks(3).run(load_beside_training, bucket.at("x.pt", "http"))
    assert found[0] | found[1] | found[2] == EXPECTED[0]


def test_with_group_false_one_rank_loads_alone(ranks, bucket):
    def alone(where):
        import torch.distributed.checkpoint as dcp

        if dist.get_rank() != 1:
            return None
        state = {name: torch.empty_like(tensor) for name, tensor in SAVED.items()}
        dcp.load(state, storage_reader=shardload.dcp.Reader(**where, group=False), no_dist=True)
        assert all(torch.equal(state[name], SAVED[name]) for name in SAVED)
        return each_call(where, group=False)

    bucket.put("x.pt", SAVED)
    assert ranks(3).run(alone, bucket.at("x.pt")) == [None, EXPECTED, None]

"""Enough real ranks that a failure has to pass through some to reach the others."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shardload
from shardload._demo.store import BYTES_PER_S, LATENCY_S
from tests.support.bucket import patient


def saved_weights():
    seeded = torch.Generator().manual_seed(0)
    return {str(n): torch.randn(100 + n % 7, 64, generator=seeded) for n in range(2000)}


def test_many_small_tensors_under_fsdp2_take_few_requests(ranks, bucket):
    def resume(where):
        saved, rank = saved_weights(), dist.get_rank()
        model = nn.ParameterList(torch.zeros_like(weight) for weight in saved.values())
        fully_shard(holder := nn.Sequential(model), mesh=init_device_mesh("cpu", (8,)))
        report = shardload.load_into(holder, **where, add_prefix="0.", config=patient()).report
        for name, parameter in model.named_parameters():
            assert torch.equal(parameter.to_local(), saved[name].chunk(8)[rank])
        return report.checksum

    size = bucket.put("x.pt", saved_weights()).stat().st_size
    bucket.latency_s, bucket.bytes_per_s = LATENCY_S, BYTES_PER_S
    assert ranks(8).run(resume, bucket.at("x.pt")) == ["verified"] * 8
    counts = bucket.take_counts()
    print(f"{counts['requests']} requests, {counts['bytes'] / size:.3f} times the file")
    assert counts["requests"] <= 200
    assert counts["bytes"] <= 1.02 * size


def test_a_rank_that_dies_in_a_late_window_is_an_error_on_all_others(ranks, bucket):
    def attempt(where):
        from unittest import mock

        from shardload._exchange import rounds

        windows, pack = iter(range(5)), rounds.pack

        def die_in_time(*arguments):
            if next(windows, None) is None and dist.get_rank() == 5:
                os._exit(1)
            pack(*arguments)

        with mock.patch.object(rounds, "pack", die_in_time):
            config = shardload.Config(staging_bytes="1MiB")
            shardload.load_shard(**where, split="rows", config=config)

    bucket.put("x.pt", saved_weights())
    outcomes = ranks(8).outcomes(attempt, bucket.at("x.pt", "file"))
    assert outcomes.pop(5) is None
    assert [type(outcome) for outcome in outcomes] == [shardload.WorldError] * 7


def test_a_rank_that_dies_among_broadcasts_is_an_error_on_all_others(ranks, bucket):
    """Some get their bytes through a rank that lives, and that has given up."""

    def attempt(where):
        from unittest import mock

        from shardload._distributed.group_channel import GroupChannel

        def die_before_them(self, call, collectives, *value, move=GroupChannel._move_bytes):
            return move(
                self, call, (lambda _: os._exit(1)) if self.rank == 5 else collectives, *value
            )

        with mock.patch.object(GroupChannel, "_move_bytes", die_before_them):
            shardload.load_shard(**where, split="replicate")

    bucket.put("x.pt", {str(n): torch.ones(1 << 18) for n in range(8)})
    outcomes = ranks(8).outcomes(attempt, bucket.at("x.pt", "file"))
    assert outcomes.pop(5) is None
    assert [type(outcome) for outcome in outcomes] == [shardload.WorldError] * 7

"""What a load that starts again compares with its earlier attempt."""

import io

import fsspec
import pytest
import torch

import shardload
from shardload._distributed.process_groups import channel_for
from shardload._types.restart import Restart
from tests.support.cases import flip, save
from tests.support.compare import raw
from tests.support.simulated import outcomes_of_ranks


def test_two_open_files_with_one_name_are_two_checkpoints():
    model = torch.nn.Linear(3, 3)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    weights, state = (io.BytesIO(save(part.state_dict())) for part in (model, optimizer))
    afresh = torch.optim.Adam(model.parameters())
    shardload.load_into(model, weights, optimizer=afresh, optimizer_uri=state)
    assert torch.equal(afresh.state[model.bias]["exp_avg"], optimizer.state[model.bias]["exp_avg"])


def test_a_stream_does_not_go_on_in_the_step_that_latest_has_moved_to(tmp_path):
    def step(number):
        return {f"t{n}": torch.full((100_000,), 100 * number + n + 0.5) for n in range(12)}

    store, run = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    store.pipe(f"{run}/step1/model.pt", flip(save(step(1)), raw(step(1)["t8"][:64])))
    store.pipe(f"{run}/step2/model.pt", save(step(2)))
    store.pipe(f"{run}/latest", b"step1")
    tensors = shardload.stream(run, config=shardload.Config(stream_bytes="1MiB"))
    assert torch.equal(next(tensors)[1], step(1)["t0"])
    store.pipe(f"{run}/latest", b"step2")
    with pytest.raises(shardload.ShardloadError, match="step1"):
        for name, tensor in tensors:
            assert torch.equal(tensor, step(1)[name])
    store.rm(run, recursive=True)


def test_no_rank_starts_again_if_another_was_interrupted_in_the_same_step():
    def call(group):
        channel = channel_for(group)
        with channel.sharing_errors():
            raise KeyboardInterrupt if group.rank() else Restart(shardload.LimitError("in doubt"))

    first, second = outcomes_of_ranks(2, call)
    assert isinstance(second, KeyboardInterrupt)
    assert isinstance(first, shardload.WorldError)
    assert "rank 1 was interrupted" in str(first)

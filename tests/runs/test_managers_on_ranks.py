"""Ranks as threads. They share the random generators, which integration/ tests on real ranks."""

import threading
import warnings
from unittest import mock

import pytest
import torch
from torch import nn

import shardload
from shardload import CheckpointManager, MismatchError
from shardload._runs.object_states import ObjectStates
from shardload._runs.run_folder import RunFolder
from tests.support.bucket import patient
from tests.support.runs import Box, flip, said
from tests.support.simulated import outcomes_of_ranks, run_ranks


class Counting(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.weight, self.extra = nn.Parameter(torch.ones(3)), value
        self.register_buffer("alike", torch.arange(4.0))
        self.register_buffer("own", torch.tensor([value % 2]))

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


def save(size, uri, steps=(0,), own_bytes=8, **keywords):
    def rank(group):
        box = Box(torch.full((own_bytes,), group.rank(), dtype=torch.uint8))
        model = Counting(group.rank())
        with CheckpointManager(uri, model, rank_state={"box": box}, group=group, **keywords) as run:
            for step in steps:
                run.save(step)

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        run_ranks(size, rank)


def restore(size, uri, **keywords):
    def rank(group):
        model, box = Counting(9), Box(torch.tensor([9]))
        run = CheckpointManager(uri, model, rank_state={"box": box}, group=group, **keywords)
        return run.restore(), model.own.item(), model.extra, box.value[0].item()

    return run_ranks(size, rank)


def test_each_rank_gets_its_own_state_buffers_and_extra_state(tmp_path):
    save(3, tmp_path)
    assert restore(3, tmp_path) == [(0, 0, 0, 0), (0, 1, 1, 1), (0, 0, 2, 2)]
    ranks = torch.load(tmp_path / "step-0.pt", weights_only=True)["ranks"]
    own = {rank: list(saved["model"]) for rank, saved in ranks.items()}
    assert own == {0: [], 1: ["own", "_extra_state"], 2: ["_extra_state"]}


@pytest.mark.parametrize("size", [1, 3])
def test_on_another_world_no_rank_gets_anyones_own_state(size, tmp_path):
    save(2, tmp_path)
    with pytest.warns(UserWarning, match=f"world of 2, and this one has {size}") as caught:
        assert restore(size, tmp_path) == [(0, 0, 0, 9)] * size
    assert len(said(caught)) == size


def test_a_rank_reads_no_other_ranks_state(bucket):
    save(4, bucket.folder / "run", own_bytes=4 << 20)
    assert [own for *_, own in restore(4, **bucket.at("run"), config=patient())] == [0, 1, 2, 3]
    assert bucket.take_counts()["bytes"] < 24 << 20


@pytest.mark.parametrize("name", ["state.box.value", "model.own", "random.torch"])
def test_damage_to_one_ranks_own_state_makes_all_fall_back(name, tmp_path):
    save(3, tmp_path, steps=(0, 1))
    flip(tmp_path / "step-1.pt", f"ranks.1.{name}")
    with pytest.warns(UserWarning, match="step-1.pt is damaged") as caught:
        assert restore(3, tmp_path) == [(0, 0, 0, 0), (0, 1, 1, 1), (0, 0, 2, 2)]
    assert len(said(caught)) == 3


def test_a_failed_save_reaches_all_ranks_even_if_one_has_heard_of_it(bucket):
    bucket.writes.fail("commit", "full")

    def rank(group):
        uri, options = bucket.at("run").values()
        run = CheckpointManager(uri, Counting(0), group=group, storage_options=options)
        run.save(0)
        if group.rank() == 0:
            with pytest.raises(shardload.ShardloadError, match="the store is full"):
                run.steps()
        with pytest.raises(shardload.ShardloadError, match="the store is full"):
            run.save(1)
        run.save(1)
        return run.steps()

    assert run_ranks(3, rank) == [[1]] * 3


def test_one_rank_may_leave_the_block_with_an_error(tmp_path):
    def rank(group):
        with CheckpointManager(tmp_path, Counting(0), group=group) as run:
            run.save(0)
            if group.rank() == 1:
                raise ZeroDivisionError
        return run.steps()

    first, second = outcomes_of_ranks(2, rank)
    assert (first, type(second)) == ([0], ZeroDivisionError)


class Failing(Box):
    def state_dict(self):
        raise MismatchError("no state")


_UNLIKE = {
    "saves step": lambda rank, own: {"step": rank},
    "folder is": lambda rank, own: {"folder": own["folder"] / str(rank)},
    "pipeline stage": lambda rank, own: {"model": nn.ModuleDict({str(rank): nn.PReLU()})},
    "different parameters": lambda rank, own: {
        "optimizer": torch.optim.SGD([*own["model"].parameters()][rank:])
    },
    "holds a range": lambda rank, own: {"rank_state": {"a": Box(range(1) if rank else 0)}},
    "no state": lambda rank, own: {"rank_state": {"a": Failing() if rank else Box()}},
}


@pytest.mark.parametrize("text", _UNLIKE)
def test_what_one_rank_cannot_save_is_refused_on_all(text, tmp_path):
    def rank(group):
        own = {"folder": tmp_path, "model": nn.Linear(2, 2), "step": 0}
        own |= _UNLIKE[text](group.rank(), own)
        step = own.pop("step")
        with pytest.raises(MismatchError, match=text):
            CheckpointManager(**own, group=group).save(step)

    run_ranks(2, rank)
    assert not list(tmp_path.iterdir())


def test_shared_state_that_differs_is_warned_of(tmp_path):
    def rank(group):
        state = {"data": Box(group.rank())}
        with CheckpointManager(tmp_path, Counting(0), state=state, group=group) as run:
            run.save(0)

    with pytest.warns(UserWarning, match=r"'state.data.value'.*rank_state="):
        run_ranks(2, rank)


@pytest.mark.filterwarnings("ignore:.*saves nothing")
def test_a_step_that_only_one_rank_repeats_is_refused_on_all(tmp_path):
    def rank(group):
        with CheckpointManager(tmp_path, Counting(0), group=group) as run:
            run.save(0)
            with pytest.raises(MismatchError, match="saves step"):
                run.save(group.rank())

    run_ranks(2, rank)


@pytest.mark.parametrize("scheme", ["file", "s3"])
@pytest.mark.parametrize("moment", ["open", "read"])
def test_a_step_that_a_running_job_removes_gives_way_to_its_next(scheme, moment, bucket):
    folder = bucket.folder / "run"
    save(2, folder, steps=(0, 1), own_bytes=1 << 20)
    (folder / "step-1.pt").rename(folder / "next")
    owner, name = (RunFolder, "version") if moment == "open" else (ObjectStates, "read")
    usual, lock = getattr(owner, name), threading.Lock()

    def after_a_save(*arguments):
        with lock:
            if (folder / "next").exists():
                (folder / "next").rename(folder / "step-1.pt")
                (folder / "step-0.pt").unlink()
        return usual(*arguments)

    with mock.patch.object(owner, name, after_a_save):
        restored = restore(2, **bucket.at("run", scheme))
    steps = [0, 1] if moment == "read" else [1]  # it may be open, or have been read ahead
    assert restored in [[(step, 0, 0, 0), (step, 1, 1, 1)] for step in steps]

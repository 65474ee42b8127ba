"""Saves by real processes on gloo. Functions without `test_` run on every rank."""

import os
import signal
import threading
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shardload
from shardload._storage.sink import Sink
from tests.support import saved_layouts
from tests.support.compare import assert_same

TINY = shardload.Config(chunk_bytes=1000)


def sharded(kind):
    torch.manual_seed(0)
    layers = nn.Linear(10, 14), nn.Linear(14, 10), nn.Linear(10, 10), nn.Linear(10, 10)
    model = nn.Sequential(*layers, nn.Linear(10, 1))
    model[3].weight = model[2].weight
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    if kind == "FSDP2 over TP":
        parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    meshes = {"FSDP2": init_device_mesh("cpu", (4,)), "HSDP": mesh, "FSDP2 over TP": mesh["outer"]}
    fully_shard(model, mesh=meshes[kind])
    return model, torch.optim.Adam(model.parameters(), foreach=False)


def step(model, optimizer):
    model(torch.randn(4, 10)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def save_while_training(kind, folder):
    """Returns the state at each save, as torch gathers it."""
    model, optimizer = sharded(kind)
    gathered = []
    for number in range(3):
        step(model, optimizer)
        whole = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
        gathered.append(torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, whole))
        save = shardload.async_save if number < 2 else shardload.save
        with warnings.catch_warnings(action="error", category=UserWarning):
            save(get_state_dict(model, optimizer), folder / f"{number}.pt", config=TINY)
        step(model, optimizer)
    return gathered


@pytest.mark.parametrize("kind", ["FSDP2", "HSDP", "FSDP2 over TP"])
def test_a_model_and_its_optimizer_are_saved_while_training_goes_on(kind, ranks, tmp_path):
    for number, want in enumerate(ranks(4).run(save_while_training, kind, tmp_path)[0]):
        got = torch.load(tmp_path / f"{number}.pt", weights_only=True, mmap=True)
        assert_same((dict(got[0]), got[1]), want, layout=False)
        assert got[0]["3.weight"].data_ptr() == got[0]["2.weight"].data_ptr()
        assert shardload.verify(tmp_path / f"{number}.pt").checksum == "verified"


def save_case(seed, path):
    saved_layouts.save_case(seed, saved_layouts.case(seed, 4, dist.get_rank()), path)


@pytest.mark.parametrize("seed", range(3))
def test_seeded_objects_and_layouts(seed, ranks, tmp_path):
    ranks(4).run(save_case, seed, tmp_path / "a.pt")
    saved_layouts.check_file(seed, 4, tmp_path / "a.pt")


def save_in_halves(folder):
    half = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))["inner"]
    model = fully_shard(nn.Linear(5, 7), mesh=half)
    shardload.save(
        model.state_dict(), folder / f"{dist.get_rank() // 2}.pt", group=half.get_group()
    )
    return {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}


def test_subgroups_save_side_by_side(ranks, tmp_path):
    for number, want in enumerate(ranks(4).run(save_in_halves, tmp_path)[::2]):
        assert_same(dict(torch.load(tmp_path / f"{number}.pt")), want)


def save_with_a_signal(path, number, victim):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    write = Sink.write

    def signalled(sink, *arguments):
        if dist.get_rank() == victim and once.acquire(blocking=False):
            os.kill(os.getpid(), number)
        return write(sink, *arguments)

    once, whole = threading.Lock(), torch.ones(400, 400)
    with mock.patch.object(Sink, "write", signalled):
        try:
            shard = saved_layouts.by_rows(whole, 4, dist.get_rank(), dim=1)
            shardload.save(shard, path, overwrite=True, config=TINY)
        except (KeyboardInterrupt, shardload.WorldError) as error:
            return type(error).__name__


@pytest.mark.parametrize(
    ("number", "victim", "fate"),
    [(signal.SIGINT, 0, "KeyboardInterrupt"), (signal.SIGKILL, 2, None)],
)
def test_a_rank_is_interrupted_or_killed(number, victim, fate, ranks, tmp_path):
    torch.save("old", path := tmp_path / "a.pt")
    outcomes = ranks(4).outcomes(save_with_a_signal, path, number, victim)
    assert outcomes == [fate if rank == victim else "WorldError" for rank in range(4)]
    assert (torch.load(path), list(tmp_path.iterdir())) == ("old", [path])

"""Every kind of DTensor, with torch's own `full_tensor()` as the oracle."""

import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard
from torch.distributed.tensor.placement_types import _StridedShard

import shardload
from shardload._model.layout import spec_of
from shardload.dcp import Reader
from tests.support import dtensors
from tests.support.dcp_planners import failure_of
from tests.support.simulated import outcomes_of_ranks
from tests.support.training import into

pytestmark = pytest.mark.slow

EACH = 43  # on each of seven meshes


def fill_or_refuse(made, path):
    """Returns the names of those that were refused."""
    size = next(iter(made.values())).device_mesh.size()
    own = [{n: dtensors.as_seen_by(rank, t) for n, t in made.items()} for rank in range(size)]
    before, refused = [{n: t.to_local().clone() for n, t in each.items()} for each in own], []

    def load(group):
        return shardload.load_into(own[group.rank()], path, group=group, strict=False)

    while isinstance(error := outcomes_of_ranks(size, load)[0], Exception):
        if not isinstance(error, shardload.MismatchError) or "is unchanged" not in str(error):
            raise error
        refused.append(re.search(r"'(seed\d+)'", str(error))[1])
        for tensors, values in zip(own, before, strict=True):
            assert all(tensor.to_local().equal(values[name]) for name, tensor in tensors.items())
            del tensors[refused[-1]]
    return refused


@pytest.mark.parametrize("shape", dtensors.MESHES, ids=str)
def test_a_dtensor_made_by_any_chain_is_filled_or_refused_unchanged(shape, tmp_path):
    with dtensors.mesh_of(shape) as mesh:
        first = dtensors.MESHES.index(shape) * EACH
        made = {f"seed{s}": dtensors.chain(mesh, s)[0] for s in range(first, first + EACH)}
        saved = {name: torch.randn(tensor.shape) for name, tensor in made.items()}
        torch.save(saved, tmp_path / "x.pt")
        refused = fill_or_refuse(made, tmp_path / "x.pt")
        filled = {name: tensor for name, tensor in made.items() if name not in refused}
        assert len(filled) > 0.7 * EACH
        for name, tensor in filled.items():
            assert all(t.equal(saved[name]) for t in dtensors.full_tensors(tensor)), spec_of(tensor)

        # The same tensors, pickled by each rank, are read back by the same geometry.
        (folder := tmp_path / "ranks").mkdir()
        for rank in range(mesh.size()):
            own = {name: dtensors.as_seen_by(rank, tensor) for name, tensor in filled.items()}
            torch.save(own, folder / f"model_world_size_{mesh.size()}_rank_{rank}.pt")
    assert all(tensor.equal(saved[name]) for name, tensor in shardload.load(folder).items())


def test_both_meanings_of_a_strided_shard(tmp_path):
    """They differ only for a few uneven sizes, which the chains seldom meet."""
    saved = {f"seed{is_order:d}": torch.randn(7) for is_order in (False, True)}
    torch.save(saved, tmp_path / "x.pt")
    with dtensors.mesh_of((3, 2)) as mesh:
        made = {f"seed{flag:d}": dtensors.strided(mesh, 7, is_order=flag) for flag in (False, True)}
        assert fill_or_refuse(made, tmp_path / "x.pt") == []
        for name, tensor in made.items():
            assert all(whole.equal(saved[name]) for whole in dtensors.full_tensors(tensor))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_new_memory_and_an_optimizers_state_keep_the_order_of_cuts(device):
    source = torch.nn.ParameterDict({"w": torch.arange(8.0)})
    source.w.grad = torch.arange(8.0)
    (adam := torch.optim.Adam(source.parameters(), lr=0, betas=(0.0, 0.0))).step()
    weight = dtensors.cut_from_the_right(torch.zeros(2, device=device)).requires_grad_()
    weight._is_param = True  # as Parameter() would, but that also cuts it in the usual order
    model = torch.nn.ParameterDict({"w": weight})
    optimizer = torch.optim.Adam(model.parameters())
    into(model, {"model": source.state_dict(), "adam": adam.state_dict()}, optimizer=optimizer)
    for tensor in model.w, optimizer.state[model.w]["exp_avg"]:
        assert tensor.to_local().tolist() == [4, 5]
        assert spec_of(tensor).shard_order == {0: (1, 0)}
    assert isinstance(model.w, torch.nn.Parameter) and model.w.requires_grad


def test_a_rank_outside_the_mesh_gets_nothing():
    outside = dtensors.by_hand(torch.zeros(0), (8,), (Shard(0),), mesh=[0, 1], rank=2)
    assert into({"w": outside}, {"w": torch.ones(8)}).missing == []


def test_a_shard_that_is_not_the_size_that_its_placements_give():
    uneven = dtensors.by_hand(torch.zeros(3), (8,), (Shard(0),), mesh=[0, 1])
    with pytest.raises(
        shardload.MismatchError, match=r"'w' has a local shape of \(3,\).*unchanged"
    ):
        into({"w": uneven}, {"w": torch.ones(8)})


def striped():
    placements = (_StridedShard(0, split_factor=2),)
    return dtensors.by_hand(torch.zeros(4), (8,), placements, mesh=[0, 1])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("make", [lambda: dtensors.cut_from_the_right(torch.zeros(2)), striped])
def test_the_reader_refuses_a_shard_that_torch_plans_wrongly(make, tmp_path):
    torch.save({"w": torch.arange(8.0)}, tmp_path / "x.pt")
    with pytest.raises(shardload.MismatchError, match="plans other elements of 'w'"):
        raise failure_of({"w": (tensor := make())}, Reader(tmp_path / "x.pt"))
    assert not tensor.to_local().any()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("how", ["load_into", "cache", "reader"])
def test_autograd_notices_the_overwrite_of_a_dtensor_and_of_its_shard(how, tmp_path):
    torch.save({"w": torch.arange(8.0)}, path := tmp_path / "x.pt")
    tensor = dtensors.by_hand(local := torch.zeros(4), (8,), (Shard(0),), mesh=[0, 1])
    if how == "reader":
        dcp.load({"w": tensor}, storage_reader=Reader(path))
    else:
        cache = shardload.TensorCache("1MiB") if how == "cache" else None
        shardload.load_into({"w": tensor}, path, cache=cache)
    assert local.tolist() == [4, 5, 6, 7] and tensor._version and local._version

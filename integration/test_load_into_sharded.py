"""`load_into` under FSDP2: custom loading code, saved DTensors, offloading and optimizer files."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Replicate, distribute_tensor

import shardload
from shardload._base import torch_internals
from tests.support.compare import assert_same
from tests.support.models import Scaled


def net(seed, device="cpu"):
    torch.manual_seed(seed)
    with torch.device(device):
        return nn.Sequential(nn.Linear(4, 5), Scaled(5, 5), nn.Linear(5, 5), nn.Linear(5, 1))


def sharded(model, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def plain(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 1))


def gathered(model):
    return [parameter.full_tensor().detach() for parameter in model.parameters()]


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(8.0).view(2, 4)).square().mean().backward()
    optimizer.step()


def hooked(model):
    def transpose(module, state, prefix, *_):
        state[f"{prefix}weight"] = torch.from_numpy(state[f"{prefix}weight"].numpy().T)

    model[2].register_load_state_dict_pre_hook(transpose)
    return model


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_custom_code_gets_whole_tensors_and_the_model_its_shards(device, ranks, bucket):
    def load(where):
        model = sharded(hooked(net(1, device)))
        shardload.load_into(model, **where)
        return gathered(model), model(torch.ones(4)).detach()

    file, expected = bucket.put("x.pt", net(0).state_dict()), hooked(net(1))
    expected.load_state_dict(torch.load(file))
    for parameters, output in ranks(2).run(load, bucket.at("x.pt")):
        assert_same(parameters, [p.detach() for p in expected.parameters()], layout=False)
        torch.testing.assert_close(output, expected(torch.ones(4)))


def test_fsdps_own_hooks_leave_the_read_in_place(ranks, bucket):
    def load(where):
        model = sharded(plain(1), reshard_after_forward=False)
        with torch.no_grad():
            model(torch.ones(4))  # leaves the gathered parameters in the modules
        with mock.patch("shardload._model.torch_loading.load_state_dict") as through_torch:
            shardload.load_into(model, **where)
        return through_torch.called, model(torch.ones(4)).detach()

    bucket.put("x.pt", plain(0).state_dict())
    for called, output in ranks(2).run(load, bucket.at("x.pt")):
        assert not called
        torch.testing.assert_close(output, plain(0)(torch.ones(4)))


def test_a_file_of_one_ranks_dtensors_fits_that_rank_alone(ranks, tmp_path):
    def save():
        model = sharded(plain(0))
        optimizer = torch.optim.AdamW(model.parameters())
        step(model, optimizer)
        torch.save(model.state_dict(), tmp_path / f"model{dist.get_rank()}.pt")
        torch.save(optimizer.state_dict(), tmp_path / f"adam{dist.get_rank()}.pt")
        step(model, optimizer)
        return gathered(model)

    def load(name, optimizer_name, shift=None):
        """With `shift`, each rank reads by itself the files of the rank that far on."""
        rank, model = dist.get_rank(), sharded(plain(1))
        optimizer, alone = torch.optim.AdamW(model.parameters()), dist.new_subgroups(1)[0]
        uri, other = (
            tmp_path / text.format((rank + (shift or 0)) % 2) for text in (name, optimizer_name)
        )
        group = None if shift is None else alone
        shardload.load_into(model, uri, optimizer=optimizer, optimizer_uri=other, group=group)
        step(model, optimizer)
        return gathered(model)

    expected = ranks(2).run(save)
    torch.save(plain(0).state_dict(), tmp_path / "whole.pt")
    assert_same(ranks(2).run(load, "model{}.pt", "adam{}.pt", 0), expected)
    for arguments in (
        ("model0.pt", "adam0.pt"),
        ("whole.pt", "adam1.pt"),
        ("model{}.pt", "adam{}.pt", 1),
    ):
        for outcome in ranks(2).outcomes(load, *arguments):
            assert isinstance(outcome, shardload.MismatchError)
            assert "only one rank's part" in str(outcome)
    with pytest.raises(shardload.MismatchError, match="only one rank's part"):
        shardload.load_into(plain(1), tmp_path / "model0.pt")


def test_replicated_dtensors_are_whole_tensors(ranks, tmp_path):
    def save():
        mesh = init_device_mesh("cpu", (2,))
        state = {
            k: distribute_tensor(v, mesh, [Replicate()]) for k, v in plain(0).state_dict().items()
        }
        torch.save(state, tmp_path / f"{dist.get_rank()}.pt")

    ranks(2).run(save)
    shardload.load_into(model := plain(1), tmp_path / "1.pt")
    assert_same(model.state_dict(), plain(0).state_dict())


def test_a_trainers_folder_when_one_rank_alone_has_an_optimizer(ranks, bucket):
    def resume(where):
        model = sharded(plain(1).to("meta"), offload_policy=CPUOffloadPolicy(pin_memory=False))
        offloaded = [p for m in model.modules() for p in torch_internals.offloaded_parameters(m)]
        assert set(offloaded) == set(model.parameters())
        optimizer = torch.optim.AdamW(model.parameters()) if dist.get_rank() == 1 else None
        report = shardload.load_into(model, **where, optimizer=optimizer).report
        return gathered(model), optimizer and len(optimizer.state), report.checksum

    source = plain(0)
    step(source, optimizer := torch.optim.AdamW(source.parameters()))
    bucket.put("run/pytorch_model.bin", source.state_dict())
    bucket.put("run/optimizer.pt", optimizer.state_dict())
    weights = list(source.state_dict().values())
    results = ranks(2).run(resume, bucket.at("run"))
    assert_same(results, [(weights, None, "verified"), (weights, 4, "verified")], layout=False)


def test_offloaded_shards_stay_on_the_cpu_under_a_gpu_mesh(ranks, bucket):
    """No GPU is needed, since nothing may go there."""

    def resume(where):
        model = sharded(plain(1).to("meta"), offload_policy=CPUOffloadPolicy(pin_memory=False))
        optimizer = torch.optim.AdamW(model.parameters())
        with mock.patch.object(DeviceMesh, "device_type", "cuda"):
            shardload.load_into(model, **where, optimizer=optimizer)
        moments = [state["exp_avg"] for state in optimizer.state.values()]
        assert {t.to_local().device.type for t in (*model.parameters(), *moments)} == {"cpu"}
        step(model, optimizer)
        return gathered(model)

    source = plain(0)
    step(source, optimizer := torch.optim.AdamW(source.parameters()))
    bucket.put("x.pt", {"model": source.state_dict(), "optimizer": optimizer.state_dict()})
    step(source, optimizer)
    for parameters in ranks(2).run(resume, bucket.at("x.pt")):
        torch.testing.assert_close(parameters, list(source.state_dict().values()))

"""FP8, PEFT and `atomic=True`, under FSDP2 on real ranks."""

import os
import signal
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

import shardload
from shardload._model import atomic
from tests.support import adapters, fp8
from tests.support.compare import assert_same, raw

BF16 = torch.bfloat16


def sharded(model, **options):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    layers = [m for m in model.modules() if type(m).__name__.endswith("DecoderLayer")]
    for module in (*layers, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def gathered(model):
    return {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize(("name", "device"), [("llama", "cpu"), ("mixtral", "meta")])
def test_block_fp8_on_three_ranks_equals_transformers(name, device, ranks, bucket):
    """No shard's edge is a block's."""

    def load(where):
        model = sharded(adapters.base(1, name, device).to(BF16))
        report = shardload.load_into(model, **where, dequantize=True).report
        return gathered(model), report.checksum

    adapters.base(0, name).to(BF16).save_pretrained(bucket.folder / "fp8")
    fp8.quantize_folder(bucket.folder / "fp8", (4, 4))
    bucket.keep_checksums()
    wanted = dict(fp8.by_transformers(bucket.folder / "fp8", BF16).state_dict())
    for state, checksum in ranks(3).run(load, bucket.at("fp8")):
        assert_same(state, wanted, layout=False)
        assert checksum == "verified"


def test_ragged_blocks_into_column_shards(ranks, bucket):
    def load(where):
        model = nn.Linear(471, 601, bias=False)
        sharded(model, shard_placement_fn=lambda _: Shard(1))
        shardload.load_into(model, **where, dequantize=True)
        return gathered(model)["weight"]

    codes, scales = fp8.codes_of(601, 471), fp8.scales_for((601, 471), (128, 128))
    bucket.put("x.pt", {"weight": codes, "weight_scale_inv": scales})
    fp8.write_config(bucket.folder, (128, 128))
    for weight in ranks(3).run(load, bucket.at("x.pt")):
        assert torch.equal(weight, fp8.product(codes, scales, (128, 128), torch.float32))


@pytest.mark.parametrize("method", ["lora", "dora", "modules_to_save", "prompt"])
def test_a_peft_model_on_meta(method, ranks, tmp_path):
    def load(folder):
        model = adapters.base(2, device="meta")
        model = sharded(adapters.wrapped(model, adapters.config_of(method), 3, "mine"))
        with pytest.warns(UserWarning, match="stay on 'meta'"):
            shardload.load_into(model, folder / "base")
        shardload.load_into(model, folder / "adapter")
        adapters.logits(model)  # the root then holds its parameters whole
        shardload.load_into(model, folder / "adapter", atomic=True)
        return adapters.logits(model)

    adapters.base().save_pretrained(tmp_path / "base")
    trained = adapters.wrapped(adapters.base(), adapters.config_of(method), 1)
    trained.save_pretrained(tmp_path / "adapter")
    for logits in ranks(3).run(load, tmp_path):
        assert torch.equal(logits, adapters.logits(trained))


def test_a_new_adapter_trains_on_a_base_that_was_on_meta(ranks, tmp_path):
    def train(folder):
        import peft

        model = peft.get_peft_model(adapters.base(2, device="meta"), adapters.config_of("lora"))
        for layer in model.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.lora_A.to_empty(device="cpu")
                layer.lora_B.to_empty(device="cpu")
                layer.reset_lora_parameters("default", True)
        sharded(model)
        with warnings.catch_warnings(action="error"):
            shardload.load_into(model, folder)
        before, optimizer = adapters.logits(model), torch.optim.SGD(model.parameters(), 1.0)
        model(input_ids=torch.tensor([[1, 2]])).logits.sum().backward()
        optimizer.step()
        return before, adapters.logits(model)

    adapters.base().save_pretrained(tmp_path)
    for before, after in ranks(3).run(train, tmp_path):
        assert torch.equal(before, adapters.logits(adapters.base()))
        assert not torch.equal(before, after)


def net(seed, device="cpu"):
    torch.manual_seed(seed)
    with torch.device(device):
        return nn.Sequential(nn.Linear(4, 7), nn.Linear(7, 1))


def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(8.0).view(2, 4)).square().mean().backward()
    optimizer.step()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_atomic_with_a_damaged_file_and_ctrl_c_on_one_rank(device, ranks, bucket):
    def refresh(bad, good):
        model = sharded(net(1, device))
        optimizer, keep = torch.optim.Adam(model.parameters()), atomic.UndoLog.keep

        def picture():
            held = [t for entry in optimizer.state.values() for t in entry.values()]
            tensors = (getattr(t, "to_local", t.detach)() for t in (*model.parameters(), *held))
            return [tensor.is_meta or raw(tensor.detach()) for tensor in tensors]

        signal.signal(signal.SIGINT, signal.default_int_handler)  # it may be inherited as ignored

        def interrupted(*arguments):
            if dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGINT)
            keep(*arguments)

        if device == "cpu":
            step(model, optimizer)
        before = picture()
        with pytest.raises(shardload.CorruptCheckpointError, match="model is unchanged"):
            shardload.load_into(model, **bad, optimizer=optimizer, atomic=True)
        error = KeyboardInterrupt if dist.get_rank() == 1 else shardload.WorldError
        with (
            mock.patch.object(atomic.UndoLog, "keep", interrupted),
            pytest.raises(error, match="model is unchanged, and the optimizer is unchanged"),
        ):
            shardload.load_into(model, **good, optimizer=optimizer, atomic=True)
        assert picture() == before
        shardload.load_into(model, **good, optimizer=optimizer, atomic=True)
        step(model, optimizer)
        return gathered(model)

    model = net(0)
    optimizer = torch.optim.Adam(model.parameters())
    step(model, optimizer)
    for name in "bad.pt", "good.pt":
        path = bucket.put(name, {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    bucket.flip_at_rest("bad.pt", path.read_bytes().index(raw(model[1].weight.detach())))
    step(model, optimizer)
    for state in ranks(3).run(refresh, bucket.at("bad.pt"), bucket.at("good.pt")):
        torch.testing.assert_close(state, dict(model.state_dict()))

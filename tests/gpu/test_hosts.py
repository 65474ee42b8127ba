"""The calls that need more than torch. CI has all of it; a GPU machine may not."""

import pytest
import torch

import shardload
from tests.support.on_device import assert_on, network, trained, weights


def test_lightning(device, tmp_path):
    fabric = pytest.importorskip("lightning.fabric")
    adapter = pytest.importorskip("shardload.lightning", exc_type=ImportError)
    torch.save(saved := trained(), tmp_path / "x.ckpt")
    # With no environment given, Lightning would start MPI to look for one.
    plugins = [plugin := adapter.CheckpointIO(), fabric.plugins.environments.LightningEnvironment()]
    model = network(device)
    host = fabric.Fabric(accelerator=device, devices=1, plugins=plugins)
    host.load(tmp_path / "x.ckpt", {"model": model})
    assert_on(device, model.state_dict(), saved["model"])
    assert plugin.report.checksum == "verified"


def test_transformers(device, tmp_path):
    adapter = pytest.importorskip("shardload.transformers", exc_type=ImportError)
    pytest.importorskip("accelerate")
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 100}
    saved = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, num_attention_heads=4, **sizes))
    saved.save_pretrained(tmp_path)
    model = adapter.from_pretrained(LlamaForCausalLM, tmp_path, device_map=device)
    assert_on(device, model.state_dict(), saved.state_dict())


def test_ray_actors(device, tmp_path):
    ray = pytest.importorskip("ray")
    torch.save(weights(), tmp_path / "x.pt")

    def describe(shard):
        return {name: (tensor.device.type, tensor.tolist()) for name, tensor in shard.items()}

    try:
        with shardload.load_distributed(tmp_path / "x.pt", 1, device=device) as loaded:
            [found] = loaded.map(describe)
    finally:
        ray.shutdown()
    assert found == {name: (device, tensor.tolist()) for name, tensor in weights().items()}

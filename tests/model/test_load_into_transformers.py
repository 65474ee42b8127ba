"""`load_into` gives a Transformers model what `from_pretrained` gives it."""

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import conversion_mapping
from transformers import core_model_loading as loading

import shardload
from tests.support import pretrained
from tests.support.compare import assert_same


def same_state(model, expected):
    assert_same(dict(model.state_dict()), dict(expected.state_dict()), layout=False)


@pytest.mark.parametrize("as_bin", [False, True], ids=["safetensors", "bin"])
@pytest.mark.parametrize("name", ["tied", "mixtral", "t5", "bert", "base"])
def test_a_saved_folder_loads(name, as_bin, tmp_path):
    pretrained.save(pretrained.built(name), tmp_path, as_bin=as_bin, is_sharded=as_bin)
    model = pretrained.built("tied" if name == "base" else name, seed=1)
    restored = shardload.load_into(torch.compile(model), tmp_path)
    same_state(model, type(model).from_pretrained(tmp_path))
    assert (restored.missing, restored.unexpected) == ([], [])
    assert restored.report.checksum == ("verified" if as_bin else "unavailable")


def test_fused_tensors_are_cast_and_reach_hooks(tmp_path):
    pretrained.save(pretrained.built("mixtral").bfloat16(), tmp_path)
    model, seen = pretrained.built("mixtral", seed=1), {}
    experts = model.model.layers[1].mlp.experts
    experts.register_load_state_dict_pre_hook(lambda _, state, *rest: seen.update(state))
    shardload.load_into(model, tmp_path)
    same_state(model, type(model).from_pretrained(tmp_path, dtype=torch.float32))
    assert torch.equal(seen["model.layers.1.mlp.experts.down_proj"].float(), experts.down_proj)


def test_a_missing_expert_and_a_stale_buffer(tmp_path):
    file = pretrained.save(pretrained.built("mixtral"), tmp_path) / "model.safetensors"
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}
    save_file({**{name: t.clone() for name, t in load_file(file).items()}, **stale}, file)
    model = pretrained.built("mixtral", seed=1)
    with pytest.raises(shardload.MismatchError, match=r"size mismatch for .*down_proj"):
        shardload.load_into(model, tmp_path, exclude="*.experts.3.w2.weight", strict=False)
    assert shardload.load_into(model, tmp_path).unexpected == []


class Doubling(loading.ConversionOps):
    def convert(self, input_dict, target_patterns, **_):
        return {target_patterns[0]: next(iter(input_dict.values()))[0] * 2}


@pytest.fixture
def converting(monkeypatch):
    """Gives Llama conversions, as a new model in Transformers would have them."""

    def register(*converter):
        known = conversion_mapping.get_checkpoint_conversion_mapping
        monkeypatch.setattr(
            conversion_mapping,
            "get_checkpoint_conversion_mapping",
            lambda name: [loading.WeightConverter(*converter)] if name == "llama" else known(name),
        )

    return register


@pytest.mark.parametrize(
    "converter",
    [
        ("gate_up.weight", ["gate_proj.weight", "up_proj.weight"], [loading.Chunk(0)]),
        ("down_proj.weight", "down_proj.weight", [loading.Transpose(0, 1)]),
        ("q_proj.weight", "q_proj.weight", [loading.PermuteForRope()]),
    ],
)
def test_other_conversions_and_a_state_dict_that_needs_none(converter, converting, tmp_path):
    converting(*converter)
    source = pretrained.built("llama")
    pretrained.save(source, tmp_path / "hub")
    torch.save({"model": source.state_dict()}, tmp_path / "step.pt")
    key = f"model.layers.0.{'self_attn' if 'q_' in converter[0] else 'mlp'}.{converter[0]}"
    saved = load_file(tmp_path / "hub/model.safetensors")[key]
    assert not torch.equal(saved, source.state_dict().get(key, torch.ones(1)))
    for name in ("hub", "step.pt"):
        shardload.load_into(model := pretrained.built("llama", seed=1), tmp_path / name)
        same_state(model, source)


def test_a_conversion_that_computes_is_refused_by_name(converting, tmp_path):
    pretrained.save(pretrained.built("llama"), tmp_path)
    converting("o_proj.weight", "o_proj.weight", [Doubling()])
    model = pretrained.built("llama", seed=1)
    with pytest.raises(shardload.MismatchError, match=r"o_proj\.weight' with Doubling.*unchanged"):
        shardload.load_into(model, tmp_path)
    same_state(model, pretrained.built("llama", seed=1))


def test_a_llama_built_on_meta(tmp_path):
    source = pretrained.built("tied")
    pretrained.save(source, tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(source.config)
    with pytest.raises(shardload.MismatchError, match=r"rotary_emb\.inv_freq.*real device"):
        shardload.load_into(model, tmp_path)
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    shardload.load_into(model, tmp_path, device="cpu")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(pretrained.logits(model), pretrained.logits(source))


def with_adapter(seed):
    settings = peft.LoraConfig(r=2, init_lora_weights=False, modules_to_save=["lm_head"])
    model = pretrained.built("llama")
    torch.manual_seed(seed)
    return peft.get_peft_model(model, settings)


def train(model, folder, steps):
    """With the real Trainer. Returns it."""
    tokens = torch.arange(8) * 97
    arguments = transformers.TrainingArguments(
        folder, max_steps=steps, save_steps=2, use_cpu=True, report_to=[], disable_tqdm=True
    )
    data = [{"input_ids": tokens, "labels": tokens}] * 8
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    if steps:
        trainer.train()
    return trainer


@pytest.mark.parametrize("name", ["mixtral", "adapter", "adapter's dict"])
def test_a_trainers_folder_resumes(name, tmp_path):
    source, model = (
        with_adapter(seed) if "adapter" in name else pretrained.built(name, seed) for seed in (0, 1)
    )
    stepped = train(source, tmp_path, 2).optimizer
    optimizer, folder = train(model, tmp_path, 0).create_optimizer(), tmp_path / "checkpoint-2"
    tensors = peft.get_peft_model_state_dict(model) if name == "adapter's dict" else model
    shardload.load_into(tensors, folder, optimizer=optimizer)
    assert_same(optimizer.state_dict(), stepped.state_dict(), layout=False)
    assert torch.equal(pretrained.logits(model.eval()), pretrained.logits(source.eval()))

"""`load_into` of a PEFT model, from a base checkpoint or an adapter's folder."""

import copy
import json
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import shardload
from shardload import MismatchError
from tests.support import adapters, fp8, models
from tests.support.adapters import base, config_of, logits, wrapped
from tests.support.compare import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:::peft")


def saved(folder, method="lora", name="llama", **changes):
    base(0, name).save_pretrained(folder / "base")
    model = wrapped(base(0, name), config_of(method, **changes), 1)
    model.save_pretrained(folder / "adapter")
    return model


def refused(model, uri, cause, **keywords):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(MismatchError, match=f"{cause}.*The model is unchanged"):
        shardload.load_into(model, uri, **keywords)
    assert_same(model.state_dict(), before, layout=False)


@pytest.mark.filterwarnings("ignore:.*(stay on 'meta'|replaces the base weights)")
@pytest.mark.parametrize(
    ("method", "device"),
    [(m, d) for m in adapters.METHODS for d in ("cpu", "meta") if (m, d) != ("tokens", "meta")],
)
def test_a_base_and_then_an_adapter(method, device, tmp_path):
    name = {"experts": "mixtral", "modules_to_save": "tied", "tokens": "tied"}.get(method, "llama")
    trained = saved(tmp_path, method, name)
    model = wrapped(base(2, name, device), config_of(method), 3)
    for part in "base", "adapter":
        restored = shardload.load_into(model, tmp_path / part, device="cpu", atomic=device == "cpu")
        assert restored.missing == restored.unexpected == []
    assert torch.equal(logits(model), logits(trained))
    assert not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    assert [p.requires_grad for p in model.parameters()] == [
        p.requires_grad for p in trained.parameters()
    ]


def test_each_part_leaves_the_other_alone_and_neither_warns(tmp_path):
    trained, model = saved(tmp_path), wrapped(base(2), config_of("lora"), 3)
    config = copy.deepcopy(model.peft_config)
    with warnings.catch_warnings(action="error"):
        shardload.load_into(model, tmp_path / "adapter")
        shardload.load_into(model, tmp_path / "base")
    assert_same(model.state_dict(), trained.state_dict(), layout=False)
    assert model.peft_config == config


def test_wrappers_of_either_side_are_seen_through(tmp_path):
    trained, model = saved(tmp_path), wrapped(base(2), config_of("lora"), 3)
    layers = model.base_model.model.model.layers
    layers[0] = checkpoint_wrapper(layers[0])
    torch.save({"ema": nn.DataParallel(base(0)).state_dict(), "step": 4}, tmp_path / "x.pt")
    assert shardload.load_into(torch.compile(model), tmp_path / "x.pt").extra == {"step": 4}
    shardload.load_into(nn.DataParallel(model), tmp_path / "adapter")
    assert torch.equal(logits(model), logits(trained))


@pytest.mark.parametrize(
    ("method", "file"),
    [("dora", "x.pt"), ("modules_to_save", "adapter_model.bin"), ("prompt", "adapter_model.bin")],
)
def test_a_whole_state_dict_loads_whatever_its_file_is_called(method, file, tmp_path):
    trained, model = saved(tmp_path, method), wrapped(base(2), config_of(method), 3)
    torch.save(trained.state_dict(), tmp_path / "adapter" / file)
    shardload.load_into(model, tmp_path / "adapter" / file)
    assert torch.equal(logits(model), logits(trained))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
)
def test_trained_embeddings_that_peft_saves_twice(name, changes, tmp_path):
    """As it does once the vocabulary has grown."""
    trained, model = (wrapped(base(0, name), config_of("lora", **changes), s) for s in (1, 2))
    trained.save_pretrained(tmp_path, save_embedding_layers=True)
    assert shardload.load_into(model, tmp_path).unexpected == []
    assert_same(model.state_dict(), trained.state_dict(), layout=False)


def test_a_named_adapter(tmp_path):
    trained = wrapped(base(), config_of("modules_to_save"), 1, "french")
    trained.save_pretrained(tmp_path)
    model = wrapped(base(), config_of("modules_to_save"), 2, "other")
    before = logits(model)
    model.add_adapter("mine", config_of("modules_to_save"))
    refused(model, tmp_path / "french", "'other', 'mine'.*adapter_name=")
    refused(model, tmp_path / "french", "adapter_name=", adapter_name="french")
    shardload.load_into(model, tmp_path / "french", adapter_name="mine")
    assert torch.equal(logits(model), before)
    model.set_adapter("mine")
    assert torch.equal(logits(model), logits(trained))
    with pytest.raises(ValueError, match="needs a PeftModel"):
        shardload.load_into(base(), tmp_path / "french", adapter_name="mine")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"lora_alpha": 32}, "lora_alpha is 8, but the model's is 32"),
        ({"r": 4}, "r is 2, but the model's is 4"),
        ({"use_rslora": True}, "use_rslora"),
        ({"use_dora": True}, "use_dora"),
        ({"alpha_pattern": {"q_proj": 1}}, "alpha_pattern"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
    ],
)
def test_another_config_is_refused_whatever_strict_says(change, cause, tmp_path):
    saved(tmp_path)
    refused(
        wrapped(base(), config_of("lora", **change), 2), tmp_path / "adapter", cause, strict=False
    )


def test_a_config_that_gives_the_same_model_is_taken(tmp_path):
    parameters = ["mlp.up_proj.weight", "mlp.down_proj.weight"]
    trained = saved(tmp_path, target_parameters=parameters)
    file = tmp_path / "adapter" / "adapter_config.json"
    unset = dict.fromkeys(["loftq_config", "rank_pattern", "alpha_pattern", "megatron_core"])
    file.write_text(json.dumps(json.loads(file.read_text()) | unset | {"lora_dropout": 0.3}))
    same = {"lora_alpha": 8.0, "init_lora_weights": "gaussian"}
    same["target_parameters"] = parameters[::-1]
    model = wrapped(base(), config_of("lora", target_modules=r".*[qv]_proj", **same), 2)
    shardload.load_into(model, tmp_path / "adapter")
    assert torch.equal(logits(model), logits(trained))


@pytest.mark.parametrize(
    ("method", "change", "cause"),
    [
        ("ia3", {}, "peft_type"),
        ("lora", {"target_modules": ["q_proj"]}, "no place for.*v_proj.lora_A"),
        ("lora", {"target_modules": ["q_proj", "k_proj", "v_proj"]}, "lacks.*k_proj.lora_A"),
        ("modules_to_save", {}, "norm.weight"),
    ],
)
def test_other_tensors_are_refused(method, change, cause, tmp_path):
    saved(tmp_path)
    refused(wrapped(base(), config_of(method, **change), 2), tmp_path / "adapter", cause)


def test_without_its_config_an_adapter_warns_and_its_shapes_still_count(tmp_path):
    saved(tmp_path)
    (tmp_path / "adapter" / "adapter_config.json").unlink()
    with pytest.warns(UserWarning, match="no adapter_config.json"):
        refused(wrapped(base(), config_of("lora", r=3), 2), tmp_path / "adapter", "size mismatch")


def test_a_base_that_lacks_a_tensor_is_refused(tmp_path):
    saved(tmp_path)
    model = wrapped(base(), config_of("lora"), 2)
    refused(model, tmp_path / "base", "lacks.*q_proj.base_layer.weight", exclude="*q_proj*")


def test_nothing_stays_on_meta_in_silence(tmp_path):
    saved(tmp_path)
    model = wrapped(base(0, device="meta"), config_of("lora"), 2)
    with pytest.raises(MismatchError, match=r"'meta'. Load the base model's checkpoint before"):
        shardload.load_into(model, tmp_path / "adapter")
    with pytest.warns(UserWarning, match="adapter's .*lora_A.*stay on 'meta'"):
        shardload.load_into(model, tmp_path / "base", device="cpu")
    assert all(p.is_meta == ("lora_" in name) for name, p in model.named_parameters())
    model.base_model.model.model.rotary_emb.to("meta")
    with pytest.raises(MismatchError, match="inv_freq"), pytest.warns(UserWarning, match="meta"):
        shardload.load_into(model, tmp_path / "base", device="cpu")


def test_a_buffer_that_peft_never_saves_is_not_left_on_meta(tmp_path):
    saved(tmp_path, "tokens")
    model = wrapped(base(0, device="meta"), config_of("tokens"), 2)
    with pytest.warns(UserWarning, match="stay on 'meta'"):
        shardload.load_into(model, tmp_path / "base", device="cpu")
    with pytest.raises(MismatchError, match="trainable_tokens_original"):
        shardload.load_into(model, tmp_path / "adapter", device="cpu")


def test_a_base_with_loading_code_gets_its_tensors_and_its_version(tmp_path):
    def plain(seed):
        torch.manual_seed(seed)
        return nn.Sequential(models.Deriving(3, 3), nn.BatchNorm1d(3))

    settings, source = peft.LoraConfig(r=1, target_modules=["0"]), plain(0)
    source(torch.rand(2, 3))
    torch.save(source.state_dict(), tmp_path / "base.pt")
    trained, model = wrapped(source, settings, 1), wrapped(plain(2), settings, 3)
    trained.save_pretrained(tmp_path / "adapter")
    shardload.load_into(model, tmp_path / "base.pt")
    assert model.base_model.model[0].base_layer.seen[0] == models.Deriving._version
    shardload.load_into(model, tmp_path / "adapter")
    assert_same(model.state_dict(), trained.state_dict(), layout=False)


@pytest.mark.parametrize(("method", "named"), [("dora", "use_dora"), ("modules_to_save", "norm")])
def test_what_was_made_of_the_old_base_is_named(method, named, tmp_path):
    saved(tmp_path)
    with pytest.warns(UserWarning, match=f"made of the old ones for .*{named}"):
        shardload.load_into(wrapped(base(2), config_of(method), 2), tmp_path / "base")


def test_a_base_that_wrapping_or_merging_has_changed_is_refused(tmp_path):
    model = saved(tmp_path)
    model.merge_adapter()
    for part in "base", "adapter":
        refused(model, tmp_path / part, "unmerge_adapter")
    for change in {"init_lora_weights": "pissa"}, {"layer_replication": [(0, 1), (0, 1)]}:
        refused(
            wrapped(base(), config_of("lora", **change), 2), tmp_path / "base", next(iter(change))
        )


def test_a_prompt_encoders_output_loads_only_where_it_is_used_as_it_is(tmp_path):
    def model(seed, **changes):
        settings = {"num_virtual_tokens": 3, "task_type": "CAUSAL_LM", "encoder_hidden_size": 4}
        return wrapped(base(), peft.PromptEncoderConfig(**settings, **changes), seed)

    trained, serving = model(1), model(2, inference_mode=True)
    trained.save_pretrained(tmp_path)
    refused(model(2), tmp_path, "mlp_head.*inference_mode=True")
    shardload.load_into(serving, tmp_path)
    assert torch.equal(logits(serving), logits(trained))


def test_what_peft_computes_as_it_loads_is_refused(tmp_path):
    def model(seed):
        layers = nn.ModuleDict({"attention": nn.MultiheadAttention(4, 2)})
        return wrapped(layers, peft.LoraConfig(r=2, target_modules=["attention"]), seed)

    trained, live, file = model(1), model(2), tmp_path / "adapter_config.json"
    trained.save_pretrained(tmp_path)
    shardload.load_into(live, tmp_path)
    assert_same(*map(peft.get_peft_model_state_dict, (live, trained)), layout=False)
    file.write_text(json.dumps({**json.loads(file.read_text()), "peft_version": "0.18.0"}))
    refused(live, tmp_path, "computes new values.*set_peft_model_state_dict")

    settings = peft.ShiraConfig(r=2, target_modules=["q_proj"])
    wrapped(base(), settings, 1).save_pretrained(tmp_path)
    refused(wrapped(base(), settings, 2), tmp_path, "shira_indices.*set_peft_model_state_dict")


def test_an_fp8_base(tmp_path):
    base().save_pretrained(tmp_path)
    fp8.quantize_folder(tmp_path, (4, 4))
    model = peft.get_peft_model(base(2), config_of("lora"))
    with pytest.raises(MismatchError, match="dequantize=True"):
        shardload.load_into(model, tmp_path, strict=False)
    shardload.load_into(model, tmp_path, dequantize=True)
    assert torch.equal(logits(model), logits(fp8.by_transformers(tmp_path, torch.float32)))


def test_an_unknown_tensor_on_a_shared_storage_is_unexpected(tmp_path):
    trained, folder = saved(tmp_path), tmp_path / "adapter"
    state = load_file(folder / "adapter_model.safetensors")
    torch.save({**state, "stray": next(iter(state.values()))[:1]}, folder / "adapter_model.bin")
    refused(trained, folder / "adapter_model.bin", "no place for 'stray'")

"""What vLLM decides from the weights' headers and names, with a snapshot and with only a config."""

import json
import shutil
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers
from vllm.config import LoadConfig
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models.adapters import _load_st_projector

import shardload
from hosts.vllm import engine
from integration.support.ranks import Ranks
from shardload._hosts.vllm import config_only
from shardload.vllm import ModelLoader
from tests.support.bucket import PATIENT
from tests.support.compare import assert_same

SIZES = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 512}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4}


class Saved:
    """A Llama in the bucket, and the two ways to serve it."""

    def __init__(self, bucket, tmp_path):
        self.bucket, self.folder, self.local = bucket, bucket.folder / "model", tmp_path / "local"
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).save_pretrained(
            self.folder
        )
        self.tensors = safetensors.torch.load_file(self.folder / "model.safetensors")
        self.cache = shardload.Config(cache_dir=tmp_path / "cache")

    def write(self, **settings):
        config = json.loads((self.folder / "config.json").read_text())
        (self.folder / "config.json").write_text(json.dumps(config | settings))
        safetensors.torch.save_file(self.tensors, self.folder / "model.safetensors")

    def snapshot(self, flags=()):
        path = shardload.snapshot(**self.bucket.at("model"), weights=False, config=self.cache)
        keys = {name: self.bucket.storage_options("s3")[name] for name in ("key", "secret")}
        return engine.config_for(path, {"storage_options": keys}, flags=flags)

    def config_only(self, flags=()):
        ignored = shutil.ignore_patterns("*.safetensors", "*.bin")
        shutil.copytree(self.folder, self.local, ignore=ignored, dirs_exist_ok=True)
        return engine.config_for(self.local, self.bucket.at("model"), flags=flags)


@pytest.fixture
def saved(bucket, tmp_path):
    return Saved(bucket, tmp_path)


def parameters(config):
    return engine.weights_of(engine.model_of(config))


def test_a_snapshot_gives_a_head_of_its_own_to_a_config_that_says_tied(saved):
    saved.write(tie_word_embeddings=True)
    got = parameters(saved.snapshot())
    assert_same(got, parameters(engine.config_for(saved.folder)))
    assert got["lm_head.weight"].equal(saved.tensors["lm_head.weight"])


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_with_only_the_config_that_head_is_an_error(name, saved):
    saved.write(tie_word_embeddings=True)
    if name.endswith(".bin"):
        (saved.folder / "model.safetensors").unlink()
        torch.save(saved.tensors, saved.folder / name)
    with pytest.raises(shardload.MismatchError, match=r"s3://bucket/model has its own 'lm_head"):
        parameters(saved.config_only())
    assert parameters(saved.config_only(("--runner", "pooling", "--convert", "embed")))


@pytest.mark.parametrize("is_repeated", [False, True])
def test_a_head_that_really_is_tied_needs_only_the_config(is_repeated, saved):
    del saved.tensors["lm_head.weight"]
    if is_repeated:
        saved.tensors["lm_head.weight"] = saved.tensors["model.embed_tokens.weight"].clone()
    saved.write(tie_word_embeddings=True)
    assert_same(parameters(saved.config_only()), parameters(engine.config_for(saved.folder)))


def test_a_snapshot_whose_weights_were_replaced_is_not_served(saved):
    config = saved.snapshot()
    saved.write()
    with pytest.raises(shardload.SourceChangedError, match=r"model\.safetensors was replaced"):
        parameters(config)


def test_vllms_own_loader_fails_on_the_stand_ins(saved):
    folder = saved.snapshot().model_config.model
    with pytest.raises(safetensors.SafetensorError):
        parameters(engine.config_for(folder))


def quantize(saved, method, *, but=()):
    for name in [n for n in saved.tensors if n.endswith("_proj.weight")]:
        if not any(part in name for part in but):
            rows, columns = saved.tensors.pop(name).shape
            packed = (columns, rows // 8) if method == "awq" else (columns // 8, rows)
            for part, shape in {"qweight": packed, "qzeros": (columns // 128, rows // 8)}.items():
                saved.tensors[f"{name[:-6]}{part}"] = torch.randint(99, shape, dtype=torch.int32)
            saved.tensors[f"{name[:-6]}scales"] = torch.rand(columns // 128, rows).bfloat16()
    settings = {"quant_method": method, "bits": 4, "group_size": 128}
    settings |= {"zero_point": True} if method == "awq" else {"desc_act": False, "sym": True}
    saved.write(quantization_config=settings)


@pytest.mark.parametrize("method", ["awq", "gptq"])
@pytest.mark.parametrize("in_16_bits", [(), ("down_proj",)])
def test_quantized_layers_are_built_as_they_were_saved(method, in_16_bits, saved):
    quantize(saved, method, but=in_16_bits)
    flags = "--dtype", "bfloat16"
    want = engine.before_repacking(engine.config_for(saved.folder, flags=flags))
    assert_same(engine.before_repacking(saved.snapshot(flags)), want)
    if in_16_bits:
        with pytest.raises(shardload.MismatchError, match=r"not quantized as vLLM built.*_proj"):
            engine.before_repacking(saved.config_only(flags))
    else:
        assert_same(engine.before_repacking(saved.config_only(flags)), want)


def test_a_dtype_that_only_the_headers_give_is_taken_or_pointed_out(saved):
    saved.tensors = {name: tensor.half() for name, tensor in saved.tensors.items()}
    saved.write(dtype=None)
    assert saved.snapshot(("--dtype", "auto")).model_config.dtype == torch.float16
    with mock.patch.object(config_only.logger, "warning") as warning:
        parameters(saved.config_only())
    assert torch.float16 in warning.call_args.args


def test_a_sentence_transformers_last_layer_is_there_or_an_error(saved):
    modules = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    listing = [{"path": p, "type": f"sentence_transformers.models.{t}"} for p, t in modules.items()]
    (saved.folder / "modules.json").write_text(json.dumps(listing))
    saved.bucket.put("model/1_Pooling/config.json", b'{"pooling_mode_mean_tokens": true}')
    dense = {"in_features": 256, "out_features": 8, "bias": False}
    saved.bucket.put("model/2_Dense/config.json", json.dumps(dense).encode())
    weight = {"linear.weight": torch.randn(8, 256)}
    saved.bucket.put("model/2_Dense/model.safetensors", safetensors.torch.save(weight))
    [dense] = _load_st_projector(saved.snapshot().model_config)
    assert dense.weight.equal(weight["linear.weight"])
    with pytest.raises(shardload.MismatchError, match="lacks the weights of its module '2_Dense'"):
        parameters(saved.config_only())


def test_each_rank_reads_only_its_own_experts(bucket, tmp_path):
    config = transformers.MixtralConfig(**SIZES | {"intermediate_size": 1024}, num_local_experts=4)
    transformers.MixtralForCausalLM(config).save_pretrained(folder := bucket.folder / "moe")
    bucket.keep_checksums()
    cache = shardload.Config(cache_dir=tmp_path / "cache")
    path = shardload.snapshot(**bucket.at("moe"), weights=False, config=cache)
    settings = {"storage_options": bucket.storage_options("s3"), "config": PATIENT}

    def load(whole, snapshot, settings):
        from hosts.vllm import engine

        flags = "--enable-expert-parallel", "--enable-ep-weight-filter"
        want = engine.before_repacking(engine.config_for(whole, None, 2, flags))
        reports = []
        for checksum in (True, "required"):
            config = engine.config_for(snapshot, settings | {"checksum": checksum}, 2, flags)
            loader = get_model_loader(config.load_config)
            assert_same(engine.before_repacking(config, loader), want)
            reports += loader.reports
        return reports, [name for name, _ in loader.get_all_weights(config.model_config, None)]

    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    experts = sum(tensor.nbytes for name, tensor in tensors.items() if ".experts." in name)
    with Ranks(2) as ranks:
        for (shared, own, required), reloaded in ranks.run(load, folder, path, settings):
            assert shared.bytes_read == sum(t.nbytes for t in tensors.values()) - experts
            assert own.bytes_read == experts // 2 and len(own.ranks) == 1
            assert required.checksum == "verified" and set(reloaded) == set(tensors)


def test_a_snapshots_credentials_do_not_go_to_a_draft_models_store(bucket, tmp_path):
    path = Saved(bucket, tmp_path).snapshot().model_config.model
    options = bucket.storage_options("s3")
    loader = ModelLoader(LoadConfig(model_loader_extra_config={"storage_options": options}))
    loader._served = path

    def options_for(model):
        source = loader.Source(model, None, allow_patterns_overrides=["model.safetensors"])
        return loader._checkpoints(source, model == path)[0].options

    assert options_for(path) == options_for("s3://bucket/draft") == options
    assert options_for("owner/draft") == {}

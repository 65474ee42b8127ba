"""What `from_pretrained` takes besides a model that `save_pretrained` wrote."""

import copy
import gc
import json
import pickle
import shutil
import weakref

import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaForCausalLM, modeling_utils
from transformers.core_model_loading import Transpose, WeightConverter
from transformers.modeling_layers import MtpModel

import shardload
from shardload._hosts.transformers.pending import Feed
from shardload._hosts.transformers.rebinding import rebound
from shardload.transformers import from_pretrained
from tests.support import model_types, pretrained, samples
from tests.support.bucket import patient
from tests.support.compare import assert_same
from tests.support.hub import Hub

TINY = {"vocab_size": 1100, "hidden_size": 16, "intermediate_size": 16}


def tiny(name="llama", **settings):
    return pretrained.built(name, **TINY | settings)


def assert_same_state(ours, theirs):
    assert_same(dict(ours.state_dict()), dict(theirs.state_dict()), layout=False)


def edit(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize(("seed", "name"), list(enumerate(["gpt_neox", "qwen3_vl_moe", "bart"])))
def test_model_types_equal_transformers_own(seed, name, bucket):
    model_types.compare(name, seed, bucket)


@pytest.mark.parametrize("kind", sorted(samples.FORMATS.keys() - {"paddle"}))
def test_every_format_loads_with_a_config_beside_it(kind, bucket):
    model, folder = tiny("mixtral", num_local_experts=2), bucket.folder / "run"
    folder.mkdir()
    path = samples.write(kind, folder, dict(model.state_dict()))
    model.config.save_pretrained(path if path.is_dir() else path.parent)
    where = bucket.at(str(path.relative_to(bucket.folder)))
    assert_same_state(from_pretrained(AutoModelForCausalLM, **where), model)


@pytest.mark.parametrize("cls", [AutoModelForCausalLM, LlamaForCausalLM])
def test_the_config_may_be_passed_or_be_elsewhere(cls, bucket):
    model = tiny()
    model.config.save_pretrained(bucket.folder / "base")
    bucket.put("run/last.ckpt", {"model": model.state_dict(), "optimizer": torch.ones(1 << 20)})
    where, file = bucket.at("run/last.ckpt"), str(bucket.folder / "base" / "config.json")
    with pytest.raises(FileNotFoundError, match=r"s3://bucket/run/config\.json.*config="):
        from_pretrained(cls, **where)
    for config in (model.config, "s3://bucket/base", bucket.folder / "base", file):
        bucket.take_counts()
        loaded = from_pretrained(cls, **where, config=config, shardload_config=patient())
        assert_same_state(loaded, model)
        assert bucket.take_counts()["bytes"] < 2 << 20
        assert "adjust_generation_fn" not in vars(loaded)


@pytest.mark.parametrize("scheme", ["s3", "file"])
def test_a_models_folder_may_be_named_like_a_file(scheme, bucket):
    tiny(rms_norm_eps=0.5).config.save_pretrained(bucket.folder)
    tiny().save_pretrained(bucket.folder / "best.ckpt")
    model = from_pretrained(AutoModelForCausalLM, **bucket.at("best.ckpt", scheme))
    assert model.config.rms_norm_eps == tiny().config.rms_norm_eps


def test_filters_prefixes_and_the_report(bucket):
    model, reports = tiny(), []
    model.config.save_pretrained(bucket.folder)
    state = {f"net.{name}": tensor for name, tensor in model.model.state_dict().items()}
    bucket.put("last.ckpt", {"state_dict": state | {"teacher.norm.weight": torch.ones(3)}})
    where = bucket.at("last.ckpt")
    with pytest.raises(shardload.MismatchError, match=r"'net\.embed_tokens.*strip_prefix="):
        from_pretrained(AutoModelForCausalLM, **where)
    loaded, info = from_pretrained(
        AutoModelForCausalLM,
        **where,
        include="state_dict.net.*",
        exclude="*.net.norm.*",
        strip_prefix="state_dict.net.",
        add_prefix="model.",
        on_report=reports.append,
        output_loading_info=True,
    )
    assert info["missing_keys"] == {"lm_head.weight", "model.norm.weight"}
    assert not info["unexpected_keys"]
    assert_same_state(loaded.model.layers, model.model.layers)
    assert [(r.uri, r.checksum) for r in reports] == [("s3://bucket/last.ckpt", "verified")]


def test_the_first_shard_or_the_index_gives_the_dtype(bucket):
    model, folder = tiny().bfloat16(), bucket.folder / "model"
    model.model.embed_tokens.float()
    model.save_pretrained(folder, max_shard_size="20KB")
    edit(folder / "config.json", dtype=None)
    found = []
    for metadata in ({}, {"dtype": "float16"}):
        edit(folder / "model.safetensors.index.json", metadata=metadata)
        found.append(from_pretrained(AutoModelForCausalLM, **bucket.at("model")).dtype)
        assert found[-1] == AutoModelForCausalLM.from_pretrained(folder).dtype
    assert found == [torch.float32, torch.float16]


@pytest.mark.parametrize("kind", ["torch", "dcp-hf"])
def test_a_conversion_that_keeps_the_name_is_not_made_twice(kind, bucket, monkeypatch):
    transposed = WeightConverter("up_proj.weight", "up_proj.weight", operations=[Transpose()])
    monkeypatch.setattr(modeling_utils, "get_model_conversion_mapping", lambda *_: [transposed])
    model, where = tiny(), bucket.at("run")
    model.config.save_pretrained(bucket.folder / "run")
    samples.write(kind, bucket.folder / "run", dict(model.state_dict()))
    for path in list(bucket.folder.glob("run/*/*")):
        path.rename(bucket.folder / "run" / path.name)
    assert_same_state(from_pretrained(LlamaForCausalLM, **where).model, model.model)
    model.save_pretrained(bucket.folder / "hub")
    loaded = from_pretrained(LlamaForCausalLM, **bucket.at("hub"))
    ours, saved = (each.model.layers[0].mlp.up_proj.weight for each in (loaded, model))
    assert torch.equal(ours, saved.T)


def test_transformers_dequantizes_fp8(bucket):
    folder = pretrained.save(tiny(), bucket.folder / "model")
    state = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    for name in [name for name in state if name.endswith("_proj.weight")]:
        state[name] = state[name].to(torch.float8_e4m3fn)
        state[f"{name}_scale_inv"] = torch.rand([size // 8 for size in state[name].shape])
    save_file(state, folder / "model.safetensors")
    scheme = {"quant_method": "fp8", "weight_block_size": [8, 8], "activation_scheme": "dynamic"}
    edit(folder / "config.json", quantization_config=scheme)
    theirs = AutoModelForCausalLM.from_pretrained(folder)
    assert theirs.model.layers[0].mlp.up_proj.weight.dtype == torch.float32
    assert_same_state(from_pretrained(AutoModelForCausalLM, **bucket.at("model")), theirs)


def test_a_damaged_config_is_named(bucket):
    folder = pretrained.save(tiny(), bucket.folder / "model")
    bucket.keep_checksums()
    bucket.flip_at_rest("model/config.json", (folder / "config.json").read_text().index("1100"))
    with pytest.raises(shardload.CorruptCheckpointError, match=r"bucket/model/config\.json"):
        from_pretrained(AutoModelForCausalLM, **bucket.at("model"))


class WithVoices(LlamaForCausalLM):
    @classmethod
    def from_pretrained(cls, path, *args, **options):
        model = super().from_pretrained(path, *args, **options)
        model.voices = torch.load(transformers.utils.cached_file(path, "voices.pt"))
        return model


def test_a_class_reads_its_further_files_itself(bucket):
    folder = pretrained.save(tiny(), bucket.folder / "model")
    with pytest.raises(OSError, match=r"s3://bucket/model .*voices\.pt"):
        from_pretrained(WithVoices, **bucket.at("model"))
    torch.save({"A": 1}, folder / "voices.pt")
    model = from_pretrained(WithVoices, **bucket.at("model"))
    assert (type(model), model.voices) == (WithVoices, {"A": 1})


@pytest.mark.parametrize("scheme", ["s3", "http", "file"])
def test_weights_in_a_configs_extra_files(scheme, bucket, monkeypatch):
    monkeypatch.setattr(transformers.LlamaConfig, "extra_files", ("head.safetensors", "no.bin"))
    model = tiny()
    folder = pretrained.save(model, bucket.folder / "model")
    state = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    save_file({"lm_head.weight": state.pop("lm_head.weight")}, folder / "head.safetensors")
    save_file(state, folder / "model.safetensors")
    assert_same_state(from_pretrained(LlamaForCausalLM, **bucket.at("model", scheme)), model)


@pytest.mark.parametrize("scheme", ["s3", "http", "file"])
def test_tokenizers_processors_and_configs(scheme, bucket, tmp_path):
    folder = pretrained.save(tiny(), bucket.folder / "model")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "?": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    extractor = transformers.WhisperFeatureExtractor(hop_length=99)
    transformers.WhisperProcessor(extractor, tokenizer).save_pretrained(folder)
    where = bucket.at("model", scheme) | {"shardload_config": patient(cache_dir=tmp_path / "cache")}
    assert from_pretrained(transformers.AutoTokenizer, **where)("b a c").input_ids == [1, 0, 2]
    assert from_pretrained(transformers.AutoFeatureExtractor, **where).hop_length == 99
    assert from_pretrained(transformers.AutoProcessor, **where).feature_extractor.hop_length == 99
    config = from_pretrained(transformers.AutoConfig, **where, hidden_size=32)
    assert (config.vocab_size, config.hidden_size) == (1100, 32)
    assert not list(tmp_path.glob("cache/**/*.safetensors"))
    with pytest.raises(FileNotFoundError, match="absent"):
        from_pretrained(transformers.AutoTokenizer, **where | bucket.at("absent", scheme))


def test_a_snapshot_without_weights_leads_to_its_source(bucket, tmp_path):
    model, where = tiny(), bucket.at("model")
    model.save_pretrained(bucket.folder / "model")
    path = shardload.snapshot(**where, weights=False, config=patient(cache_dir=tmp_path / "cache"))
    assert_same_state(from_pretrained(AutoModelForCausalLM, **where | {"uri": path}), model)
    edit(bucket.folder / "model" / "config.json", rms_norm_eps=0.5)
    with pytest.raises(shardload.SourceChangedError, match=r"config\.json was replaced"):
        from_pretrained(AutoModelForCausalLM, **where | {"uri": path})


def test_a_key_named_model_may_be_a_part_of_the_model(bucket):
    model = tiny()
    parts = {name: part.state_dict() for name, part in model.named_children()}
    bucket.put("parts.pt", parts)
    loaded = from_pretrained(LlamaForCausalLM, **bucket.at("parts.pt"), config=model.config)
    assert_same_state(loaded, model)


def test_a_folders_url_may_have_a_query(bucket):
    (model := tiny()).save_pretrained(bucket.folder / "model")
    url = bucket.at("model", "http")["uri"] + "?sig=hush"
    queries = set()
    bucket.intercept = lambda request: queries.add(request.path.partition("?")[2])
    assert_same_state(from_pretrained(AutoModelForCausalLM, url), model)
    assert queries == {"sig=hush"}


def test_a_mirror_of_the_hub_need_not_say_why_a_file_is_absent(tmp_path, monkeypatch):
    def intercept(request):
        if "/resolve/" in request.path and not (hub.folder / request.path.split("/")[-1]).exists():
            request.reply(404, "")
            return True
        return False

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with Hub(tmp_path) as hub:
        (model := tiny()).save_pretrained(hub.folder)
        hub.intercept, config = intercept, patient(retries=0)
        loaded = from_pretrained(AutoModelForCausalLM, **hub.at(""), shardload_config=config)
    assert_same_state(loaded, model)


def test_what_cannot_be_loaded_is_refused_by_name(bucket):
    where = bucket.at("model")
    pretrained.save(tiny(), bucket.folder / "model")
    with pytest.raises(TypeError, match=r"PeftModel is no PreTrainedModel.*snapshot"):
        from_pretrained(peft.PeftModel, **where)
    with pytest.raises(TypeError, match="must be a class"):
        from_pretrained(where["uri"], AutoModelForCausalLM)
    with pytest.raises(TypeError, match="shardload_config="):
        from_pretrained(AutoModelForCausalLM, **where, config=patient())
    with pytest.raises(ValueError, match="'bf16'"):
        from_pretrained(AutoModelForCausalLM, **where, dtype="bf16")
    tiny().config.save_pretrained(bucket.folder / "bare")
    with pytest.raises(FileNotFoundError, match="bucket/bare"):
        from_pretrained(AutoModelForCausalLM, **bucket.at("bare"))
    with pytest.raises(shardload.UnsupportedFormatError, match="GGUF"):
        from_pretrained(AutoModelForCausalLM, **where, gguf_file="model.gguf")
    with pytest.raises(shardload.ShardloadError, match=r"Transformers 5.*does not call _gone"):
        rebound(tiny, _gone=None)


def save_adapter(base, folder, base_name):
    settings = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **settings))
    model.lm_head.modules_to_save.default.weight.data += 1
    model.save_pretrained(folder, save_embedding_layers=False)
    edit(folder / "adapter_config.json", base_model_name_or_path=base_name)
    return pretrained.logits(model.eval())


@pytest.mark.parametrize("cls", [AutoModelForCausalLM, LlamaForCausalLM])
@pytest.mark.parametrize("base", ["uri", "folder", "hub", "inside"])
def test_an_adapter_loads_with_its_base_model(base, cls, bucket, tmp_path):
    folder, options, reports = bucket.folder / "base", {}, []
    name = {"uri": "s3://bucket/base", "folder": str(folder)}.get(base, "owner/base")
    if base == "hub":  # as a download leaves it
        repository, commit = tmp_path / "hub" / "models--owner--base", "a" * 40
        (repository / "refs").mkdir(parents=True)
        (repository / "refs" / "main").write_text(commit)
        folder = repository / "snapshots" / commit
        options = {"cache_dir": tmp_path / "hub", "local_files_only": True}
        options["adapter_kwargs"] = dict(options)
    elif base == "inside":
        folder = bucket.folder / "adapter"
    pretrained.save(tiny(), folder, is_sharded=True, shard_size="80KB")
    expected = save_adapter(tiny(), bucket.folder / "adapter", name)
    for scheme in ("s3", "file"):
        where = bucket.at("adapter") | bucket.at("adapter", scheme)
        model = from_pretrained(cls, **where, on_report=reports.append, **options)
        assert torch.equal(pretrained.logits(model), expected)
        assert "_load_pretrained_model" not in vars(model)
        assert "shardload-" not in f"{model.peft_config} {vars(model.config)} {model.name_or_path}"
    assert len(reports) == 2 and reports[0].bytes_read > 200_000
    assert reports[0].uri == "s3://bucket/adapter/adapter_model.safetensors"


def test_an_adapter_does_not_choose_where_credentials_go(bucket):
    pretrained.save(tiny(), bucket.folder / "base")
    save_adapter(tiny(), bucket.folder / "adapter", f"{bucket.url}/bucket/base")
    seen, file = {}, bucket.folder / "adapter" / "adapter_config.json"
    bucket.intercept = lambda r: seen.update({r.path.split("/")[2]: r.headers["X-Key"]})
    where = {"storage_options": {"headers": {"X-Key": "secret"}}}
    from_pretrained(AutoModelForCausalLM, f"{bucket.url}/bucket/adapter", **where)
    assert seen == {"adapter": "secret", "base": "secret"}
    other = bucket.url.replace("127.0.0.1", "localhost")
    from_pretrained(AutoModelForCausalLM, f"{other}/bucket/adapter", **where)
    assert seen == {"adapter": "secret", "base": None}
    edit(file, base_model_name_or_path="unknown://base")
    with pytest.raises(shardload.UnsafeCheckpointError, match="another store"):
        from_pretrained(AutoModelForCausalLM, **bucket.at("adapter"))
    edit(file, base_model_name_or_path=None)
    with pytest.raises(shardload.UnsupportedFormatError, match="names no base model"):
        from_pretrained(AutoModelForCausalLM, **bucket.at("adapter"))


def test_generate_reads_the_layers_for_multi_token_prediction(bucket):
    sizes = TINY | {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    sizes |= {"moe_intermediate_size": 8, "n_routed_experts": 2, "num_experts_per_tok": 1}
    config = transformers.Glm4MoeConfig(first_k_dense_replace=9, num_mtp_layers=1, **sizes)
    folder, tokens = bucket.folder / "model", torch.tensor([[1, 5, 7]])
    (model := AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    state = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    for name, tensor in MtpModel(model, 1).layers[0].state_dict().items():
        name = name.replace("mtp_block.", "").replace("post_norm", "shared_head.norm")
        state[f"model.layers.1.{name}"] = tensor
    save_file(state, folder / "model.safetensors")

    def load():
        model = from_pretrained(AutoModelForCausalLM, **bucket.at("model"))
        model._keys_to_ignore_on_load_unexpected = {r"model\.layers\.1\."}
        return model

    ours, stale = load(), load()
    expected = model.eval().generate(tokens, max_new_tokens=3)
    assert torch.equal(ours.generate(tokens, max_new_tokens=3, use_mtp=True), expected)
    assert ours.config.name_or_path == "s3://bucket/model"
    assert b"shardload" not in pickle.dumps(stale)
    assert torch.equal(copy.deepcopy(ours).generate(tokens, max_new_tokens=3), expected)
    shutil.copy(folder / "model.safetensors", bucket.root / "new")
    (bucket.root / "new").replace(folder / "model.safetensors")
    with pytest.raises(shardload.SourceChangedError):
        stale.generate(tokens, max_new_tokens=3, use_mtp=True)


def test_tensors_that_the_model_has_no_place_for_are_not_kept(bucket, monkeypatch):
    pretrained.save(tiny(num_hidden_layers=12), bucket.folder / "model")
    kept, take = set(), Feed.take
    monkeypatch.setattr(Feed, "take", lambda f, name: (take(f, name), kept.update(f._arrived))[0])
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")
    from_pretrained(transformers.LlamaModel, **bucket.at("model"), num_hidden_layers=1)
    assert not kept


def test_transformers_is_as_found_during_and_after_the_call(bucket):
    folder = pretrained.save(tiny(), bucket.folder / "model")
    owners = transformers.modeling_utils, transformers.core_model_loading, LlamaForCausalLM
    owners += transformers.PreTrainedModel, transformers.models.auto.auto_factory
    AutoModelForCausalLM.from_pretrained(folder)
    before, during = [dict(vars(owner)) for owner in owners], []

    def progress(done, total):
        during.append([dict(vars(owner)) for owner in owners])

    gc.disable()
    try:
        model = from_pretrained(AutoModelForCausalLM, **bucket.at("model"), progress=progress)
        assert during and all(seen == before for seen in during)
        assert vars(model).keys() == vars(AutoModelForCausalLM.from_pretrained(folder)).keys()
        weight = weakref.ref(model.lm_head.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()
    gc.collect()
    assert not [c for c in LlamaForCausalLM.__subclasses__() if c.__name__ == "LlamaForCausalLM"]

"""`from_pretrained` from a bucket, against Transformers' own load of a local copy."""

import functools
import json
import threading

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoModelForSeq2SeqLM

import shardload
from shardload import Config
from shardload._hosts.transformers.pending import Feed
from shardload.transformers import from_pretrained
from tests.support import pretrained
from tests.support.bucket import patient
from tests.support.cases import flip
from tests.support.compare import assert_same, raw

CLASSES = {
    "llama": AutoModelForCausalLM,
    "tied": transformers.LlamaForCausalLM,
    "mixtral": AutoModelForCausalLM,
    "t5": AutoModelForSeq2SeqLM,
    "bert": AutoModelForMaskedLM,
    "base": transformers.LlamaForSequenceClassification,
}


def put(bucket, name="llama", at="model", **options):
    return pretrained.save(pretrained.built(name), bucket.folder / at, **options)


def both(cls, bucket, at="model", **options):
    """Ours and Transformers' own. They make up the same values for what the files lack."""
    torch.manual_seed(5)
    ours = from_pretrained(cls, **bucket.at(at), shardload_config=patient(), **options)
    torch.manual_seed(5)
    return ours, cls.from_pretrained(bucket.folder / at, **options)


def assert_same_model(ours, theirs):
    assert type(ours) is type(theirs)
    assert_same(dict(ours.state_dict()), dict(theirs.state_dict()), layout=False)
    assert [name for name, _ in ours.named_parameters()] == [
        n for n, _ in theirs.named_parameters()
    ]
    assert torch.equal(pretrained.logits(ours), pretrained.logits(theirs))
    assert ours.config.to_diff_dict() == theirs.config.to_diff_dict()
    assert getattr(ours, "generation_config", None) == getattr(theirs, "generation_config", None)


@functools.lru_cache(1)
def large(name):
    """Each file costs up to 0.4 MB more than its size, for its header and the store's checksum."""
    return pretrained.built(name, vocab_size=200_000)


@pytest.mark.parametrize("is_sharded", [False, True], ids=["single", "sharded"])
@pytest.mark.parametrize("as_bin", [False, True], ids=["safetensors", "bin"])
@pytest.mark.parametrize("name", CLASSES, scope="module")
def test_state_and_logits_equal_transformers_own(name, as_bin, is_sharded, bucket):
    layout = {"as_bin": as_bin, "is_sharded": is_sharded, "shard_size": "20MB"}
    folder = pretrained.save(large(name), bucket.folder / "model", **layout)
    assert len(list(folder.glob("*.index.json"))) == is_sharded
    (ours, our_info), (theirs, info) = both(CLASSES[name], bucket, output_loading_info=True)
    assert_same_model(ours, theirs)
    assert (our_info, ours.name_or_path) == (info, "s3://bucket/model")
    assert bucket.take_counts()["bytes"] <= 1.02 * pretrained.size_of(folder)


@pytest.mark.hub
def test_a_real_model_from_the_hub(bucket, gpt2_folder):
    (bucket.folder / "model").symlink_to(gpt2_folder)
    assert_same_model(*both(AutoModelForCausalLM, bucket))
    assert bucket.take_counts()["bytes"] <= 1.02 * pretrained.size_of(bucket.folder / "model")


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.bfloat16},
        {"device_map": "cpu", "attn_implementation": "eager"},
        {"num_hidden_layers": 1, "use_cache": False},
        {"vocab_size": 3000, "ignore_mismatched_sizes": True},
        {"variant": "old", "subfolder": "inner"},
        {"use_safetensors": False},
        {"config": pretrained.built("mixtral", rms_norm_eps=0.5).config},
        {"generation_config": transformers.GenerationConfig(max_length=7)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_keywords_pass_through(options, bucket):
    model = pretrained.built("mixtral")
    model.generation_config.max_new_tokens = 3
    folder = bucket.folder / "model" / options.get("subfolder", "")
    pretrained.save(pretrained.built("mixtral", seed=1), folder, as_bin=True)
    model.save_pretrained(folder, max_shard_size="4MB", variant=options.get("variant"))
    for cls in (AutoModelForCausalLM, transformers.MixtralForCausalLM):
        assert_same_model(*both(cls, bucket, **options))


def test_an_old_config_gives_no_dtype_and_holds_the_generation_settings(bucket):
    folder = pretrained.save(pretrained.built("llama").half(), bucket.folder / "model")
    settings = json.loads((folder / "config.json").read_text()) | {"num_beams": 3, "dtype": None}
    (folder / "config.json").write_text(json.dumps(settings))
    (folder / "generation_config.json").unlink()
    ours, theirs = both(AutoModelForCausalLM, bucket)
    assert_same_model(ours, theirs)
    assert (ours.dtype, ours.generation_config.num_beams) == (torch.half, 3)


def test_the_language_model_of_a_multimodal_checkpoint(bucket):
    text = {"vocab_size": 2000, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "layer_types": ["full_attention"]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(bucket.folder / "model")
    assert_same_model(*both(AutoModelForCausalLM, bucket))


@pytest.mark.parametrize(
    ("layout", "is_checked", "is_read"),
    [
        ({}, False, False),
        ({}, True, True),
        ({"as_bin": True}, True, False),
        ({"is_sharded": True, "shard_size": "500KB"}, True, False),
    ],
    ids=["unchecked", "one checksum for all", "bin", "shards"],
)
def test_what_no_rank_wants_is_read_only_for_a_checksum(layout, is_checked, is_read, ranks, bucket):
    def load(where, folder):
        reports, cls, config = [], AutoModelForCausalLM, patient(stream_bytes="1MiB")
        ours = from_pretrained(cls, **where, shardload_config=config, on_report=reports.append)
        assert_same_model(ours, cls.from_pretrained(folder))
        return reports[0]

    model = pretrained.built("llama")
    model.tower = torch.nn.ParameterList(torch.randn(100_000) for _ in range(40))
    folder = pretrained.save(model, bucket.folder / "model", **layout)
    if is_checked:
        bucket.keep_checksums()
    for report in (load(where := bucket.at("model"), folder), *ranks(3).run(load, where, folder)):
        assert report.checksum == ("verified" if is_checked else "unavailable")
        assert (report.bytes_read > pretrained.size_of(folder) - 10_000_000) == is_read


def test_offloading_to_disk(bucket, tmp_path):
    folder = put(bucket, "mixtral")
    inner = "embed_tokens", "layers.0", "norm", "rotary_emb"
    devices = {"model.layers.1": "disk", "lm_head": "cpu"} | {f"model.{n}": "cpu" for n in inner}
    cls, where = AutoModelForCausalLM, bucket.at("model")
    ours = from_pretrained(cls, **where, device_map=devices, offload_folder=tmp_path / "ours")
    theirs = cls.from_pretrained(folder, device_map=devices, offload_folder=tmp_path / "theirs")
    assert ours.model.layers[1].input_layernorm.weight.is_meta
    torch.testing.assert_close(pretrained.logits(ours), pretrained.logits(theirs))


def test_few_tensors_wait_for_transformers_to_ask(bucket, monkeypatch):
    """The file has layers 10 to 19 before layer 2, and Transformers asks in numerical order."""
    pretrained.save(pretrained.built("llama", num_hidden_layers=20), bucket.folder / "model")
    waiting, pull = [], Feed._pull
    monkeypatch.setattr(
        Feed, "_pull", lambda feed: (waiting.append(len(feed._arrived)), pull(feed))[1]
    )
    from_pretrained(AutoModelForCausalLM, **bucket.at("model"))
    assert len(waiting) > 180 and max(waiting) < 9


@pytest.mark.parametrize("scheme", ["s3", "gs", "http", "file"])
def test_a_file_in_the_uri_or_in_the_config(scheme, bucket):
    folder = put(bucket)
    (folder / "model.safetensors").rename(folder / "last.safetensors")
    expected = pretrained.logits(pretrained.built("llama"))

    def load(name="model", **changes):
        settings = json.loads((folder / "config.json").read_text()) | changes
        (folder / "config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
        try:
            return pretrained.logits(
                from_pretrained(AutoModelForCausalLM, **bucket.at(name, scheme))
            )
        finally:
            (folder / "config.json").write_text(json.dumps(settings))

    with pytest.raises(FileNotFoundError, match=r"model\.old\.safetensors.*bucket/model.*variant="):
        from_pretrained(AutoModelForCausalLM, **bucket.at("model", scheme), variant="old")
    assert torch.equal(load("model/last.safetensors"), expected)
    assert torch.equal(load(transformers_weights="last.safetensors"), expected)
    with pytest.raises(shardload.UnsafeCheckpointError, match="outside its folder"):
        load(transformers_weights="../last.safetensors")


def test_faults_are_named_and_leave_no_threads(bucket):
    folder, where = put(bucket, as_bin=True), bucket.at("model")
    file, weight = folder / "pytorch_model.bin", pretrained.built("llama").model.norm.weight
    file.write_bytes(flip(file.read_bytes(), raw(weight)))
    with pytest.raises(shardload.CorruptCheckpointError, match=r"model\.norm\.weight"):
        from_pretrained(AutoModelForCausalLM, **where, shardload_config=Config(stream_bytes="1MiB"))
    for thread in threading.enumerate():
        if thread.name.startswith("shardload"):
            thread.join(30)
            assert not thread.is_alive()
    (folder / "config.json").write_text("{")
    with pytest.raises(shardload.CorruptCheckpointError, match=r"s3://bucket/model/config\.json"):
        from_pretrained(AutoModelForCausalLM, **where)
    with pytest.raises(FileNotFoundError, match=r"s3://bucket/absent/config\.json"):
        from_pretrained(AutoModelForCausalLM, **bucket.at("absent"))


def test_code_in_the_folder_runs_only_if_trusted(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    folder = put(bucket)
    (folder / "mine.py").write_text(
        "import transformers\n"
        "class Settings(transformers.LlamaConfig):\n    model_type = 'mine'\n"
        "class Mine(transformers.LlamaForCausalLM):\n    config_class = Settings\n"
    )
    classes = {"AutoConfig": "mine.Settings", "AutoModelForCausalLM": "mine.Mine"}
    settings = json.loads((folder / "config.json").read_text())
    bucket.put(
        "model/config.json",
        json.dumps(settings | {"model_type": "mine", "auto_map": classes}).encode(),
    )
    with pytest.raises(ValueError, match="trust_remote_code"):
        from_pretrained(AutoModelForCausalLM, **bucket.at("model"))
    model = from_pretrained(AutoModelForCausalLM, **bucket.at("model"), trust_remote_code=True)
    assert type(model).__name__ == "Mine"
    assert torch.equal(pretrained.logits(model), pretrained.logits(pretrained.built("llama")))


@pytest.fixture
def mixtral(bucket):
    model = pretrained.built("mixtral", intermediate_size=1024)
    return pretrained.save(model, bucket.folder / "model")


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_load_into_fuses_a_mixtral_under_fsdp2(device, ranks, bucket, mixtral):
    def load(where):
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(
                transformers.AutoConfig.from_pretrained(mixtral)
            )
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
        model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (3,)))
        shardload.load_into(model, **where, config=patient())
        state = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
        expected = AutoModelForCausalLM.from_pretrained(mixtral)
        assert_same(state, dict(expected.state_dict()), layout=False)
        assert torch.equal(pretrained.logits(model.eval()), pretrained.logits(expected))

    ranks(3).run(load, bucket.at("model"))
    assert bucket.take_counts()["bytes"] <= 1.02 * pretrained.size_of(mixtral)


def test_ranks_share_one_read_and_each_others_errors(ranks, bucket, mixtral):
    def load(where, **options):
        config = patient(stream_bytes="4MiB")
        model = from_pretrained(AutoModelForCausalLM, **where, shardload_config=config, **options)
        assert_same_model(model, AutoModelForCausalLM.from_pretrained(mixtral))

    ranks(3).run(load, where := bucket.at("model"))
    assert bucket.take_counts()["bytes"] <= 1.02 * pretrained.size_of(mixtral)
    ranks(3).run(lambda: dist.get_rank() == 1 and load(where, group=False))
    outcomes = ranks(3).outcomes(lambda: load(where, dtype="auto" if dist.get_rank() else "wrong"))
    assert all(isinstance(error, Exception) and "'wrong'" in str(error) for error in outcomes)
    bucket.put("bare/config.json", (mixtral / "config.json").read_bytes())
    outcomes = ranks(3).outcomes(load, bucket.at("bare"))
    assert [type(error) for error in outcomes] == [FileNotFoundError] * 3
    ranks(3).run(load, where)


def test_transformers_own_tensor_parallelism(ranks, bucket):
    def load(where):
        plan = transformers.distributed.DistributedConfig(tp_size=3)
        model = from_pretrained(AutoModelForCausalLM, **where, distributed_config=plan)
        return model.model.layers[0].mlp.up_proj.weight.to_local().shape, pretrained.logits(model)

    sizes = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96}
    model = pretrained.built("llama", vocab_size=3000, **sizes)
    pretrained.save(model, bucket.folder / "model")
    for shape, logits in ranks(3).run(load, bucket.at("model")):
        assert shape == (64, 96)
        torch.testing.assert_close(logits, pretrained.logits(model))


@pytest.mark.parametrize("plan", [{"tp_size": 3, "ep_size": 3}, {"pp_size": 3}], ids=["ep", "pp"])
def test_a_rank_keeps_no_other_ranks_experts_or_layers(plan, ranks, bucket):
    def load(where, folder):
        def sharded():
            return {"distributed_config": transformers.distributed.DistributedConfig(**plan)}

        def local(model):
            state = model.state_dict().items()
            return {name: t.to_local() if hasattr(t, "to_local") else t for name, t in state}

        waiting, pull = [], Feed._pull
        Feed._pull = lambda feed: (waiting.append(len(feed._arrived)), pull(feed))[1]
        try:
            ours = local(from_pretrained(AutoModelForCausalLM, **where, **sharded()))
        finally:
            Feed._pull = pull
        theirs = local(AutoModelForCausalLM.from_pretrained(folder, **sharded()))
        assert_same(ours, theirs, layout=False)
        assert all(t.untyped_storage().nbytes() < t.nbytes + 64 for t in ours.values())
        return max(waiting)

    sizes = {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 96}
    sizes |= {"num_local_experts": 12, "num_hidden_layers": 3, "vocab_size": 3000}
    folder = pretrained.save(pretrained.built("mixtral", **sizes), bucket.folder / "model")
    assert max(ranks(3).run(load, bucket.at("model"), folder)) < 9

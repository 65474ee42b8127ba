"""Our loader in real vLLM, against its default loader: make test-vllm"""

import copy
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from vllm.config import LoadConfig
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader, get_bound_model_loader
from vllm.model_executor.model_loader.reload.inplace import _get_reload_loader
from vllm.plugins import load_general_plugins

import shardload
from hosts.vllm import engine
from integration.support.ranks import Ranks
from tests.support import samples
from tests.support.bucket import PATIENT
from tests.support.compare import assert_same


class Recorder(torch.nn.Module):
    def __init__(self, **attributes):
        super().__init__()
        vars(self).update(attributes)

    def load_weights(self, weights):
        self.fed = dict(sorted(weights, key=lambda pair: pair[0]))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A model's folder, and a folder with only its config."""
    root = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 4096}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4)
    transformers.LlamaForCausalLM(config).save_pretrained(root / "whole", max_shard_size="6MB")
    (root / "config").mkdir()
    shutil.copy(root / "whole/config.json", root / "config")
    return root / "whole", root / "config"


@pytest.fixture(scope="module")
def config(llama):
    return engine.config_for(llama[0])


@pytest.fixture
def in_the_bucket(llama, bucket):
    shutil.copytree(llama[0], bucket.folder / "llama")
    bucket.keep_checksums()
    return bucket.at("llama")


def loader_for(settings):
    load_general_plugins()
    return get_model_loader(LoadConfig("shardload", model_loader_extra_config=settings))


def fed_by(loader, config, folder, model):
    model_config = copy.copy(config.model_config)
    model_config.model = str(folder)
    with engine.as_a_worker(config):
        loader.load_weights(model, model_config)
    return model.fed


def test_the_entry_point_registers_our_loader():
    loader = loader_for({})
    assert type(loader).__module__ == "shardload.vllm" and isinstance(loader, BaseModelLoader)


@pytest.mark.parametrize("kind", ["safetensors", "safetensors-shards", "torch", "torch-shards"])
def test_a_model_is_fed_what_the_default_loader_feeds_it(kind, config, bucket):
    samples.write(kind, folder := bucket.folder / "saved")
    want = fed_by(DefaultModelLoader(LoadConfig()), config, folder, Recorder())
    assert len(want) == 4
    assert_same(fed_by(loader_for({}), config, folder, Recorder()), want)
    assert_same(fed_by(loader_for(bucket.at("saved")), config, "elsewhere", Recorder()), want)


def test_a_model_may_name_its_files_and_further_checkpoints(config, bucket):
    folder = bucket.folder / "saved"
    for name in ("text/a", "vision/b", "other/c", "head", "consolidated", "model"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file({name: torch.randn(3)}, folder / f"{name}.safetensors")

    def model(root):
        head = DefaultModelLoader.Source(
            str(root), None, prefix="extra.", allow_patterns_overrides=["head.safetensors"]
        )
        return Recorder(allow_patterns_overrides=["[tv]*/*.safetensors"], secondary_weights=[head])

    default = DefaultModelLoader(LoadConfig())
    want = fed_by(default, config, folder, model(folder))
    assert list(want) == ["extra.head", "text/a", "vision/b"]
    assert_same(fed_by(loader_for(bucket.at("saved")), config, "local", model("local")), want)
    want = fed_by(default, config, folder, Recorder())
    assert list(want) == ["consolidated"]
    assert_same(fed_by(loader_for({}), config, folder, Recorder()), want)


def test_only_the_wanted_weights_are_read(config, bucket):
    samples.write(
        "dcp", bucket.folder / "saved", {"model": samples.weights(), "ema": torch.ones(1)}
    )
    loader = loader_for(bucket.at("saved") | {"include": "model.a", "strip_prefix": "model."})
    assert list(fed_by(loader, config, "local", Recorder())) == ["a.bias", "a.weight"]
    draft = Recorder(is_unused_checkpoint_weight=lambda name: name != "ema")
    assert list(fed_by(loader_for(bucket.at("saved")), config, "local", draft)) == ["ema"]


def test_a_real_model_gets_the_default_loaders_parameters(llama, config, in_the_bucket):
    model = engine.model_of(engine.config_for(llama[1], in_the_bucket))
    assert_same(engine.weights_of(model), engine.weights_of(engine.model_of(config)))
    assert [report.checksum for report in get_bound_model_loader(model).reports] == ["verified"]


def test_vllm_still_notices_a_missing_weight(llama, in_the_bucket):
    with pytest.raises(ValueError, match=r"not initialized from checkpoint.*model\.norm"):
        engine.model_of(engine.config_for(llama[1], in_the_bucket | {"exclude": "model.norm"}))


def test_the_uri_is_not_for_a_draft_model_or_a_reload_from_another_path(llama, config, bucket):
    ours = engine.config_for(llama[1], bucket.at("absent"))
    loader = get_model_loader(ours.load_config)
    with engine.as_a_worker(ours):
        model = loader.load_model(ours, config.model_config)
    assert loader.reports[0].uri.startswith(str(llama[0]))
    assert _get_reload_loader(model, ours.load_config) is loader


def test_damage_is_raised_even_if_the_model_stops_early(config, bucket):
    class Hasty(Recorder):
        def load_weights(self, weights):
            self.fed = next(iter(weights))

    saved = {f"w{index}": torch.zeros(1 << 19) for index in range(8)}
    path = samples.write("safetensors", bucket.folder, saved)
    bucket.keep_checksums()
    bucket.flip_at_rest(path.name, path.stat().st_size - 1)
    loader, model = loader_for(bucket.at(path.name) | {"config": {"stream_bytes": "4MiB"}}), Hasty()
    with pytest.raises(shardload.CorruptCheckpointError, match=r"model\.safetensors"):
        fed_by(loader, config, "local", model)
    assert model.fed[0] == "w0"


@pytest.mark.parametrize("settings", [{"url": "s3://a"}, {"uri": ""}, {"weights_only": "false"}])
def test_a_mistyped_setting_is_named(settings):
    with pytest.raises(ValueError, match=f"'{next(iter(settings))}'"):
        loader_for(settings)


def test_with_tensor_parallelism_each_byte_is_read_once(llama, config, in_the_bucket, bucket):
    def load(whole, only_config, settings):
        from hosts.vllm import engine

        got = engine.weights_of(engine.model_of(engine.config_for(only_config, settings, 2)))
        assert_same(got, engine.weights_of(engine.model_of(engine.config_for(whole, ranks=2))))
        return got["lm_head.weight"]

    with Ranks(2) as ranks:
        first, second = ranks.run(load, *llama, in_the_bucket | {"config": PATIENT})
    assert first.shape == (2048, 256) and not first.equal(second)
    sizes = [path.stat().st_size for path in llama[0].glob("*.safetensors")]
    extra = bucket.take_counts()["bytes"] - sum(sizes)
    assert 0 <= extra <= len(sizes) * (1 << 20) < sum(sizes) / 3  # the first request of each file

"""The recipes of docs/serving.md, from MinIO, against the local folder: make test-diffusers"""

import re
from pathlib import Path
from unittest import mock

import diffusers
import numpy
import pytest
import s3fs
import tokenizers
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import shardload
from tests.support import minio
from tests.support.folders import contents_of

PAGE = Path(__file__).parents[2] / "docs/serving.md"
RECIPES = {
    re.findall(r"s3://bucket/(\w+)", code)[0]: code
    for code in re.findall(r"(?ms)^```python\n(.*?)^```", PAGE.read_text())
}
WORDS = ["[PAD]", "[UNK]", "the", "a", "cat", "dog", "sat", "ran"]
SIZES = {"vocab_size": len(WORDS), "hidden_size": 32, "intermediate_size": 32}
SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2}


def tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "[UNK]")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", unk_token="[UNK]", model_max_length=16
    )


def llama(folder):
    config = transformers.LlamaConfig(**SIZES, eos_token_id=None, initializer_range=1.0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder, max_shard_size="10KB")
    tokenizer().save_pretrained(folder)


def encoder(folder):
    transformers.BertModel(transformers.BertConfig(**SIZES)).save_pretrained(
        bert := f"{folder}-bert"
    )
    tokenizer().save_pretrained(bert)
    layers = [modules.Transformer(bert), modules.Pooling(32), modules.Dense(32, 8)]
    SentenceTransformer(modules=layers).save(str(folder), create_model_card=False)


def diffusion(folder):
    blocks = {"block_out_channels": (8,), "norm_num_groups": 2, "layers_per_block": 1}
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        cross_attention_dim=32,
        attention_head_dim=2,
        **blocks,
    )
    text = transformers.CLIPTextConfig(**SIZES, bos_token_id=0, eos_token_id=1)
    diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL(**blocks),
        transformers.CLIPTextModel(text),
        tokenizer(),
        unet,
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    if not minio.is_installed():
        pytest.skip("minio is not on PATH")
    with minio.serve(tmp_path_factory.mktemp("minio")) as options:
        yield options


def output_of(code):
    exec(code, scope := {})
    return numpy.array(scope["output"])


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_gives_the_outputs_of_the_local_folder(name, options, tmp_path, monkeypatch):
    torch.manual_seed(0)
    {"llama": llama, "encoder": encoder, "diffusion": diffusion}[name](folder := tmp_path / name)
    store = s3fs.S3FileSystem(**options)
    for key, data in {**contents_of(folder), "marked/": b""}.items():
        where = {"Bucket": "bucket", "Key": f"{name}/{key}"}
        store.call_s3("put_object", **where, Body=data, ChecksumAlgorithm="CRC32")
    for variable, value in {
        "AWS_ENDPOINT_URL": options["endpoint_url"],
        "AWS_ACCESS_KEY_ID": options["key"],
        "AWS_SECRET_ACCESS_KEY": options["secret"],
        "AWS_DEFAULT_REGION": "us-east-1",
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
    }.items():
        monkeypatch.setenv(variable, value)
    with mock.patch.object(shardload, "snapshot", return_value=folder):
        want = output_of(RECIPES[name])
    assert numpy.array_equal(output_of(RECIPES[name]), want)
    path = shardload.snapshot(f"s3://bucket/{name}", checksum="required")
    assert contents_of(path) == contents_of(folder)

    # None of them may take stand-ins for weights.
    if name != "diffusion":  # whose tiny parts are no weights files
        light = shardload.snapshot(f"s3://bucket/{name}", weights=False)
        refused = pytest.raises(Exception, match="incomplete metadata")
        with mock.patch.object(shardload, "snapshot", return_value=light), refused:
            output_of(RECIPES[name])

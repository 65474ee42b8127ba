"""A snapshot without weights: headers, which fail other readers and lead ours to the source."""

import json
import pickle
import shutil
import zipfile

import pytest
import safetensors.torch
import torch

import shardload
from shardload._snapshot.headers import is_weights_file
from shardload._storage import origin
from tests.support import samples
from tests.support.compare import assert_same
from tests.support.folders import contents_of, flip_once, write_model


@pytest.fixture
def light(bucket, folder, config):
    return shardload.snapshot(**bucket.at("toy"), weights=False, config=config)


@pytest.fixture
def keys(bucket):
    """Credentials alone: the folder knows the endpoint."""
    return {"storage_options": {k: bucket.storage_options("s3")[k] for k in ("key", "secret")}}


def test_it_has_each_small_file_and_the_weights_header(bucket, folder, light):
    want, got = contents_of(folder), contents_of(light)
    whole = want["model.safetensors"]
    want["model.safetensors"] = whole[: 8 + int.from_bytes(whole[:8], "little")]
    described = json.loads(got.pop(origin.FILE_NAME))
    assert got == want and described["uri"] == "s3://bucket/toy"
    assert bucket.take_counts()["bytes"] < len(whole) / 2
    with pytest.raises(safetensors.SafetensorError):
        safetensors.torch.load_file(light / "model.safetensors")


def test_no_credential_is_written(bucket, folder, config, tmp_path):
    at = bucket.at("toy")
    at["storage_options"] |= {"token": "demo-token"}
    shardload.snapshot(**at, weights=False, config=config)
    assert not any(b"demo-" in data for data in contents_of(tmp_path / "cache").values())
    options = {
        "endpoint_url": "https://me:secret@host/?secret",
        "client_kwargs": {"aws_secret_access_key": "secret", "region_name": "eu-west-1"},
        "headers": {"Authorization": "secret"},
    }
    kept = {"endpoint_url": "https://host/", "client_kwargs": {"region_name": "eu-west-1"}}
    assert origin.public_options(options) == kept


@pytest.mark.parametrize(
    ("name", "size", "is_weights"),
    [
        ("model.safetensors", 1, True),
        ("pytorch_model.fp16.bin", 1, True),
        ("unet/diffusion_pytorch_model-00003-of-00003.safetensors", 1, True),
        ("optimizer.pt", 1 << 30, True),
        ("original/model.gguf", 1 << 30, True),
        ("model.safetensors.index.json", 1, False),
        ("tokenizer.json", 1 << 30, False),
        ("spk_dict.pt", 1 << 20, False),
        ("2_Dense/model.safetensors", 1 << 30, False),
        ("speech_tokenizer/model.safetensors", 1 << 20, False),
    ],
)
def test_what_a_weights_file_is(name, size, is_weights):
    assert is_weights_file(name, size) is is_weights


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_cannot_load_a_zips_stand_in_which_has_its_pickle(mmap, bucket, config, keys):
    bucket.put("toy/pytorch_model.bin", saved := {"w": torch.randn(100_000)})
    path = (
        shardload.snapshot(**bucket.at("toy"), weights=False, config=config) / "pytorch_model.bin"
    )
    assert any(name.endswith("/data.pkl") for name in zipfile.ZipFile(path).namelist())
    assert path.stat().st_size < 2000
    with pytest.raises(RuntimeError, match="data/0"):
        torch.load(path, mmap=mmap)
    assert_same(shardload.load(path, **keys), saved)


def test_torch_cannot_load_the_stand_in_of_an_older_or_a_foreign_file(bucket, config):
    torch.save(
        {"w": torch.ones(9)}, bucket.put("toy/model.pt", b""), _use_new_zipfile_serialization=False
    )
    bucket.put("toy/model.gguf", b"GGUF" + bytes(1000))
    path = shardload.snapshot(**bucket.at("toy"), weights=False, config=config)
    for name in ("model.pt", "model.gguf"):
        with pytest.raises((RuntimeError, pickle.UnpicklingError)):
            torch.load(path / name)
    assert "s3://bucket/toy/model.gguf" in (path / "model.gguf").read_text()


def test_a_header_that_is_damaged_on_the_way_is_read_again(bucket, folder, config):
    whole = (folder / "model.safetensors").read_bytes()
    seen = flip_once(bucket, "toy/model.safetensors", whole.index(b'"pt"') + 1)
    path = shardload.snapshot(**bucket.at("toy"), weights=False, config=config)
    assert whole.startswith((path / "model.safetensors").read_bytes()) and len(seen) == 3


def test_a_truncated_weights_file_gets_no_stand_in(bucket, folder, config):
    bucket.put("toy/model.safetensors", (folder / "model.safetensors").read_bytes()[:-1])
    with pytest.raises(shardload.CorruptCheckpointError, match="safetensors is damaged"):
        shardload.snapshot(**bucket.at("toy"), weights=False, config=config)


def test_our_calls_follow_it_to_the_source(folder, light, keys, config, tmp_path):
    want = safetensors.torch.load_file(folder / "model.safetensors")
    (link := tmp_path / "link.safetensors").symlink_to(light / "model.safetensors")
    for path in (light, light / "model.safetensors", link):
        assert_same(shardload.load(path, **keys), want)
    with shardload.stream(light, **keys) as tensors:
        assert_same(dict(tensors), want)
    assert shardload.verify(light, **keys).uri == "s3://bucket/toy/model.safetensors"
    assert shardload.diff(light, folder, **keys).equal
    assert contents_of(shardload.snapshot(light, config=config, **keys)) == contents_of(folder)


def test_a_small_checkpoint_in_it_is_read_where_it_is(bucket, light):
    bucket.take_counts()
    assert list(shardload.load(light / "spk_dict.pt")) == ["voice", "none"]
    assert list(shardload.load(light / "2_Dense")) == ["w"]
    assert not bucket.take_counts()


def test_an_index_is_followed(bucket, config, keys):
    samples.write("safetensors-shards", bucket.folder / "toy/sub")
    path = shardload.snapshot(**bucket.at("toy"), weights=False, config=config) / "sub"
    want = shardload.load(bucket.folder / "toy/sub")
    for named in (path, path / "model.safetensors.index.json"):
        assert_same(shardload.load(named, **keys), want)


def test_only_the_versions_that_were_seen_are_read(folder, light, keys, config):
    write_model(folder, seed=1)
    with pytest.raises(shardload.SourceChangedError, match=r"toy/model\.safetensors was replaced"):
        shardload.load(light, **keys)
    with pytest.raises(shardload.SourceChangedError, match="after the snapshot"):
        shardload.snapshot(light, config=config, **keys)


def test_what_cannot_be_followed_is_refused_with_the_sources_name(bucket, light, keys, tmp_path):
    """A folder from elsewhere could name any host, and have credentials sent there."""
    bucket.take_counts()
    copied = shutil.copytree(light, tmp_path / "copied")
    (links := tmp_path / "links").mkdir()
    (links / "model.safetensors").symlink_to(light / "model.safetensors")
    with (light / "model.safetensors").open("rb") as handle:
        for uri in (copied, copied / "model.safetensors", links, handle):
            with pytest.raises(shardload.UnsupportedFormatError, match="in for s3://bucket/toy"):
                shardload.load(uri, **keys)
    assert not bucket.take_counts()
    shutil.copy(bucket.folder / "toy/model.safetensors", copied)
    assert list(shardload.load(copied)) == ["a", "b"]


def test_stand_ins_that_were_uploaded_are_no_model(bucket, light, config):
    shutil.copytree(light, bucket.folder / "again")
    with pytest.raises(shardload.UnsupportedFormatError, match="holds stand-ins"):
        shardload.snapshot(**bucket.at("again"), config=config)

"""safetensors, Hugging Face folders, Distributed Checkpoints and Paddle files."""

import io
import json
import os
import pickle

import pytest
import safetensors.torch
import torch

import shardload
from tests.support import samples
from tests.support.compare import assert_same
from tests.support.samples import by_name, paddle_tensor, weights


@pytest.mark.parametrize("scheme", ["file", "s3", "gs", "http"])
@pytest.mark.parametrize("kind", samples.FORMATS)
def test_every_format_works_through_every_call_from_every_store(kind, scheme, bucket):
    path = samples.write(kind, bucket.folder / "ckpt")
    where = bucket.at(path.relative_to(bucket.folder).as_posix(), scheme)
    assert_same(by_name(shardload.load(**where)), weights())
    described = {name: (t.shape, t.dtype) for name, t in shardload.inspect(**where).tensors.items()}
    assert described == {name: (t.shape, t.dtype) for name, t in weights().items()}
    status = "verified" if kind in samples.WITH_CHECKSUMS else "unavailable"
    assert shardload.verify(**where).checksum == status
    blank = {name: torch.zeros_like(tensor) for name, tensor in weights().items()}
    shardload.load_into(blank, **where)
    assert_same(blank, weights())


def test_safetensors_dtypes_equal_the_librarys():
    names = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32"
    names += " float64 complex64 float8_e4m3fn float8_e5m2"
    raw = torch.arange(48, dtype=torch.uint8)
    state = {
        n: (raw % 2 if n == "bool" else raw.clone()).view(getattr(torch, n)) for n in names.split()
    }
    state |= {"empty": torch.empty(0, 3), "scalar": torch.tensor(2.0)}
    data = safetensors.torch.save(state, metadata={"format": "pt"})
    assert_same(by_name(shardload.load(io.BytesIO(data))), by_name(state))
    with pytest.raises(shardload.CorruptCheckpointError, match="truncated"):
        shardload.load(io.BytesIO(data[:-1]))


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: f"\n\n {text}\n\n".encode(),
        lambda text: text.replace('"model-', '"./model-').encode(),
    ],
    ids=["crlf", "bom", "utf-16", "blank-lines", "dot-slash"],
)
def test_an_index_as_editors_save_it(encode, tmp_path):
    index = samples.write_shards(tmp_path, weights(), "safetensors")
    index.write_bytes(encode(index.read_text()))
    assert_same(shardload.load(tmp_path), weights())


@pytest.mark.parametrize(
    ("shard", "error", "cause"),
    [
        ("gone.safetensors", FileNotFoundError, "missing shard.*gone"),
        ("../outside.safetensors", shardload.UnsafeCheckpointError, "outside its folder"),
        ("/etc/hostname", shardload.UnsafeCheckpointError, "outside its folder"),
        ("model-00002-of-00002.safetensors", shardload.CorruptCheckpointError, "lacks it"),
    ],
)
def test_an_index_that_names_the_wrong_shard(shard, error, cause, tmp_path):
    index = samples.write_shards(tmp_path, weights(), "safetensors")
    parsed = json.loads(index.read_text())
    parsed["weight_map"]["a.bias"] = shard
    index.write_text(json.dumps(parsed))
    with pytest.raises(error, match=cause):
        shardload.load(tmp_path)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["config.json"], r"no checkpoint.*config\.json"),
        (["a.pt", "b.pt"], "several checkpoints"),
        (["__0_0.distcp"], "did not finish"),
        (["model-00001-of-00002.safetensors"], "no index"),
    ],
)
def test_a_folder_that_is_not_one_checkpoint(names, cause, tmp_path):
    for name in names:
        (tmp_path / name).write_text("{}")
    with pytest.raises(shardload.UnsupportedFormatError, match=cause):
        shardload.load(tmp_path)


def test_an_index_with_a_comment(tmp_path):
    index = samples.write_shards(tmp_path, weights(), "safetensors")
    index.write_text("// exported\n" + index.read_text())
    with pytest.raises(shardload.UnsupportedFormatError, match="comment"):
        shardload.load(tmp_path)


def test_a_distributed_checkpoint_keeps_its_nesting(tmp_path):
    state = {"model": weights(), "step": 7, "groups": [{"lr": 0.1, "betas": (0.9, 0.99)}]}
    assert_same(shardload.load(samples.write("dcp", tmp_path, state)), state)


def test_dcp_metadata_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = samples.write("dcp", tmp_path / "ckpt") / ".metadata"
    metadata = pickle.loads(path.read_bytes())
    metadata.planner_data = Trap()
    path.write_bytes(pickle.dumps(metadata))
    with pytest.raises(shardload.UnsafeCheckpointError, match="mkdir"):
        shardload.load(path.parent)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("year", [2017, 2025])
@pytest.mark.parametrize("lod", [[], [[0, 1, 2], [0, 2, 5]]])
def test_paddle_tensors_in_both_layouts(year, lod):
    for tensor in (torch.randn(5, 300), torch.tensor(3), torch.empty(0, 2), torch.ones(3).bool()):
        loaded = shardload.load(io.BytesIO(paddle_tensor(tensor, lod, year=year)))
        assert torch.equal(loaded, tensor)
        assert getattr(loaded, "lod", []) == lod


def test_paddle_names_from_a_protobuf_model(tmp_path):
    path = samples.write("paddle", tmp_path)
    (tmp_path / "model.json").unlink()
    with pytest.raises(shardload.UnsupportedFormatError, match="not their names"):
        shardload.load(path)
    (tmp_path / "model.pdmodel").write_bytes(samples.paddle_program(weights()))
    assert_same(shardload.load(path), weights())


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (paddle_tensor(torch.ones(2), version=1), "version 1"),
        (paddle_tensor(torch.ones(2), code=99), "dtype 99"),
        (paddle_tensor(torch.ones(2)).replace(b"\x10\x02", b"\x17\x02"), "descriptor"),
        (paddle_tensor(torch.ones(2))[:-1], "truncated"),
    ],
    ids=["version", "dtype", "descriptor", "truncated"],
)
def test_a_bad_paddle_file(data, cause):
    with pytest.raises(shardload.ShardloadError, match=cause):
        shardload.load(io.BytesIO(data))

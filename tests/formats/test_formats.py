"""safetensors, Hugging Face folders and Paddle files, and what holds for every format."""

import io
import json
import zipfile

import pytest
import safetensors.torch
import torch

import shardload
from shardload._types.manifest import Record
from tests.support import samples
from tests.support.compare import assert_same
from tests.support.samples import by_name, paddle_tensor, weights


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [
        (kind, scheme)
        for kind in samples.FORMATS
        for scheme in ("file", "s3", "gs", "http")
        if scheme != "http" or kind not in samples.NEED_A_LISTING
    ],
)
def test_every_format_works_through_every_call_from_every_store(kind, scheme, bucket):
    path = samples.write(kind, bucket.folder / "ckpt")
    where = bucket.at(path.relative_to(bucket.folder).as_posix(), scheme)
    assert_same(by_name(shardload.load(**where)), weights())
    described = {name: (t.shape, t.dtype) for name, t in shardload.inspect(**where).tensors.items()}
    assert described == {name: (t.shape, t.dtype) for name, t in weights().items()}
    status = "verified" if kind in samples.WITH_CHECKSUMS else "unavailable"
    assert shardload.verify(**where).checksum == status
    assert_same(by_name(dict(shardload.stream(**where))), weights())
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


def test_safetensors_f4_is_held_in_pairs():
    def file(shape):
        header = json.dumps({"w": {"dtype": "F4", "shape": shape, "data_offsets": [0, 3]}}).encode()
        return io.BytesIO(len(header).to_bytes(8, "little") + header + b"abc")

    assert shardload.load(file([3, 2]))["w"].view(torch.uint8).tolist() == [[97], [98], [99]]
    with pytest.raises(shardload.UnsupportedFormatError, match="even last dimension"):
        shardload.load(file([2, 3]))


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


def test_an_index_with_a_comment(tmp_path):
    index = samples.write_shards(tmp_path, weights(), "safetensors")
    index.write_text("// exported\n" + index.read_text())
    with pytest.raises(shardload.UnsupportedFormatError, match="comment"):
        shardload.load(tmp_path)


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


@pytest.mark.parametrize("is_last", [False, True])
def test_a_damaged_name_in_a_zips_directory_hides_no_record(is_last, tmp_path):
    torch.save({"a": torch.ones(2), "b": torch.zeros(2)}, saved := io.BytesIO())
    path, hidden = tmp_path / "big.pt", (b"byteorder", b"data.pkl", b"data/0", b"data/1")
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(path, "w") as target:
        for name in sorted(source.namelist(), key=lambda n: is_last and "byteorder" in n):
            target.writestr(name, b"big" if "byteorder" in name else source.read(name))
    intact = path.read_bytes()
    assert shardload.inspect(path).byteorder == "big"
    for name in (b"archive/" + name for name in hidden):
        for at in range(start := intact.rindex(name), start + len(name)):
            path.write_bytes(intact[:at] + bytes([intact[at] ^ 1]) + intact[at + 1 :])
            with pytest.raises(shardload.CorruptCheckpointError):
                shardload.load(path)


def test_a_sound_pickle_that_is_not_understood_is_unsupported(tmp_path):
    torch.save({}, saved := io.BytesIO())
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(tmp_path / "a.pt", "w") as target:
        for name in source.namelist():  # a persistent id that is only the number 1
            target.writestr(name, b"\x80\x02K\x01Q." if "data.pkl" in name else source.read(name))
    with pytest.raises(shardload.UnsupportedFormatError, match="matches its checksum"):
        shardload.load(tmp_path / "a.pt")


@pytest.mark.parametrize("kind", samples.FORMATS)
def test_a_parsers_own_failure_is_unsupported_in_every_format(kind, tmp_path, monkeypatch):
    path = samples.write(kind, tmp_path)
    monkeypatch.setattr(Record, "__new__", lambda *_, **__: iter(None))
    with pytest.raises(shardload.UnsupportedFormatError, match=f"{tmp_path}.*not iterable"):
        shardload.load(path)

"""The CRCs in the metadata of the safetensors files that `save` writes."""

import json
import zlib

import pytest
import safetensors
import safetensors.torch
import torch

import shardload
from shardload import CorruptCheckpointError, UnsupportedFormatError
from tests.support.bucket import patient
from tests.support.compare import raw
from tests.support.simulated import run_ranks

STATE = {"b": torch.tensor([1, 2], dtype=torch.uint8), "a": torch.tensor([[1.0, -2.0]])}
HEADER = (
    b'{"__metadata__":{"shardload.crc32.v1":"%s","format":"pt"},'
    b'"a":{"dtype":"F32","shape":[1,2],"data_offsets":[0,8]},'
    b'"b":{"dtype":"U8","shape":[2],"data_offsets":[8,10]}}'
)
CRCS = b"feb2851d,c3872656,b6cc4292"
DATA = b"\0\0\x80\x3f\0\0\0\xc0\x01\x02"
VERSION_1 = (4088).to_bytes(8, "little") + (HEADER % CRCS).ljust(4088) + DATA
WAY_OUT = r"another tool changed it and kept the old CRCs.*checksum=False"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").mkdir()
    (path := tmp_path / "model/x.safetensors").write_bytes(VERSION_1)
    return path


def loaded(uri, **options):
    reports = []
    tensors = shardload.load(uri, on_report=reports.append, **options)
    return described(tensors), reports[0].checksum


def described(tensors):
    return {name: (t.dtype, t.shape, raw(t)) for name, t in tensors.items()}


def test_the_stored_format_is_pinned(path, tmp_path):
    """Files of this form exist. A change needs a new key, and this one must still be read."""
    header = (HEADER % b"").ljust(4088 - len(CRCS))
    assert b",".join(b"%08x" % zlib.crc32(x) for x in (header, DATA[:8], DATA[8:])) == CRCS
    assert loaded(path, checksum="required") == (described(STATE), "verified")
    shardload.save(STATE, tmp_path / "new.safetensors")
    assert (tmp_path / "new.safetensors").read_bytes() == VERSION_1
    shardload.save(STATE, tmp_path / "shards", format="safetensors", max_shard_size=99)
    shard = (tmp_path / "shards/model-00001-of-00001.safetensors").read_bytes()
    assert b'"format":"pt","shardload.save":"0000000000000000"}' in shard


def test_a_later_version_loads_unchecked(path):
    path.write_bytes(VERSION_1.replace(b".v1", b".v2"))
    assert loaded(path) == (described(STATE), "unavailable")


def test_no_flipped_bit_gives_a_wrong_tensor(path):
    key = range(start := VERSION_1.index(b"shardload"), start + len("shardload.crc32.v1"))
    for at in [*range(8 + len(HEADER % CRCS) + 1), *range(4094, len(VERSION_1))]:
        data = bytearray(VERSION_1)
        data[at] ^= 1 << at % 3
        path.write_bytes(data)
        if at in key:
            assert loaded(path) == (described(STATE), "unavailable")
        else:
            with pytest.raises((CorruptCheckpointError, UnsupportedFormatError)):
                shardload.load(path)


@pytest.mark.parametrize(
    ("old", "new"), [(b'"a"', b'"c"'), (b"F32", b"I32"), (b"[1,2]", b"[2,1]"), (b"\xc0", b"\x40")]
)
def test_a_change_in_place_names_both_causes_and_a_way_to_load(old, new, path):
    path.write_bytes(VERSION_1.replace(old, new))
    with pytest.raises(CorruptCheckpointError, match=WAY_OUT):
        shardload.load(path)
    want = described(safetensors.torch.load_file(path))
    assert loaded(path, checksum=False) == (want, "off")


@pytest.mark.parametrize(
    "change",
    [lambda t: {n: v + 1 for n, v in t.items()}, lambda t: {"c": t["a"].half()}],
    ids=["values", "names"],
)
def test_a_file_that_copied_the_metadata_is_an_ordinary_file(change, path):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = change(STATE)
    safetensors.torch.save_file(tensors, path, metadata)
    assert loaded(path) == (described(tensors), "unavailable")
    # Even if its data happens to start on a page.
    room = 4088 - len(path.read_bytes()[8:].rpartition(b"}}")[0]) - len('}},"x":""')
    safetensors.torch.save_file(tensors, path, metadata | {"x": " " * room})
    assert path.read_bytes()[:8] == VERSION_1[:8]
    assert loaded(path) == (described(tensors), "unavailable")


def test_so_is_one_from_a_tool_that_pads_its_own_headers_to_a_page(path):
    header = json.loads(HEADER % CRCS)
    header["__metadata__"]["title"] = "edited"
    path.write_bytes(VERSION_1[:8] + json.dumps(header).encode().ljust(4088) + DATA)
    assert loaded(path) == (described(STATE), "unavailable")


def test_a_stream_yields_no_damaged_tensor(tmp_path):
    state = {str(n): torch.full((2000,), n + 0.5) for n in range(8)}
    shardload.save(state, path := tmp_path / "x.safetensors")
    path.write_bytes(path.read_bytes().replace(raw(state["5"]), bytes(8000)))
    seen = {}
    with pytest.raises(CorruptCheckpointError) as caught:
        seen.update(shardload.stream(path, config=shardload.Config(stream_bytes=16 << 10)))
    assert (caught.value.tensors, "0" in seen, "5" in seen) == (("5",), True, False)


def test_ranks_that_share_a_tensor_verify_it(tmp_path):
    shardload.save({"w": torch.rand(9, 99)}, path := tmp_path / "x.safetensors")
    shards = run_ranks(3, lambda group: shardload.load_shard(path, group=group, split="rows"))
    assert shards[0].report.checksum == "verified"


@pytest.mark.parametrize("near", [b'a":', b"32", CRCS[-1:] + b'","format'])
def test_a_header_that_is_damaged_on_the_way_is_read_again(near, bucket):
    bucket.put("x.safetensors", VERSION_1)
    flips = [VERSION_1.rindex(near)]

    def flip_once(request):
        request.flip_at = flips.pop() if flips else None

    bucket.intercept = flip_once
    assert loaded(**bucket.at("x.safetensors"), config=patient()) == (described(STATE), "verified")
    assert not flips


def test_a_snapshot_checks_them_where_the_store_has_no_checksum(path, tmp_path):
    def take(cache, **options):
        config = shardload.Config(cache_dir=tmp_path / cache)
        return (shardload.snapshot(path.parent, config=config, **options) / path.name).read_bytes()

    assert take("sound", checksum="required") == VERSION_1
    for damaged in VERSION_1[:-1] + b"\3", VERSION_1.replace(b"F32", b"I32"):
        path.write_bytes(damaged)
        with pytest.raises(CorruptCheckpointError, match=WAY_OUT):
            take("damaged")
    assert take("unchecked", checksum=False) == damaged


def test_a_folder_that_was_exported_without_crcs_still_opens(tmp_path):
    header = HEADER.replace(b'"shardload.crc32.v1":"%s",', b"")
    header += b" " * (-len(header) % 8)
    shard = "model-00001-of-00001.safetensors"
    (tmp_path / shard).write_bytes(len(header).to_bytes(8, "little") + header + DATA)
    index = {"metadata": {"total_size": 10}, "weight_map": dict.fromkeys("ab", shard)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    assert loaded(tmp_path) == (described(STATE), "unavailable")

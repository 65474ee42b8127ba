"""`shardload.load` as a replacement for `torch.load`."""

import argparse
import collections
import dataclasses
import enum
import io
import json
import pickle
import subprocess
import sys
import zipfile
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from torch.serialization import LoadEndianness
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.serialization import config as torch_config

import shardload
from tests.support.cases import CASES, big_endian, change, flip, save
from tests.support.compare import assert_same


class Tagged(torch.Tensor):
    pass


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass(slots=True)
class Settings:
    rate: float
    mask: torch.Tensor


Point = collections.namedtuple("Point", "x y")


def load(data, *args, **kwargs):
    return shardload.load(io.BytesIO(data), *args, **kwargs)


def report_of(source, **kwargs):
    reports = []
    shardload.load(source, on_report=reports.append, **kwargs)
    return reports[0]


def test_importing_needs_neither_ray_nor_s3fs(tmp_path):
    torch.save(torch.ones(2), tmp_path / "x.pt")
    code = (
        "import sys, shardload; assert 'torch' not in sys.modules;"
        "[getattr(shardload, name) for name in shardload.__all__];"
        "shardload.plan(shardload.inspect(sys.argv[1]), 2); shardload.load(sys.argv[1]);"
        "assert not {'ray', 's3fs', 'gcsfs'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "x.pt"], check=True)


def test_an_adapter_is_imported_when_it_is_first_named():
    code = (
        "import sys, shardload; assert 'shardload.dcp' not in sys.modules;"
        "shardload.dcp.Reader; assert 'shardload.transformers' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_map_location_in_every_form():
    data, plain = CASES["cuda_refused"].data, CASES["plain"].expected()
    tags = []

    def keep(storage, tag):
        tags.append(tag)
        return storage

    for where in ("cpu", torch.device("cpu"), {"cuda:3": "cpu"}, keep):
        assert_same(load(data, where), plain)
    assert tags == ["cuda:3", "cuda:3"]
    assert_same(load(CASES["plain"].data, lambda storage, tag: None), plain)
    assert load(data, lambda storage, tag: storage.clone().fill_(0))["b"].tolist() == [0] * 7


def test_meta_reads_no_data():
    assert load(CASES["be_float32"].data, "meta").is_meta
    assert report_of(io.BytesIO(CASES["plain"].data), map_location="meta").bytes_read == 0


@pytest.mark.parametrize("legacy", [False, True])
def test_a_file_object_is_read_from_its_position(legacy):
    file = io.BytesIO(b"prefix" + save(torch.ones(3), legacy))
    file.seek(6)
    assert shardload.load(file).tolist() == [1, 1, 1]


def test_legacy_checkpoints_can_follow_each_other():
    file = io.BytesIO(save(torch.ones(1), True) + save(torch.zeros(1), True))
    assert [shardload.load(file).item() for _ in range(2)] == [1, 0]


def test_paths_as_people_type_them(tmp_path, monkeypatch):
    path = tmp_path / "my model [1]?.pt"
    torch.save(torch.ones(1), path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    for uri in (path, path.name, f"~/{path.name}", f"file://{path}", tmp_path):
        assert shardload.load(uri).item() == 1
    with pytest.raises(FileNotFoundError, match=r"absent\.pt"):
        shardload.load("absent.pt")


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_trusted_objects_are_rebuilt_as_pickle_would(protocol):
    cycle = [torch.ones(2)]
    cycle.append(cycle)
    module = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
    saved = {
        "objects": [Colour.RED, Point(1, torch.ones(1)), argparse.Namespace(a=torch.ones(2))],
        "containers": [collections.deque([1, 2]), collections.defaultdict(list, a=[torch.ones(1)])],
        "numpy": [np.arange(6).reshape(2, 3), np.float32(2), np.random.get_state()],
        "module": module,
        "cycle": cycle,
        "slots": Settings(0.1, torch.ones(1)),
        "sets": [frozenset({1, (2, 3)}), range(3), b"", 10**30],
    }
    data = save(saved, pickle_protocol=protocol)
    loaded = load(data, pickle_module=pickle)
    expected = torch.load(io.BytesIO(data), weights_only=False)
    assert_same(loaded, expected)
    assert loaded["cycle"][1] is loaded["cycle"]
    assert torch.equal(loaded["module"](torch.ones(2)), module(torch.ones(2)))


def test_a_pickle_module_can_rename_classes():
    class Renaming(pickle.Unpickler):
        def find_class(self, module, name):
            return Tagged if name == "Namespace" else super().find_class(module, name)

    module = mock.Mock(Unpickler=Renaming)
    assert load(save(argparse.Namespace), pickle_module=module) is Tagged
    with pytest.raises(ValueError, match="weights_only=False"):
        load(save(1), pickle_module=module, weights_only=True)


def test_the_allow_list_is_torchs():
    tagged = torch.ones(3).as_subclass(Tagged)
    tagged.note = "kept"
    pair = TwoTensor(torch.ones(2), torch.zeros(2))
    data = save({"t": tagged, "args": argparse.Namespace(lr=1), "pair": pair})
    with pytest.raises(shardload.UnsafeCheckpointError, match=r"Namespace.*Tagged.*safe_globals"):
        load(data)
    with torch.serialization.safe_globals([Tagged, argparse.Namespace, TwoTensor]):
        loaded = load(data)
    assert (type(loaded["t"]), loaded["t"].note, loaded["args"].lr) == (Tagged, "kept", 1)
    assert (loaded["pair"].a.tolist(), loaded["pair"].b.tolist()) == ([1, 1], [0, 0])


def test_a_jagged_tensor():
    jagged = torch.nested.nested_tensor([torch.ones(2, 3), torch.zeros(1, 3)], layout=torch.jagged)
    assert [t.tolist() for t in load(save(jagged)).unbind()] == [
        t.tolist() for t in jagged.unbind()
    ]


def test_python_2_text_follows_encoding():
    data = change(save("x"), "data.pkl", lambda _: b"\x80\x02U\x01\xe9.")
    assert load(data, encoding="latin1") == "\xe9"
    with pytest.raises(shardload.UnsupportedFormatError, match="latin1"):
        load(data)


def test_a_file_with_no_byteorder_mark():
    values = torch.arange(1.0, 5.0)
    data = change(big_endian(save(values), 4), "byteorder", lambda _: None)
    assert not torch.equal(load(data), values)
    assert torch.equal(load(data, byteorder="big"), values)
    with torch_config.patch({"load.endianness": LoadEndianness.BIG}):
        assert torch.equal(load(data), values)
        assert torch.equal(load(save(values)), values), "a mark wins"
    with mock.patch("sys.byteorder", "big"), pytest.warns(UserWarning, match="no byteorder mark"):
        shardload.inspect(io.BytesIO(data))
    with pytest.raises(ValueError, match="byteorder"):
        load(data, byteorder="middle")


def test_mmap_shares_the_file_and_never_writes_to_it(tmp_path):
    path = tmp_path / "x.pt"
    torch.save({"w": torch.ones(1 << 16)}, path)
    before, reports = path.read_bytes(), []
    tensor = shardload.load(path, mmap=True, on_report=reports.append)["w"]
    assert (reports[0].checksum, reports[0].bytes_read) == ("off", 0)
    assert str(path) in {region.path for region in psutil.Process().memory_maps()}
    tensor.zero_()
    assert path.read_bytes() == before
    assert report_of(path, mmap=True, checksum=True).checksum == "verified"
    path.write_bytes(flip(before, torch.ones(4).numpy().tobytes()))
    with pytest.raises(shardload.CorruptCheckpointError):
        shardload.load(path, mmap=True, checksum=True)


def test_the_report_claims_only_what_was_checked():
    def status(data, **kwargs):
        return report_of(io.BytesIO(data), **kwargs).checksum

    flat = torch.arange(100.0)
    assert status(CASES["plain"].data) == "verified"
    assert status(CASES["plain"].data, checksum=False) == "off"
    assert status(CASES["flipped_data_byte"].data, checksum=False) == "off"
    assert status(CASES["crc_disabled"].data) == "unavailable"
    assert status(CASES["legacy_views"].data) == "unavailable"
    assert status(save({"a": flat[:50], "b": flat[50:]}), include="a") == "partial"


def test_a_report_prints_and_exports(tmp_path):
    report = report_of(io.BytesIO(CASES["plain"].data))
    assert "slowest: rank 0" in str(report)
    assert "% reading" in str(report)
    assert json.loads(json.dumps(report.to_dict()))["ranks"][0]["bytes_read"] == report.bytes_read
    report.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(e["args"]["bytes"] for e in events if e["ph"] == "X") == report.bytes_read


def test_a_file_saved_without_its_data_says_so(tmp_path):
    with torch.serialization.skip_data():
        torch.save({"w": torch.ones(100)}, tmp_path / "x.pt")
    with pytest.raises(shardload.CorruptCheckpointError, match="skip_data"):
        shardload.load(tmp_path / "x.pt")


def test_a_local_header_that_contradicts_the_directory_is_noticed():
    data = bytearray(CASES["plain"].data)
    header = zipfile.ZipFile(io.BytesIO(data)).getinfo("archive/data/0").header_offset
    data[header + 28] += 1
    with pytest.raises(shardload.CorruptCheckpointError, match=r"data/0.*header"):
        load(bytes(data), checksum=False)


def test_progress_rises_to_the_total_and_logs_stay_silent(bucket, capfd):
    bucket.put("x.pt", {"w": torch.ones(1 << 20)})
    bucket.bytes_per_s, seen = 4e6, []
    shardload.load(**bucket.at("x.pt", "http"), progress=lambda *pair: seen.append(pair))
    assert seen == sorted(seen)
    assert seen[-1] == (4 << 20, 4 << 20)
    shardload.load(bucket.folder / "x.pt")
    assert capfd.readouterr() == ("", "")


def test_loaded_tensors_are_ordinary(tmp_path):
    torch.save({"w": torch.nn.Parameter(torch.ones(1 << 16))}, tmp_path / "x.pt")
    with torch.device("meta"):
        weight = shardload.load(tmp_path / "x.pt")["w"]
    weight.sum().backward()
    assert (weight.is_leaf, weight.grad.sum()) == (True, 1 << 16)
    assert_same(torch.load(io.BytesIO(save(weight))), weight)
    assert weight.detach().share_memory_().sum() == 1 << 16


def test_offsets_are_those_of_the_zip_and_may_pass_4_gib(tmp_path):
    path = tmp_path / "huge.pt"
    with torch.serialization.skip_data():  # leaves holes, so it takes no room
        torch.save([torch.empty(n, dtype=torch.uint8) for n in (5, (4 << 30) + 9, 7)], path)
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        for record in shardload.inspect(path).records:
            entry = archive.getinfo(f"huge/{record.name}")
            file.seek(entry.header_offset + 26)
            lengths = np.frombuffer(file.read(4), "<u2")
            assert record.offset == entry.header_offset + 30 + int(lengths.sum())
            assert record.nbytes == entry.file_size
    assert shardload.load(path, include="2", checksum=False)[2].tolist() == [0] * 7

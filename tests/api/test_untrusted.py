"""Files that are damaged, or made to do harm."""

import collections
import io
import os
import pickle
import struct
import zipfile

import pytest
import torch

import shardload
from shardload._formats.pickles.machine import Machine
from tests.support import samples
from tests.support.bucket import patient
from tests.support.cases import CASES, change, rezip, save
from tests.support.compare import assert_same
from tests.support.mutations import Mutator


def load(data, **options):
    return shardload.load(io.BytesIO(data), **options)


def with_pickle(pickled):
    return change(CASES["plain"].data, "data.pkl", lambda _: pickled)


class Calls:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def test_mutated_files_give_the_original_or_our_error(tmp_path):
    mutator = Mutator(tmp_path)
    outcomes = collections.Counter(mutator.run(seed) for seed in range(600))
    assert outcomes["loaded"] > 50
    assert outcomes["refused"] > 50


@pytest.mark.parametrize("protocol", range(1, 6))
def test_the_pickle_machine_agrees_with_pickle(protocol):
    shared = [1.5, "é\ud800", -(2**70)]
    value = {"a": shared, 2: (shared, (), (None, True)), (1, 2): [[], {}], "n": list(range(2000))}
    parsed, end = Machine("utf-8").run(data := pickle.dumps(value, protocol))
    assert (parsed, end) == (value, len(data))
    assert parsed["a"] is parsed[2][0]


@pytest.mark.parametrize("legacy", [False, True])
def test_no_code_runs_unless_the_caller_opts_in(legacy, tmp_path):
    data = save({"w": torch.ones(1), "x": Calls(os.mkdir, (str(tmp_path / "ran"),))}, legacy)
    for options in ({}, {"weights_only": None}, {"include": "w"}):
        with pytest.raises(shardload.UnsafeCheckpointError, match=r"mkdir.*weights_only=False"):
            load(data, **options)
    shardload.inspect(io.BytesIO(data), weights_only=False)
    shardload.verify(io.BytesIO(data), weights_only=False)
    assert not (tmp_path / "ran").exists()
    load(data, weights_only=False)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "call",
    [
        Calls(bytearray, (1 << 40,)),
        Calls(torch.Tensor, (1 << 40,)),
        Calls(torch.UntypedStorage, (1 << 40,)),
    ],
)
def test_allowed_classes_cannot_be_made_to_allocate(call):
    with pytest.raises(shardload.UnsafeCheckpointError):
        load(save(call))


@pytest.mark.parametrize(
    ("offset", "shape", "stride"),
    [(0, (9,), (1,)), (8, (1,), (1,)), (0, (2,), (8,)), (7, (2,), (-1,))],
)
def test_a_view_cannot_reach_outside_its_record(offset, shape, stride):
    storage = torch.ones(8)._typed_storage()
    view = Calls(torch._utils._rebuild_tensor_v2, (storage, offset, shape, stride, False, {}))
    with pytest.raises(shardload.CorruptCheckpointError, match=r"outside|bad shape or stride"):
        load(save(view))


def test_sparse_indices_cannot_reach_outside():
    coo = torch.sparse_coo_tensor([[0, 99]], [1.0, 2.0], (3,), check_invariants=False)
    csr = torch.sparse_csr_tensor([0, 1], [99], [1.0], (1, 3), check_invariants=False)
    for tensor in (coo, csr):
        with pytest.raises(shardload.CorruptCheckpointError, match="outside"):
            load(save(tensor))


@pytest.mark.parametrize(
    ("setting", "limit", "kind"),
    [
        ("max_directory_bytes", 100, "torch"),
        ("max_directory_bytes", 100, "safetensors"),
        ("max_directory_bytes", 100, "torch-shards"),
        ("max_pickle_bytes", 100, "torch"),
        ("max_pickle_bytes", 100, "legacy"),
        ("max_pickle_bytes", 100, "dcp"),
        ("max_inflated_bytes", 1000, "deflated"),
        *(("max_tensors", 3, kind) for kind in samples.FORMATS),
    ],
)
def test_each_limit_names_its_setting(setting, limit, kind, tmp_path):
    with pytest.raises(shardload.LimitError, match=f"{setting}={limit}"):
        shardload.load(samples.write(kind, tmp_path), config=shardload.Config(**{setting: limit}))


def test_deep_nesting_and_repetition_are_refused():
    with pytest.raises(shardload.LimitError, match="max_nesting"):
        load(with_pickle(b"\x80\x02N" + b"\x85" * 100_000 + b"."))
    doubled = [torch.ones(1)]
    for _ in range(60):
        doubled = [doubled, doubled]
    with pytest.raises(shardload.LimitError, match="max_pickle_bytes"):
        load(save(doubled))


def test_a_small_zip_cannot_inflate_to_millions_of_objects():
    lists = with_pickle(b"\x80\x02](" + b"]" * 10_000_000 + b"e.")
    data = rezip(lists, method=zipfile.ZIP_DEFLATED)
    assert len(data) < 12_000
    with pytest.raises(shardload.LimitError, match=r"opcodes.*max_pickle_bytes"):
        shardload.inspect(io.BytesIO(data))


def test_a_deflated_file_of_many_tensors_is_within_the_limits():
    state = {f"layers.{n}.weight": torch.nn.Parameter(torch.ones(1)) for n in range(2000)}
    data = rezip(save(state), method=zipfile.ZIP_DEFLATED)
    tight = shardload.Config(max_pickle_bytes=400_000)
    assert len(shardload.inspect(io.BytesIO(data), config=tight).tensors) == 2000


def test_a_raised_max_nesting_outlasts_the_recursion_limit():
    depth, config = 5000, shardload.Config(max_nesting=6000)
    pair = save([torch.ones(2), torch.zeros(1)])
    data = change(pair, "data.pkl", lambda pickled: pickled[:-1] + b"\x85" * depth + b".")
    manifest = shardload.inspect(io.BytesIO(data), config=config)
    [first, second] = pickle.loads(pickle.dumps(manifest)).tensors  # as other ranks get it
    assert first == "0." * depth + "0"
    loaded = load(data, config=config, exclude=second)
    for _ in range(depth):
        [loaded] = loaded
    assert_same(loaded, [torch.ones(2), None])


def test_lengths_that_the_file_does_not_back():
    assert load(with_pickle(b"\x80\x02Nr\xff\xff\xff\xff.")) is None  # a far memo index
    header = b'{"w":{"dtype":"U8","shape":[1099511627776],"data_offsets":[0,1099511627776]}}'
    deflated = bytearray(rezip(CASES["plain"].data, method=zipfile.ZIP_DEFLATED))
    struct.pack_into("<L", deflated, deflated.index(b"PK\1\2") + 24, 200 << 20)
    for data in (
        with_pickle(b"\x80\x04\x8e" + struct.pack("<Q", 1 << 50)),
        struct.pack("<Q", len(header)) + header,
        bytes(deflated),
    ):
        with pytest.raises(shardload.CorruptCheckpointError):
            load(data)


def test_too_little_memory_is_known_before_reading(bucket, monkeypatch):
    bucket.put("x.pt", torch.ones(1 << 20))
    monkeypatch.setattr("shardload._memory.allocator.free_bytes", lambda device: 1 << 20)
    with pytest.raises(shardload.LimitError, match=r"need 4\.0 MiB on cpu, which has 1\.0 MiB"):
        shardload.load(**bucket.at("x.pt", "http"), config=patient())
    assert bucket.take_counts()["bytes"] < 1 << 18


def test_names_in_errors_stay_text():
    data = save({"\x1b[2J\nforged": torch.arange(9.0)})
    with pytest.raises(shardload.CorruptCheckpointError) as caught:
        load(data.replace(torch.arange(9.0).numpy().tobytes(), bytes(36)))
    assert str(caught.value).isprintable()

"""A Distributed Checkpoint's `.metadata`, and the pieces that are predicted from it."""

import os
import pickle

import pytest
import torch

import shardload
from shardload._formats.dcp.prediction import TRAILER_BYTES
from shardload._formats.manifest_builder import ParseOptions
from shardload._formats.reader import read_manifest
from shardload._storage.location import Location
from shardload._storage.source import Source
from tests.support import samples
from tests.support.bucket import patient
from tests.support.compare import assert_same
from tests.support.samples import by_name, weights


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


def manifest_of(path, **options):
    with Source(Location.of(path), shardload.Config()) as source:
        return read_manifest(source, ParseOptions(**options))


def test_no_flipped_bit_in_the_metadata_gives_a_wrong_tensor(tmp_path):
    # Of one shape and dtype, and with names one bit apart, so that any mix-up would fit.
    state = {"model": {"w0": torch.zeros(2), "w1": torch.ones(2)}, "step": 3}
    path = samples.write("dcp", tmp_path, state) / ".metadata"
    intact, expected = path.read_bytes(), manifest_of(tmp_path)
    assert len(expected.unchecked) == 1 and "'step' only once" in expected.unchecked[0]
    accepted = 0
    with path.open("r+b", buffering=0) as file:
        for bit in range(8 * len(intact)):
            os.pwrite(file.fileno(), bytes([intact[bit // 8] ^ 1 << bit % 8]), bit // 8)
            try:
                found = manifest_of(tmp_path)
            except (shardload.ShardloadError, FileNotFoundError):
                pass
            else:
                accepted += 1
                assert where_tensors_are(found) == where_tensors_are(expected), f"bit {bit}"
            os.pwrite(file.fileno(), intact[bit // 8 : bit // 8 + 1], bit // 8)
    assert 0 < accepted < 4 * len(intact)


def test_two_names_cannot_have_one_stored_piece(tmp_path):
    path = samples.write("dcp", tmp_path, {"a": torch.zeros(2), "b": torch.ones(2)}) / ".metadata"
    metadata = pickle.loads(path.read_bytes())
    first, second = metadata.storage_data.values()
    second.offset = first.offset
    path.write_bytes(pickle.dumps(metadata))
    with pytest.raises(shardload.CorruptCheckpointError, match="items overlap"):
        shardload.load(tmp_path)


def where_tensors_are(manifest):
    return {
        info.path: (info.dtype, info.node.region, manifest.records[info.node.record])
        for info in manifest.tensors.values()
    }


def test_the_report_names_what_the_metadata_says_only_once(tmp_path):
    flat = shardload.verify(samples.write("dcp", tmp_path / "flat"))
    assert len(flat.unchecked) == 1
    assert "'a.bias', 'a.weight', 'b.count' and 1 more only once" in flat.unchecked[0]
    assert not shardload.verify(samples.write("dcp", tmp_path / "m", {"m": weights()})).unchecked


def test_predictions_equal_what_torch_wrote(tmp_path):
    dtypes = [torch.float32, torch.bfloat16, torch.bool, torch.uint16, torch.float8_e4m3fn]
    shapes = [(), (1,), (255,), (256,), (70_000,), (3, 5), (300, 2), (2, 3, 4), (2, 1, 3, 2, 2)]
    state = {
        f"{dtype}{shape}{copy}": torch.rand(shape).to(dtype)
        for dtype in dtypes
        for shape in shapes
        for copy in range(2)
    }
    data = (samples.write("dcp", tmp_path, state) / "__0_0.distcp").read_bytes()
    exact, predicted = manifest_of(tmp_path), manifest_of(tmp_path, predict=True)
    kinds = len(dtypes) * len(set(map(len, shapes)))
    assert sum(record.is_predicted for record in predicted.records) == len(state) - kinds
    for name, info in predicted.tensors.items():
        ours, read = predicted.records[info.node.record], exact.tensors[name].node
        theirs = exact.records[read.record]
        assert (info.node.region, ours.offset, ours.nbytes) == (read.region, *theirs[2:4])
        assert data[ours.header_offset : ours.offset].startswith(ours.expected_header)
        end = ours.offset + ours.nbytes + TRAILER_BYTES
        assert int.from_bytes(data[end - 4 : end], "little") == theirs.crc


def test_8000_pieces_in_8_files_take_under_100_requests(bucket):
    state = {f"layers.{n}.weight": torch.rand(33, 64 + n % 5) for n in range(8000)}
    samples.dcp_writer(thread_count=8)(bucket.folder / "step", state)
    stored = [path.stat().st_size for path in bucket.folder.glob("step/*")]
    assert len(stored) == 9
    assert_same(shardload.load(**bucket.at("step"), config=patient()), state)
    counts = bucket.take_counts()
    assert counts["requests"] <= 100
    assert counts["bytes"] <= 1.02 * sum(stored)


def test_pieces_like_a_permuted_sample_are_not_predicted(tmp_path):
    filters = torch.rand(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    state = {str(n): filters + n for n in range(70)}
    manifest = manifest_of(samples.write("dcp", tmp_path, state), predict=True)
    assert not any(record.is_predicted for record in manifest.records)


def test_a_piece_that_breaks_the_pattern_still_loads(tmp_path):
    state = {str(n): torch.rand(4, 4) for n in range(70)} | {"transposed": torch.rand(4, 4).t()}
    assert_same(shardload.load(samples.write("dcp", tmp_path, state)), state)
    assert_same(by_name(dict(shardload.stream(tmp_path))), by_name(state), layout=False)
    assert shardload.verify(tmp_path).checksum == "verified"
    filled = {name: torch.zeros(4, 4) for name in state}
    shardload.load_into(filled, tmp_path)
    assert_same(filled, state, layout=False)


def test_damage_to_a_predicted_piece_is_found(tmp_path):
    state = {str(n): torch.full((4, 4), n + 0.5) for n in range(70)}
    path = samples.write("dcp", tmp_path, state) / "__0_0.distcp"
    path.write_bytes(path.read_bytes().replace(state["50"].numpy().tobytes(), bytes(64)))
    with pytest.raises(shardload.CorruptCheckpointError) as caught:
        shardload.load(tmp_path)
    assert caught.value.tensors == ("50",)

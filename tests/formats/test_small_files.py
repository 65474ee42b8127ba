"""Indexes, `latest`, `.metadata` and Paddle's names, checked against the store's checksum."""

import pytest

import shardload
from tests.support import rank_samples, samples
from tests.support.bucket import patient
from tests.support.compare import assert_same

# By format: the small file, and text in it of which one flipped bit leaves a readable file.
SMALL_FILES = {
    "zero2": ("latest", b"3"),
    "dcp": (".metadata", b"a.bias"),
    "paddle": ("model.json", b"a.bias"),
    "safetensors-shards": ("model.safetensors.index.json", b"1-of"),
}


@pytest.fixture(params=SMALL_FILES)
def case(request, bucket):
    """The keywords that load it, the small file's name, and the offset to flip."""
    (folder := bucket.folder / "x").mkdir()
    if request.param == "zero2":
        older = {name: tensor + 1 for name, tensor in samples.weights().items()}
        rank_samples.write_zero(folder, older, 2, step=2)
        path = rank_samples.write_zero(folder, samples.weights(), 2, step=3)
    else:
        path = samples.write(request.param, folder)
    bucket.keep_checksums("CRC32C")
    name, text = SMALL_FILES[request.param]
    where = bucket.at(path.relative_to(bucket.folder).as_posix())
    return where | {"config": patient()}, name, (folder / name).read_bytes().index(text)


def test_a_bit_flipped_on_the_way_is_read_again(case, bucket):
    (where, name, offset), reports = case, []

    def flip_once(request):
        if request.command == "GET" and request.path.partition("?")[0].endswith(name):
            bucket.intercept, request.flip_at = None, offset

    bucket.intercept = flip_once
    loaded = shardload.load(**where, on_report=reports.append)
    assert_same(samples.by_name(loaded), samples.weights())
    assert (bucket.intercept, reports[0].retries) == (None, 1)


def test_a_bit_changed_at_rest_is_damage_in_that_file(case, bucket):
    where, name, offset = case
    bucket.flip_at_rest(f"x/{name}", offset)
    with pytest.raises(shardload.CorruptCheckpointError, match=f"x/{name} is damaged.*CRC-32C"):
        shardload.inspect(**where)


def test_names_that_only_the_metadata_holds_are_unchecked_unless_the_store_confirms_it(bucket):
    def unchecked():
        return " ".join(shardload.verify(**bucket.at("x")).unchecked)

    path = samples.write("dcp", bucket.folder / "x")
    metadata = (path / ".metadata").read_bytes()
    assert metadata.count(b"a.bias") == 1
    assert ".metadata has no checksum" in unchecked()
    bucket.keep_checksums("CRC32C")
    assert ".metadata" not in unchecked()


@pytest.mark.parametrize("kind", samples.FORMATS)
def test_a_report_that_is_not_verified_says_why(kind, tmp_path):
    path, cache, reports = samples.write(kind, tmp_path), shardload.TensorCache(), []
    for options in ({}, {"include": "a.bias"}, {"checksum": False}, {"map_location": "meta"}):
        for _ in range(2):
            shardload.load(path, cache=cache, on_report=reports.append, **options)
    assert {report.checksum for report in reports} >= {"off", "unavailable"}
    assert all(report.unchecked for report in reports if report.checksum != "verified")

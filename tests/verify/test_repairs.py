"""What a session does when a record fails its check, with the fault put just where it is wanted."""

import io
import itertools
import zipfile

import fsspec
import pytest
import torch

import shardload
from shardload import Config
from shardload._read import checkpoint
from shardload._storage.source import RangeReader
from tests.support.bucket import patient
from tests.support.cases import flip, save
from tests.support.compare import assert_same, raw

# The record lies between the two ends of the file, which are read for the manifest.
SAVED = {name: torch.full((200_000,), n + 0.5) for n, name in enumerate("abc")}
MIDDLE = raw(SAVED["b"][:64])


@pytest.fixture
def spoil(monkeypatch):
    """`spoil(change)` lets `change(reader, buffer)` alter the bytes of every read."""
    fill = RangeReader.fill

    def install(change):
        def spoiled(self, buffer):
            fill(self, buffer)
            change(self, buffer)

        monkeypatch.setattr(RangeReader, "fill", spoiled)

    return install


def test_a_record_that_never_reads_the_same_twice_uses_up_the_retries(spoil):
    counter = itertools.count(1)

    def differently(_, buffer):
        if (at := bytes(buffer).find(MIDDLE)) >= 0:
            buffer[at] = next(counter)

    spoil(differently)
    with pytest.raises(shardload.IncompleteLoadError, match=r"'b'.*not the same twice in 4 reads"):
        shardload.load(io.BytesIO(save(SAVED)), config=Config(retries=3))


def test_a_repair_asks_for_another_range_than_the_one_that_a_cache_got_wrong(bucket, spoil):
    bad_ranges = []

    def remembering(reader, buffer):
        at = bytes(buffer).find(MIDDLE)
        if at >= 0 and bad_ranges[:1] in ([], ranges[-1:]):
            bad_ranges.append(ranges[-1])
            buffer[at] ^= 1

    ranges = []
    bucket.intercept = lambda request: ranges.append(request.headers["Range"])
    bucket.put("x.pt", SAVED)
    spoil(remembering)
    loaded = shardload.load(**bucket.at("x.pt", "http"), include="b", config=Config(concurrency=1))
    assert_same(loaded, {"b": SAVED["b"]})
    assert len(bad_ranges) == 1


def test_a_saved_crc_that_arrived_wrong_is_corrected_from_the_directory(bucket, spoil):
    path = bucket.put("x.pt", SAVED)
    with zipfile.ZipFile(path) as archive:
        [entry] = (info for info in archive.infolist() if info.filename.endswith("data/1"))
    crc, once = entry.CRC.to_bytes(4, "little"), [True]

    def in_the_first_directory(_, buffer):
        data = bytes(buffer)
        if b"PK\1\2" in data and (at := data.rfind(crc)) >= 0 and once and once.pop():
            buffer[at] ^= 1

    spoil(in_the_first_directory)
    assert_same(shardload.load(**bucket.at("x.pt", "http")), SAVED)
    assert not once


def test_a_file_replaced_before_its_directory_is_read_again_is_not_called_corrupt(
    bucket, monkeypatch
):
    read_manifest = checkpoint.read_manifest

    def after_a_replacement(source, reading):
        if reading.fresh:
            bucket.put("x.pt", SAVED)
        return read_manifest(source, reading)

    bucket.put("x.pt", flip(save(SAVED), MIDDLE))
    monkeypatch.setattr(checkpoint, "read_manifest", after_a_replacement)
    with pytest.raises(shardload.SourceChangedError):
        shardload.load(**bucket.at("x.pt", "http"))


def test_a_store_that_cannot_pin_a_version_is_asked_again_after_the_reads(spoil):
    def replace(_, buffer):
        if MIDDLE in bytes(buffer):
            store.pipe("x.pt", save(SAVED | {"d": torch.ones(1)}))

    (store := fsspec.filesystem("memory")).pipe("x.pt", save(SAVED))
    spoil(replace)
    with pytest.raises(shardload.SourceChangedError):
        shardload.load("memory://x.pt", include="b")


def test_a_header_that_contradicts_the_directory_is_damage():
    data = save(SAVED)
    at = data.index(b"data/1")
    with pytest.raises(shardload.CorruptCheckpointError, match=r"header that contradicts.*'b'"):
        shardload.load(io.BytesIO(data[:at] + b"XX" + data[at + 2 :]))


def test_a_deflated_record_that_ends_early_is_damage_even_without_checksums():
    packed = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(save(SAVED))) as plain,
        zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for name in plain.namelist():
            archive.writestr(name, plain.read(name)[: -4 if name.endswith("data/1") else None])
            archive.getinfo(name).file_size = plain.getinfo(name).file_size
    with pytest.raises(shardload.CorruptCheckpointError, match=r"'b'"):
        shardload.load(io.BytesIO(packed.getvalue()), checksum=False)


def test_no_two_readings_of_a_manifest_ask_for_the_same_range(bucket, spoil):
    def differently(_, buffer):
        if (at := bytes(buffer).find(b"t2999")) >= 0:
            buffer[at] = next(counter)

    bucket.put("x.pt", {f"t{n}": torch.ones(1) for n in range(3000)})
    counter, ranges = itertools.count(1), []
    bucket.intercept = lambda request: ranges.append(request.headers["Range"])
    spoil(differently)
    with pytest.raises(shardload.CorruptCheckpointError):
        shardload.inspect(**bucket.at("x.pt", "http"), config=patient(retries=4))
    assert len(set(ranges)) == len(ranges) >= 10

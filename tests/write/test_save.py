"""One process saves what torch.save takes, and torch.load cannot tell the difference."""

import gc
import io
import os
import threading
import weakref
import zipfile
import zlib

import pytest
import torch
from zlib_ng import zlib_ng

import shardload
from shardload._formats.torch.zip_writer import Stored, layout_of
from tests.support import cases, saved_layouts
from tests.support.compare import assert_same
from tests.support.saved_layouts import assert_sound

TINY = shardload.Config(chunk_bytes=333)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
KINDS = [
    name
    for name in cases.LOADABLE
    if name.startswith(("dtype_", "quant_"))
    or name.endswith("_trusted")
    or f"legacy_{name}" in cases.CASES
    or name in ("sparse_compressed", "nested_tensor", "meta", "bare_storage", "many_records")
]


def records(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        named = {entry.filename: entry for entry in archive.infolist()}
        del named["archive/.data/serialization_id"]
        return [(name, archive.read(entry)) for name, entry in named.items()]


@pytest.mark.parametrize("name", KINDS)
def test_the_file_has_the_records_that_torch_writes(name, tmp_path):
    obj = cases.CASES[name].expected()
    shardload.save(obj, tmp_path / "a.pt", config=shardload.Config(chunk_bytes=999))
    assert_sound(tmp_path / "a.pt")
    ours, theirs = records((tmp_path / "a.pt").read_bytes()), records(cases.save(obj))
    assert ours[1:] == theirs[1:] or name == "empty"  # the pickle may differ in what it memoizes
    assert_same(torch.load(tmp_path / "a.pt", **cases.CASES[name].kwargs), obj)


@pytest.mark.parametrize("seed", range(8))
def test_seeded_objects_and_layouts_on_up_to_eight_ranks(seed, tmp_path):
    saved_layouts.check(seed, tmp_path)


def test_an_object_that_holds_itself_or_needs_its_values_to_be_pickled(tmp_path):
    obj = {"generator": torch.Generator().manual_seed(7), "lstm": torch.nn.LSTM(2, 3)}
    obj["self"] = obj
    shardload.save(obj, tmp_path / "a.pt")
    back = torch.load(tmp_path / "a.pt", weights_only=False)
    assert back["self"] is back
    assert back["generator"].get_state().equal(obj["generator"].get_state())
    assert_same(back["lstm"].state_dict(), obj["lstm"].state_dict())


def test_an_open_file_and_a_store_that_takes_parts_in_order():
    obj, file = {"w": torch.randn(500), "v": torch.randn(3)}, io.BytesIO()
    shardload.save(obj, file, config=TINY)
    assert_same(torch.load(io.BytesIO(file.getvalue())), obj)
    shardload.save(obj, "memory://in-order/a.pt", overwrite=True, config=TINY)
    assert_same(shardload.load("memory://in-order/a.pt"), obj)


def test_an_open_file_need_not_seek_or_read():
    class Pipe(list):
        def write(self, data):
            self.append(bytes(data))

        def flush(self):
            pass

    obj = {"w": torch.randn(500)}
    shardload.save(obj, pipe := Pipe(), config=TINY)
    assert_same(torch.load(io.BytesIO(b"".join(pipe))), obj)
    reading, writing = os.pipe()
    with open(reading, "rb") as source:
        with open(writing, "wb") as file:
            shardload.save(obj, file)
        assert_same(torch.load(io.BytesIO(source.read())), obj)


def test_a_file_is_replaced_only_if_that_is_asked_for(tmp_path):
    shardload.save(1, tmp_path / "a.pt")
    with pytest.raises(FileExistsError, match=r"a\.pt"):
        shardload.save(2, tmp_path / "a.pt")
    assert torch.load(tmp_path / "a.pt") == 1
    shardload.save(3, tmp_path / "a.pt", overwrite=True)
    assert torch.load(tmp_path / "a.pt") == 3
    assert [path.name for path in tmp_path.iterdir()] == ["a.pt"]


def test_a_file_can_be_replaced_by_tensors_that_are_mapped_from_it(tmp_path):
    torch.save({"w": torch.arange(5000)}, path := tmp_path / "a.pt")
    shardload.save({"new": 1, **torch.load(path, mmap=True)}, path, overwrite=True, config=TINY)
    assert_same(torch.load(path), {"new": 1, "w": torch.arange(5000)})


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return {"w": tensor}


def two_dtypes():
    return {"v": (tensor := torch.ones(4)), "w": tensor.view(torch.int32)}


@pytest.mark.parametrize(("make", "cause"), [(freed, "freed"), (two_dtypes, "another dtype")])
def test_what_could_not_be_loaded_is_refused_by_name(make, cause, tmp_path):
    with pytest.raises(shardload.MismatchError, match=f"'w'.*{cause}"):
        shardload.save(make(), tmp_path / "a.pt")
    assert not any(tmp_path.iterdir())


def test_the_report(tmp_path):
    report = shardload.save(torch.ones(1000), tmp_path / "a.pt")
    size = (tmp_path / "a.pt").stat().st_size
    assert (report.checksum, report.bytes_written, report.bytes_read) == ("written", size, 0)
    assert report.to_dict()["bytes_written"] == report.ranks[0].bytes_written == size
    assert "KiB" in str(report)


def test_a_save_leaves_no_thread_and_keeps_no_tensor(tmp_path):
    before, tensor = set(threading.enumerate()), torch.ones(1000)
    storage = weakref.ref(tensor.untyped_storage())
    shardload.save({"w": tensor}, tmp_path / "a.pt", config=TINY)
    tensor.resize_(2000)  # its storage has not been made fixed
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()
    del tensor
    gc.collect()
    assert storage() is None


def test_crcs_find_their_places_past_4_gib(tmp_path):
    """In a sparse file: `python -m fuzz.save_layouts large` writes one in full."""
    sizes = {"before": 8, "large": 2**32 + 64, "empty": 0, "after": 16}
    stored = [Stored(key, size, None, "cpu") for key, size in sizes.items()]
    layout = layout_of(b"", stored)
    with open(tmp_path / "a.pt", "wb") as file:
        for gap in layout.gaps:
            data = bytearray(gap.data)
            for at, index in gap.crcs:  # that of so many zeros
                crc = zlib_ng.crc32_combine(0xFFFFFFFF, 0xFFFFFFFF, layout.records[index].nbytes)
                data[at : at + 4] = layout.spell_crc(crc)
            file.seek(gap.start)
            file.write(data)
    assert layout.size == (tmp_path / "a.pt").stat().st_size
    with zipfile.ZipFile(tmp_path / "a.pt") as archive:
        assert archive.getinfo("archive/data/1").file_size == sizes["large"]
        assert zlib.crc32(archive.read("archive/data/3")) == archive.getinfo("archive/data/3").CRC

"""What is made ready while the manifest is read, and where tensors lie in memory."""

import ctypes
import errno
import gc
import mmap
import threading

import pytest
import safetensors.torch
import torch

import shardload
from integration.support.workers import wait_until
from shardload._memory import allocator
from shardload._native.arena import Arena
from shardload._read import checkpoint, head_start, session
from shardload._read.pipeline import Pipeline
from shardload._storage.http.transport import Transport
from shardload._types.work import NodeInfo, Target
from tests.support.compare import assert_same

MIB = 1 << 20
MADV_COLLAPSE = 25  # Linux 6.1


def state():
    seeded = torch.Generator().manual_seed(0)
    return {f"t{n}": torch.randn(3, 1 + n * 100_001, generator=seeded) for n in range(4)}


def resident_pages(address, nbytes):
    found = ctypes.create_string_buffer(nbytes // mmap.PAGESIZE)
    start = ctypes.c_void_p(address - address % mmap.PAGESIZE)
    if ctypes.CDLL(None, use_errno=True).mincore(start, ctypes.c_size_t(nbytes), found):
        assert ctypes.get_errno() == errno.ENOMEM  # the whole mapping has been given back
    return sum(byte & 1 for byte in found.raw)


def collapse_huge_pages(address, nbytes):
    """Do now what the kernel's khugepaged does in its own time, wherever it is allowed to."""
    for at in range(address - address % (2 * MIB), address + nbytes, 2 * MIB):
        ctypes.CDLL(None).madvise(ctypes.c_void_p(at), ctypes.c_size_t(2 * MIB), MADV_COLLAPSE)


@pytest.fixture
def prepared(bucket, monkeypatch):
    """What was made ready by the time that the manifest had been read."""

    def read_manifest(source, reading):
        manifest = real(source, reading)
        if source._reserver:
            source._reserver.join()
            found["reserve"] = source._reserve
        return manifest

    bucket.put("x.pt", state())
    found, real = {"reserve": None, "connections": 0}, checkpoint.read_manifest
    monkeypatch.setattr(head_start, "_LEAST_BYTES", MIB)
    monkeypatch.setattr(checkpoint, "read_manifest", read_manifest)
    monkeypatch.setattr(Transport, "warm_up", lambda _, count: found.update(connections=count))
    return found


@pytest.mark.parametrize("scheme", ["s3", "file"])
def test_tensors_land_in_memory_that_was_made_ready(scheme, bucket, prepared):
    loaded = shardload.load(**bucket.at("x.pt", scheme), config=shardload.Config(concurrency=5))
    assert_same(loaded, state())
    assert 0 <= loaded["t3"].data_ptr() - prepared["reserve"]._address < 8 * MIB
    assert prepared["connections"] == (5 if scheme == "s3" else 0)


def test_a_reserve_that_is_too_small_takes_what_fits(bucket, prepared, monkeypatch):
    monkeypatch.setattr(head_start, "_MOST_RESERVED_BYTES", 4 * MIB)
    loaded = shardload.load(**bucket.at("x.pt"))
    assert_same(loaded, state())
    offsets = [loaded[name].data_ptr() - prepared["reserve"]._address for name in ("t2", "t3")]
    assert [0 <= offset < 6 * MIB for offset in offsets] == [True, False]


@pytest.mark.parametrize(
    "keywords", [{"include": "t1"}, {"dtype": torch.half}, {"map_location": "meta"}, {"mmap": True}]
)
def test_no_memory_is_reserved_for_a_load_that_may_need_less(keywords, bucket, prepared):
    shardload.load(**bucket.at("x.pt", "file"), **keywords)
    assert prepared["reserve"] is None


def test_inspect_gets_nothing_ready(bucket, prepared):
    shardload.inspect(**bucket.at("x.pt"))
    assert prepared == {"reserve": None, "connections": 0}


@pytest.mark.parametrize(("chunk_bytes", "threads"), [("8MiB", 24), ("64KiB", 48)])
def test_short_requests_get_more_connections(chunk_bytes, threads, bucket, monkeypatch):
    def close(pipeline):
        limits.append(pipeline._pool.limit)
        real(pipeline)

    limits, real, bucket.latency_s = [], Pipeline.close, 0.01
    monkeypatch.setattr(Pipeline, "close", close)
    monkeypatch.setattr(session, "this_node", lambda: NodeInfo("here", 1))
    bucket.put("x.pt", state())
    loaded = shardload.load(**bucket.at("x.pt"), config=shardload.Config(chunk_bytes=chunk_bytes))
    assert_same(loaded, state())
    assert limits == [threads]


def test_a_failed_load_leaves_no_thread_or_memory(bucket, monkeypatch):
    def populate(arena, is_wanted):
        wait_until(lambda: not is_wanted(), 30)
        ended.append(True)

    ended = []
    monkeypatch.setattr(head_start, "_LEAST_BYTES", MIB)
    monkeypatch.setattr(Arena, "populate", populate)
    bucket.put("x.pt", bytes(range(256)) * 8192)
    with pytest.raises(shardload.UnsupportedFormatError):
        shardload.load(**bucket.at("x.pt"))
    assert ended == [True]
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("shardload")]


def test_unused_and_dropped_memory_is_given_back_but_not_a_neighbours():
    reserve = Arena(16 * MIB)
    reserve.populate(lambda: True)
    targets = [Target(torch.uint8, (2 * MIB + 64,))] * 3
    first, second, third = allocator.allocate(
        "x", targets, [allocator.CPU] * 3, page_offsets=[64, 192, 320], reserve=reserve
    )
    assert resident_pages(third.data_ptr() + 3 * MIB, 8 * MIB) == 0
    for tensor in (first, second, third):
        tensor.fill_(7)
    address = second.data_ptr()
    assert address - first.data_ptr() == first.nbytes + 64  # they share a page
    del second, tensor
    assert resident_pages(address + mmap.PAGESIZE, MIB) == 0
    assert first.eq(7).all() and third.eq(7).all()


@pytest.mark.parametrize("nbytes", [MIB // 4, 2 * MIB, 16 * MIB])
@pytest.mark.parametrize("read", [shardload.load, shardload.stream])
def test_a_kept_tensor_does_not_hold_the_others_memory(read, nbytes, tmp_path):
    torch.save({f"t{n}": torch.ones(nbytes // 4) for n in range(8)}, tmp_path / "x.pt")
    loaded = dict(read(tmp_path / "x.pt"))
    kept = [loaded.pop(f"t{n}") for n in range(0, 8, 2)]
    dropped = [tensor.data_ptr() for tensor in loaded.values()]
    del loaded
    gc.collect()
    for address in dropped:
        collapse_huge_pages(address, nbytes)
    # The first and last page may be shared with a neighbour.
    inner = [resident_pages(at + mmap.PAGESIZE, nbytes - mmap.PAGESIZE) for at in dropped]
    assert inner == [0] * 4
    assert all(tensor.eq(1).all() for tensor in kept)


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_tensors_lie_within_a_page_as_their_records_do(save, tmp_path):
    save(state(), path := tmp_path / "x")
    manifest, loaded = shardload.inspect(path), shardload.load(path)
    for name in ("t1", "t2", "t3"):
        offset = manifest.records[manifest.tensors[name].parts[0].record].offset
        assert loaded[name].data_ptr() % 4096 == (0 if offset % 64 else offset % 4096)

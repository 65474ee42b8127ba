"""Local files: direct I/O for what is cold, the cache for what is warm, and version pinning."""

import errno
import fcntl
import mmap
import os
import random
import tempfile
from collections import Counter
from contextlib import closing, contextmanager
from itertools import pairwise
from pathlib import Path

import pytest
import safetensors.torch
import torch

import shardload
from integration.support.workers import wait_until
from shardload._base.threads import ThreadPool
from shardload._native import direct_io, page_cache
from shardload._read import checkpoint, head_start, session
from shardload._storage.backends import disk
from shardload._storage.backends.disk import DiskStore
from shardload._storage.backends.presence import LOAD_IDS
from shardload._types.work import NodeInfo
from tests.support.compare import assert_same

MIB = 1 << 20
DATA = random.Random(0).randbytes(16 * MIB + 123)


def drop_from_cache(path, start=0):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)


@pytest.fixture
def folder(tmp_path):
    """One on a disk: /tmp is often in memory."""
    for parent in (tmp_path, "/var/tmp", Path(__file__).parent):
        fd = os.open(parent, os.O_RDONLY)
        is_local = page_cache.is_on_local_disk(fd)
        os.close(fd)
        if is_local:
            with tempfile.TemporaryDirectory(dir=parent) as made:
                yield Path(made)
            return
    pytest.skip("no temporary folder is on a local disk; set TMPDIR")


@pytest.fixture
def cold(folder):
    (path := folder / "x.bin").write_bytes(DATA)
    drop_from_cache(path)
    return path


def is_direct(fd):
    return bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT)


@pytest.fixture
def bytes_read(monkeypatch):
    """By way: "cached", "bounced" or "in place"."""
    counts, real = Counter(), os.preadv

    def preadv(fd, buffers, *rest):
        count = real(fd, buffers, *rest)
        way = "cached" if not is_direct(fd) else "in place" if len(buffers) == 2 else "bounced"
        counts[way] += count
        return count

    monkeypatch.setattr(os, "preadv", preadv)
    return counts


def read(path, start=0, stop=None, shift=0, sizes=lambda: 2 * MIB, store=None):
    """Into memory that starts `shift` bytes after the place in a page where `start` is."""
    store, stop = store or DiskStore(), stop or len(DATA)
    file, _ = store.stat(str(path), 0, 1)
    memory = memoryview(mmap.mmap(-1, len(DATA) + 8192))[start % 4096 + shift :][: stop - start]
    with closing(store), closing(store.open(file, start, stop, 1)) as body:
        while body.position < stop:
            body.fill(memory[body.position - start :][: sizes()], 1)
    assert memory == DATA[start:stop]


def test_any_range_into_any_memory_in_any_steps(cold, bytes_read):
    seeded = random.Random(1)
    for _ in range(60):
        start = seeded.choice([0, 4096, seeded.randrange(len(DATA) - MIB), len(DATA) - MIB])
        stop = min(len(DATA), start + seeded.choice([MIB, 3 * MIB, seeded.randrange(MIB, 2 * MIB)]))
        sizes = [1, 64, 4095, 4096, 4097, 16384, 20_000, 300_000, MIB, 2 * MIB]
        read(cold, start, stop, seeded.choice([0, 0, 1, 64]), lambda s=sizes: seeded.choice(s))
    assert min(bytes_read["in place"], bytes_read["bounced"]) > 5 * MIB


def test_cold_bytes_go_straight_to_memory_that_is_in_step(cold, bytes_read):
    read(cold, start=4160)
    assert bytes_read["in place"] > 0.99 * len(DATA)
    assert bytes_read.total() < 1.01 * len(DATA)


@pytest.mark.parametrize(("shift", "pages"), [(0, 0), (64, 1)])
def test_only_memory_that_is_out_of_step_costs_a_huge_page(shift, pages, cold, monkeypatch):
    taken, real = [], direct_io.huge_pages
    monkeypatch.setattr(direct_io, "huge_pages", lambda n: taken.append(n) or real(n))
    read(cold, start=4160, shift=shift, sizes=lambda: 3 * MIB)
    assert len(taken) == pages


@pytest.mark.parametrize("size", [5000, 70_000, 300_000, 2 * MIB])
def test_the_disk_is_read_in_large_blocks_whatever_is_asked_for(size, cold, monkeypatch):
    def preadv(fd, buffers, position):
        reads.append((position % 4096, len(buffers[0]), direct_io._address(buffers[0])))
        return real(fd, buffers, position)

    reads, real = [], os.preadv
    monkeypatch.setattr(os, "preadv", preadv)
    read(cold, stop=8 * MIB, shift=64, sizes=lambda: size)
    page = reads[0][2]
    assert reads == [(0, 2 * MIB, page)] * 4
    assert page % (2 * MIB) == 0


@contextmanager
def announced(path, load_id):
    with closing(store := DiskStore()):
        file, _ = store.stat(str(path), 0, 1)
        assert store.is_cached(file) is False
        store.announce(file, load_id)
        yield store


@pytest.mark.parametrize("other", [1, 6, 8, LOAD_IDS - 1])
def test_loads_of_one_file_share_the_disk(other, cold, bytes_read):
    with announced(cold, 7) as first, announced(cold, other) as second:
        read(cold, store=first)
        assert second.is_cached(second.stat(str(cold), 0, 1)[0])
        read(cold, store=second)
    assert bytes_read == {"cached": 2 * len(DATA)}


def test_the_ranks_of_one_load_do_not_count_as_others(cold, bytes_read):
    with announced(cold, 7) as first, announced(cold, 7):
        read(cold, store=first)
    assert bytes_read["cached"] < 4096


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_load_that_has_ended_is_not_seen_though_it_forked(cold, bytes_read):
    waiting, release = os.pipe()
    with announced(cold, 1):
        if not (child := os.fork()):
            os.read(waiting, 1)
            os._exit(0)
    with announced(cold, 2) as later:
        read(cold, store=later)
    os.write(release, b"x")
    os.waitpid(child, 0)
    assert bytes_read["cached"] < 4096


def test_a_load_fills_the_cache_for_a_stream_that_is_under_way(folder, bytes_read):
    torch.save(weights(), path := folder / "x")
    drop_from_cache(path)
    with shardload.stream(path, config=shardload.Config(stream_bytes=MIB)) as tensors:
        first = next(tensors)
        bytes_read.clear()
        assert_same(shardload.load(path), weights())
        assert_same(dict(sorted([first, *tensors])), weights())
    assert bytes_read["in place"] + bytes_read["bounced"] < 4 * MIB


@pytest.mark.parametrize(("keywords", "is_read"), [({}, True), ({"include": "t7"}, False)])
def test_the_disk_is_busy_while_the_manifest_is_read(keywords, is_read, folder, monkeypatch):
    def read_manifest(source, reading):
        manifest = real(source, reading)
        wait_until(lambda: not (source._readers and source._readers._unfinished), 30)
        found.append(source.store.is_cached(manifest.files[0]))
        return manifest

    found, real = [], checkpoint.read_manifest
    monkeypatch.setattr(head_start, "_LEAST_BYTES", MIB)
    monkeypatch.setattr(checkpoint, "read_manifest", read_manifest)
    torch.save(weights(), path := folder / "x")
    drop_from_cache(path)
    assert_same(shardload.load(path, **keywords)["t7"], weights()["t7"])
    assert found == [is_read]


@pytest.mark.parametrize("owned", [True, False], ids=["our file", "another user's"])
def test_only_what_the_cache_lacks_is_read_around_it(owned, cold, bytes_read, monkeypatch):
    if not owned:
        monkeypatch.setattr(page_cache.PageCache, "_is_resident", lambda *_: True)
    cold.read_bytes()
    read(cold)
    assert set(bytes_read) == {"cached"}
    bytes_read.clear()
    drop_from_cache(cold, 8 * MIB)
    read(cold)
    # To another user, a disk that answers at once may look like the cache.
    assert 8 * MIB <= bytes_read["cached"] < (9 * MIB if owned else len(DATA) + 8)


@pytest.mark.parametrize("refused", ["open", "preadv", "mmap", "filesystem"])
def test_a_filesystem_that_refuses_direct_io(refused, cold, bytes_read, monkeypatch):
    def refusing(real, condition):
        def call(*arguments):
            if condition(*arguments):
                raise OSError(errno.EINVAL, "Invalid argument")
            return real(*arguments)

        return call

    if refused == "open":
        monkeypatch.setattr(os, "open", refusing(os.open, lambda _, f, *__: f & os.O_DIRECT))
    elif refused == "preadv":
        monkeypatch.setattr(os, "preadv", refusing(os.preadv, lambda fd, *_: is_direct(fd)))
    elif refused == "mmap":
        monkeypatch.setattr(page_cache, "_mmap", lambda *_: page_cache._MAP_FAILED)
        monkeypatch.setattr(os, "preadv", refusing(os.preadv, lambda *given: len(given) == 4))
    else:
        monkeypatch.setattr(disk, "is_on_local_disk", lambda _: False)
    descriptors = len(os.listdir("/proc/self/fd"))
    read(cold)
    assert bytes_read == {"cached": len(DATA)}
    assert len(os.listdir("/proc/self/fd")) <= descriptors  # the collector may close others


def test_a_failing_disk_is_named(cold, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "preadv", fail)
    with pytest.raises(shardload.IncompleteLoadError, match=r"x\.bin: Input/output error at byte"):
        read(cold)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_direct_read_that_overlaps_a_fork_is_made_again(cold, monkeypatch):
    def lose_the_first_read(fd, buffers, position):
        monkeypatch.setattr(os, "preadv", real)
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
        return sum(map(len, buffers))

    real = os.preadv
    monkeypatch.setattr(os, "preadv", lose_the_first_read)
    read(cold)


@pytest.mark.parametrize("temperature", ["cold", "warm"])
def test_a_file_that_shrinks(temperature, cold):
    if temperature == "warm":
        cold.read_bytes()

    def shrink():
        os.truncate(cold, 5 * MIB + 7)
        return 2 * MIB

    with pytest.raises(shardload.SourceChangedError, match="truncated"):
        read(cold, sizes=shrink)


def test_a_write_in_place_during_the_last_read(cold):
    def overwrite():
        with cold.open("r+b") as file:
            os.pwrite(file.fileno(), b"new", 9 * MIB)
        os.utime(cold, ns=(1, 1))  # however coarse the clock is
        return 2 * MIB

    with pytest.raises(shardload.SourceChangedError, match="replaced"):
        read(cold, sizes=overwrite)


@pytest.mark.parametrize("is_refused", [False, True])
def test_any_range_is_written_from_any_memory(is_refused, folder, monkeypatch):
    def pwrite(fd, data, position):
        if is_direct(fd) and is_refused:
            raise OSError(errno.EINVAL, "Invalid argument")
        written[is_direct(fd)] += (count := real(fd, data[:MIB], position))
        return count

    seeded, written, real = random.Random(2), Counter(), os.pwrite
    monkeypatch.setattr(os, "pwrite", pwrite)
    edges = sorted({0, 7, 4096, 4097, len(DATA), *seeded.sample(range(len(DATA)), 20)})
    memory = memoryview(mmap.mmap(-1, len(DATA) + 8192))
    with (folder / "x").open("wb", 0) as file:
        for start, stop in seeded.sample([*pairwise(edges)], len(edges) - 1):
            block = memory[start % 4096 + seeded.choice([0, 0, 0, 64]) :][: stop - start]
            block[:] = DATA[start:stop]
            direct_io.write(file.fileno(), block, start)
    assert (folder / "x").read_bytes() == DATA
    assert written.total() == len(DATA)
    assert (written[True] > 4 * MIB) != is_refused


def weights(seed=0):
    seeded = torch.Generator().manual_seed(seed)
    return {f"t{n}": torch.randn(n * 100_003 + 5, generator=seeded) for n in range(8)}


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_a_cold_checkpoint(save, folder, bytes_read):
    save(weights(), path := folder / "x")
    drop_from_cache(path)
    assert_same(dict(sorted(shardload.load(path).items())), weights())
    assert bytes_read["in place"] + bytes_read["bounced"] > path.stat().st_size / 2


@pytest.mark.parametrize("how", ["load", "cast", "verify", "stream"])
def test_a_cold_zip_needs_no_copy(how, folder, bytes_read):
    torch.save(saved := {"a": torch.randn(3_000_001), "b": torch.randn(2_000_003)}, folder / "x")
    drop_from_cache(path := folder / "x")
    if how == "verify":
        assert shardload.verify(path).checksum == "verified"
    elif how == "cast":
        assert_same(shardload.load(path, dtype=torch.half), {k: v.half() for k, v in saved.items()})
    else:
        assert_same(dict(sorted(dict(getattr(shardload, how)(path)).items())), saved)
    assert bytes_read["in place"] > 10 * bytes_read["bounced"] > 0


def test_a_cold_file_is_read_deeper_than_a_warm_one(folder, monkeypatch):
    def start(pool, limit, name):
        limits.append(limit)
        real(pool, limit, name)

    limits, real = [], ThreadPool.__init__
    monkeypatch.setattr(ThreadPool, "__init__", start)
    monkeypatch.setattr(session, "this_node", lambda: NodeInfo("here", 3))
    torch.save(weights(), path := folder / "x")
    shardload.load(path)
    drop_from_cache(path)
    shardload.load(path)
    assert limits == [3, 12]


def load_and_meanwhile(path, action, monkeypatch):
    def read_and_act(fd, buffers, position):
        if position > MIB and len(buffers[0]) > 200_000 and pending:
            pending.pop()()
        return real(fd, buffers, position)

    pending, real = [action], os.preadv
    monkeypatch.setattr(os, "preadv", read_and_act)
    loaded = shardload.load(path, config=shardload.Config(chunk_bytes=MIB, concurrency=1))
    assert not pending
    return dict(sorted(loaded.items()))


@pytest.mark.parametrize("event", ["link", "link and unlink", "chmod"])
def test_what_leaves_the_bytes_alone_is_no_change(event, tmp_path, monkeypatch):
    def act():
        while path.stat().st_ctime_ns == ctime_ns:  # the clock is coarse
            latest.unlink(missing_ok=True)
            path.chmod(0o400) if event == "chmod" else latest.hardlink_to(path)
        if event == "link and unlink":
            latest.unlink()

    safetensors.torch.save_file(weights(), path := tmp_path / "x")
    ctime_ns, latest = path.stat().st_ctime_ns, tmp_path / "latest"
    assert_same(load_and_meanwhile(path, act, monkeypatch), weights())


def test_a_rewrite_that_puts_mtime_back_is_a_change(tmp_path, monkeypatch):
    def rewrite():
        with path.open("r+b") as file:
            file.write(safetensors.torch.save(weights(1)))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    safetensors.torch.save_file(weights(), path := tmp_path / "x")
    before = path.stat()
    with pytest.raises(shardload.SourceChangedError):
        load_and_meanwhile(path, rewrite, monkeypatch)

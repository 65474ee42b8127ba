"""fsspec's caches, archives and wrappers, and filesystems that we know nothing of."""

import io
import os
import tarfile
import threading
import time
import types
import zipfile
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pyarrow.fs
import pytest
import safetensors.torch
import torch
from fsspec.implementations.memory import MemoryFileSystem

import shardload
from shardload import Config
from shardload._storage.location import Location
from shardload._storage.source import Source
from tests.support.compare import assert_same

IN_PARALLEL = Config(chunk_bytes="32KiB", concurrency=8)


def state(seed=0):
    """Safetensors has no checksum, so nothing would repair a wrong read."""
    return {f"t{n}": torch.arange(40_000.0) + seed + n for n in range(4)}


def encoded(seed=0):
    return safetensors.torch.save(state(seed))


def load(uri, options=None, **keywords):
    loaded = shardload.load(uri, storage_options=options, config=IN_PARALLEL, **keywords)
    return dict(sorted(loaded.items()))


def checkpoint_on(fs, path):
    """As Ray Train gives one."""
    filesystem = pyarrow.fs.PyFileSystem(pyarrow.fs.FSSpecHandler(fs))
    return types.SimpleNamespace(filesystem=filesystem, path=path)


class OneCursor(MemoryFileSystem):
    """All reads share one position, as they would one connection."""

    protocol = "onecursor"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("onecursor://"))

    def cat_file(self, path, start=None, end=None):
        OneCursor.position = start
        time.sleep(0.002)
        return super().cat_file(path, self.position, self.position + end - start)


@pytest.mark.parametrize(
    "uri", ["onecursor://a/x.safetensors", "dir://x.safetensors::onecursor://a"]
)
def test_an_unknown_filesystem_gets_one_call_at_a_time_from_all_loads(uri):
    fsspec.register_implementation("onecursor", OneCursor, clobber=True)
    OneCursor().pipe_file("/a/x.safetensors", encoded())
    with ThreadPoolExecutor(2) as pool:
        for loaded in pool.map(load, [uri] * 2):
            assert_same(loaded, state())


@pytest.mark.parametrize("uri", ["memory://a/x.bin", "dir://x.bin::memory://a"])
def test_a_known_one_is_read_in_parallel(uri, monkeypatch):
    MemoryFileSystem().pipe_file("/a/x.bin", b"ab")
    both, read = threading.Barrier(2, timeout=30), MemoryFileSystem.cat_file
    monkeypatch.setattr(
        MemoryFileSystem, "cat_file", lambda *a, **k: (both.wait(), read(*a, **k))[1]
    )
    with Source(Location.of(uri), Config(retries=0)) as source, ThreadPoolExecutor(2) as pool:
        file, _ = source.stat(source.location.path, 0)
        assert list(pool.map(lambda at: source.read(file, at, at + 1), [0, 1])) == [b"a", b"b"]


@pytest.mark.parametrize("cache", ["blockcache", "cached", "filecache", "simplecache"])
def test_a_cache_never_gives_an_older_version(cache, bucket, tmp_path, caplog):
    uri = f"{cache}::s3://bucket/x.safetensors"
    options = {"s3": bucket.storage_options("s3"), "cache_storage": str(tmp_path / "cache")}
    for seed in (0, 1):
        bucket.put("x.safetensors", encoded(seed))
        bucket.keep_checksums()
        assert_same(load(uri, options, checksum="required"), state(seed))
    assert f"{cache}:: is passed over" in caplog.text


def test_a_cache_that_is_not_in_the_uri_is_refused(tmp_path):
    MemoryFileSystem().pipe_file("/a/x.safetensors", encoded())
    cache = fsspec.filesystem("simplecache", target_protocol="memory", cache_storage=str(tmp_path))
    for uri, options in [
        (checkpoint_on(cache, "/a/x.safetensors"), None),
        ("filecache:///a/x.safetensors", {"target_protocol": "memory"}),
    ]:
        with pytest.raises(shardload.ShardloadError, match=r"behind fsspec's \w+CacheFileSystem"):
            load(uri, options)


def pack(kind, path, data):
    """As a reproducible build does, with one time for every member."""
    if kind == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(zipfile.ZipInfo("run/model.safetensors"), data)
    else:
        with tarfile.open(path, "w") as archive:
            member = tarfile.TarInfo("run/model.safetensors")
            member.size, member.mtime = len(data), 1
            archive.addfile(member, io.BytesIO(data))


@pytest.mark.parametrize("kind", ["zip", "tar"])
@pytest.mark.parametrize("via", ["", "simplecache::"])
def test_a_member_of_an_archive_has_the_archives_version(kind, via, tmp_path):
    path, cache = tmp_path / "archive", shardload.TensorCache()
    uri = f"{kind}://run::{via}file://{path}"
    for seed in (0, 1):
        pack(kind, path, encoded(seed))
        os.utime(path, (seed + 1, seed + 1))
        assert_same(load(uri, cache=cache), state(seed))
    with Source(Location.of(uri).child("model.safetensors"), Config()) as source:
        file, _ = source.stat(source.location.path, 0)
        pack(kind, path, encoded(2))
        with pytest.raises(shardload.SourceChangedError):
            source.confirm(file)


def test_a_wrappers_listing_is_fresh(bucket):
    options = {"s3": bucket.storage_options("s3")}
    for step in (1, 2):
        saved = {"w": torch.ones(1000 * step)}
        bucket.put("run/model.safetensors", safetensors.torch.save(saved))
        assert_same(load("dir://run::s3://bucket", options), saved)


def test_two_colons_in_a_key_make_no_chain(bucket):
    bucket.put("a::filecache::b/x.safetensors", encoded())
    assert_same(shardload.load(**bucket.at("a::filecache::b/x.safetensors")), state())

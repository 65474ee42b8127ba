import contextlib
import os
import subprocess
import sys

import pytest

from shardload import Config
from shardload._storage.cache.folder import CacheFolder

MIB = 1 << 20


@pytest.fixture
def folder(tmp_path):
    return CacheFolder(Config(cache_dir=tmp_path / "cache", cache_bytes="3.5MiB"))


def add(folder, key, name="data"):
    with folder.entry("ranges", key) as entry:
        (entry.path / name).write_bytes(bytes(MIB))
        return entry.path


def test_the_least_recently_used_entry_that_nobody_holds_is_evicted(folder):
    paths = {key: add(folder, key) for key in "abc"}
    with folder.entry("ranges", "a"):
        for age, key in enumerate("bca"):
            os.utime(paths[key], (100 - age, 100 - age))
        assert folder.reserve(3 * MIB) is None
        assert all(path.exists() for path in paths.values())
        folder.reserve(MIB).close()
    assert sorted(folder.path.iterdir()) == sorted([paths["a"], paths["b"]])


def test_reserved_room_is_not_given_twice(folder):
    with folder.reserve(3 * MIB) as first:
        assert folder.reserve(MIB) is None
        assert folder.reserve(MIB // 4, onto=first).nbytes == 13 * MIB // 4
        first.spend(MIB)
        folder.reserve(MIB).close()


def test_a_killed_process_holds_nothing_and_its_leavings_are_cleared(folder):
    path = add(folder, "a", "tmp-1")
    (folder.path / f"reserved-{1:032x}").write_bytes(bytes(3 * MIB))
    hold = "import fcntl,os,sys\nfor p in sys.argv[1:]: fcntl.flock(os.open(p,0),fcntl.LOCK_EX)\n"
    command = [sys.executable, "-c", hold + "print(flush=True); input()"]
    with subprocess.Popen([*command, *folder.path.iterdir()], stdin=-1, stdout=-1) as holder:
        holder.stdout.readline()
        assert folder.reserve(MIB) is None
        assert (path / "tmp-1").exists()
        holder.kill()
    folder.reserve(MIB).close()
    assert list(folder.path.rglob("*")) == [path]


def test_an_entry_has_one_writer_at_a_time(folder):
    with folder.entry("ranges", "a") as one, folder.entry("ranges", "a") as other:
        with one.writing(0) as first, other.writing(0) as second:
            assert (first, second) == (True, False)
        with other.writing(0) as second:
            assert second


def test_the_folder_is_private_and_under_the_users_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert CacheFolder(Config()).root == tmp_path / ".cache/shardload"
    entry = add(CacheFolder(Config(cache_dir="~/c")), "a")
    assert entry.parents[1] == tmp_path / "c"
    assert {path.stat().st_mode & 0o777 for path in (entry, *entry.parents[:2])} == {0o700}


def test_a_folder_that_others_could_plant_entries_in_is_refused(tmp_path, monkeypatch):
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o1777)
    with pytest.raises(PermissionError, match="written by every user"):
        CacheFolder(Config(cache_dir=tmp_path / "open"))
    (tmp_path / "v1").symlink_to(tmp_path / "open")
    with pytest.raises(PermissionError, match="is a link"):
        CacheFolder(Config(cache_dir=tmp_path))
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(PermissionError, match="belongs to another user"):
        CacheFolder(Config(cache_dir=tmp_path / "theirs"))


def test_what_else_is_in_the_folder_is_left_alone(tmp_path):
    """A folder of models may well have a "v1"."""
    own = [tmp_path / "v1" / name for name in ("model.pt", "removed-layers/a", "unet/tmp.bin")]
    for path in own:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(MIB))
    config = Config(cache_dir=tmp_path, cache_bytes=MIB)
    (tmp_path / "v1").chmod(0o755)
    with pytest.raises(PermissionError, match="files that are not the cache's"):
        CacheFolder(config)
    assert (tmp_path / "v1").stat().st_mode & 0o777 == 0o755
    (tmp_path / "v1").chmod(0o700)
    CacheFolder(config).reserve(MIB).close()
    assert all(path.exists() for path in own)


def test_a_range_that_is_published_while_room_is_made_counts(tmp_path, monkeypatch):
    cache, scandir = CacheFolder(Config(cache_dir=tmp_path, cache_bytes=1 << 20)), os.scandir

    def list_then_publish(path):
        listed = list(scandir(path))
        if unpublished.exists():
            unpublished.rename(entry.path / "0-700000")
        return contextlib.nullcontext(listed)

    with cache.entry("ranges", "a") as entry, cache.reserve(0) as other:
        (unpublished := entry.path / f"tmp-{other.owner}-0-700000").write_bytes(os.urandom(700_000))
        with monkeypatch.context() as patch:
            patch.setattr(os, "scandir", list_then_publish)
            patch.setattr(type(cache.path), "glob", lambda *_: [])
            assert cache.reserve(700_000) is None


def test_an_entry_that_is_made_while_room_is_made_counts(tmp_path, monkeypatch):
    cache, listdir = CacheFolder(Config(cache_dir=tmp_path, cache_bytes=1 << 20)), os.listdir

    def list_then_write(folder):
        names = listdir(folder)
        if other.nbytes:
            entry = held.enter_context(cache.entry("ranges", "a"))
            (entry.path / "0-700000").write_bytes(os.urandom(700_000))
            other.spend(700_000)
        return names

    with contextlib.ExitStack() as held, cache.reserve(700_000) as other:
        monkeypatch.setattr(os, "listdir", list_then_write)
        assert cache.reserve(700_000) is None


@pytest.mark.parametrize("listings_before", [1, 2])
def test_a_snapshot_that_is_published_while_room_is_made_counts(
    listings_before, tmp_path, monkeypatch
):
    cache, scandir = CacheFolder(Config(cache_dir=tmp_path, cache_bytes=1 << 20)), os.scandir
    listings = []

    def list_then_publish(path):
        listings.append(listed := list(scandir(path)))
        if len(listings) == listings_before:
            draft.rename(entry.path / "copy")
        return contextlib.nullcontext(listed)

    with cache.entry("snapshot", "a") as entry:
        (draft := entry.path / f"tmp-{'0' * 32}").mkdir()
        (draft / "weights").write_bytes(os.urandom(700_000))
        with monkeypatch.context() as patch:
            patch.setattr(os, "scandir", list_then_publish)
            patch.setattr(type(cache.path), "glob", lambda *_: [])
            assert cache.reserve(700_000) is None

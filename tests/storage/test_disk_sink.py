"""Writing to a disk: durability, links, modes, space, and ranks that do not share it."""

import errno
import os
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest

from shardload import Config, ShardloadError
from shardload._storage.location import Location
from shardload._storage.sink import Sink
from shardload._write.folder_commit import FolderCommit
from tests.support.sinks import DATA, contents, write_all


def sink_of(folder):
    return Sink(Location.of(folder), Config(chunk_bytes=1000, retries=1))


@pytest.fixture
def sink(tmp_path):
    with sink_of(tmp_path) as made:
        yield made


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("overwrite", [False, True])
def test_the_file_is_flushed_before_it_shows_and_its_folders_after(
    sink, tmp_path, monkeypatch, overwrite
):
    synced, target = [], tmp_path / "a/b/x"

    def fsync(fd):
        path = Path(os.readlink(f"/proc/self/fd/{fd}"))
        synced.append((path if path.is_dir() else "file", target.exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    sink.put("a/b/x", DATA, overwrite=overwrite)
    assert synced[:2] == [(tmp_path, False), (tmp_path / "a", False)]
    assert synced.count(("file", False)) == 5  # by whoever wrote each part, and at the commit
    assert synced[-1] == (target.parent, True)


@pytest.mark.parametrize("call", ["pwritev", "fsync", "ftruncate", "replace"])
def test_a_disk_that_fills_keeps_the_old_file(sink, tmp_path, monkeypatch, call):
    sink.put("x", b"old")
    monkeypatch.setattr(os, call, failing(errno.ENOSPC))
    with pytest.raises(OSError, match=r"/x cannot be written: No space.*Free some") as caught:
        sink.put("x", DATA, overwrite=True)
    assert (caught.value.errno, contents(tmp_path)) == (errno.ENOSPC, {"x": b"old"})


def test_files_that_cannot_fit_together_are_refused_at_once(tmp_path, monkeypatch):
    disk = SimpleNamespace(f_blocks=100, f_bavail=100, f_bfree=100, f_frsize=4096)
    monkeypatch.setattr(os, "statvfs", lambda _: disk)
    with Sink(Location.of(tmp_path), Config()) as sink:
        sink.stage("written", DATA * 100)
        sink.begin("x", 300_000)
        with pytest.raises(OSError, match=r"y cannot be written: the save needs .* are free"):
            sink.begin("y", 300_000)
    assert not contents(tmp_path)


def test_short_writes_of_many_views_are_continued(tmp_path, monkeypatch):
    real = os.pwritev
    monkeypatch.setattr(os, "pwritev", lambda fd, v, at: real(fd, [b"".join(v)[:1001]], at))
    with Sink(Location.of(tmp_path), Config()) as sink:
        upload = sink.begin("x", len(DATA))
        views = [DATA[at : at + 2] for at in range(0, len(DATA), 2)]
        sink.commit(upload, [sink.write(upload, 0, views)])
    assert contents(tmp_path) == {"x": DATA}


def test_a_rank_on_another_disk_is_told(tmp_path):
    with sink_of(tmp_path / "one") as first, sink_of(tmp_path / "two") as second:
        with pytest.raises(ShardloadError, match="do not share this disk"):
            write_all(second, first.begin("x", len(DATA)), DATA)
        assert not (tmp_path / "two").exists()
    assert not contents(tmp_path)


def test_a_mount_that_gives_a_rank_its_own_copy_leaves_no_holes(tmp_path):
    data = DATA[:1000] + bytes(500) + b"\1" + bytes(499)
    with sink_of(tmp_path / "one") as first, sink_of(tmp_path / "two") as second:
        upload = first.begin("x", len(data))
        (tmp_path / "two").mkdir()
        (tmp_path / "two" / next((tmp_path / "one").iterdir()).name).touch()
        receipts = [first.write(upload, 0, [data[:1000]]), second.write(upload, 1, [data[1000:]])]
        with pytest.raises(ShardloadError, match=r"part 1 did not arrive.*do not share"):
            first.commit(upload, receipts)
    assert not contents(tmp_path / "one")


def test_a_link_stays_and_its_target_is_replaced(sink, tmp_path):
    sink.put("elsewhere/real", b"old")
    (link := tmp_path / "x").symlink_to("elsewhere/real")
    with sink_of(link) as named:
        with pytest.raises(FileExistsError):
            named.put("", b"new")
        named.put("", b"new", overwrite=True)
        assert link.is_symlink()
        named.remove()
    assert contents(tmp_path) == {"elsewhere/real": b"new"}


def test_a_new_file_follows_the_umask_and_a_replaced_one_keeps_its_mode(sink, tmp_path):
    before = os.umask(0o027)
    try:
        sink.put("x", b"old")
        assert stat.S_IMODE((tmp_path / "x").stat().st_mode) == 0o640
        (tmp_path / "x").chmod(0o604)
        staged = sink.stage("x", b"new", overwrite=True)
        assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o604}
        sink.commit(*staged)
    finally:
        os.umask(before)


def test_a_read_only_file_is_not_replaced(sink, tmp_path, monkeypatch):
    sink.put("x", b"old")
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write any file
    with pytest.raises(PermissionError, match="read-only"):
        sink.put("x", b"new", overwrite=True)


def test_only_a_file_is_replaced_or_removed(sink, tmp_path):
    sink.put("folder/file", b"")
    os.mkfifo(tmp_path / "pipe")
    for name, error in [
        ("folder", IsADirectoryError),
        ("pipe", ValueError),
        ("folder/file/below/x", NotADirectoryError),
    ]:
        with pytest.raises(error, match=name):
            sink.put(name, b"new", overwrite=True)
    with pytest.raises(OSError, match="cannot be removed"):
        sink.remove("folder")
    assert contents(tmp_path) == {"folder/file": b""}


@pytest.mark.parametrize("name", ["x" * 255, "\N{GRINNING FACE}" * 63])
def test_the_longest_name_can_be_written(sink, tmp_path, name):
    sink.put(name, b"data")
    assert contents(tmp_path) == {name: b"data"}


def test_a_disk_without_hard_links_or_flushing_of_folders(sink, tmp_path, monkeypatch):
    unsupported = failing(errno.EINVAL)
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    monkeypatch.setattr(
        os, "fsync", lambda fd: stat.S_ISDIR(os.fstat(fd).st_mode) and unsupported()
    )
    first, second = sink.stage("x", b"first"), sink.stage("x", b"second")
    sink.commit(*first)
    with pytest.raises(FileExistsError):
        sink.commit(*second)
    assert contents(tmp_path) == {"x": b"first"}


def test_a_link_that_nfs_repeats_counts(sink, tmp_path, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda *a, **k: link(*a, **k) or link(*a, **k))
    sink.put("x", b"data")
    assert contents(tmp_path) == {"x": b"data"}


def test_a_rename_that_nfs_repeats_counts(sink, tmp_path, monkeypatch):
    sink.put("x", b"old")
    replace = os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: replace(*paths) or replace(*paths))
    sink.put("x", b"new", overwrite=True)
    assert contents(tmp_path) == {"x": b"new"}


def test_the_loser_of_a_race_spares_a_file_of_the_same_size_and_second(sink, tmp_path):
    ours = [sink.stage("shard", b"ours"), sink.stage("index", b"ours")]
    (tmp_path / "shard").write_bytes(b"them")
    for path in tmp_path.iterdir():
        os.utime(path, (1000, 1000))  # Lustre keeps whole seconds
    with pytest.raises(FileExistsError):
        FolderCommit(sink, ours, overwrite=False).run()
    assert contents(tmp_path) == {"shard": b"them"}

"""A snapshot in the cache: whole or absent, made once, and used again only while it is right."""

import errno
import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from typer.testing import CliRunner

import shardload
from shardload._cli.app import app
from shardload._snapshot import inventory, snapshots
from shardload._storage.cache.folder import CacheFolder
from tests.support.caches import forked
from tests.support.folders import contents_of, copies_in, write_model
from tests.support.hub import Hub

WEIGHTS_BYTES = 2 * 256 * 256 * 4


@pytest.fixture
def take(bucket, folder, config):
    return lambda name="toy", **how: shardload.snapshot(
        **bucket.at(name), **{"config": config} | how
    )


def on_the_weights(bucket, action):
    """Once, before the first answer that has tensors in it."""
    once = threading.Lock()

    def intercept(request):
        is_data = request.headers["Range"] not in (None, "bytes=0-0")
        if is_data and request.path.endswith("toy/model.safetensors") and once.acquire(False):
            action()

    bucket.intercept = intercept


@pytest.mark.parametrize("weights", [True, False])
def test_it_is_used_again_while_the_versions_hold(weights, take, bucket):
    path = take(weights=weights)
    (path / "__pycache__").mkdir()
    (path / "__pycache__/model.pyc").touch()
    (path / "config.json").chmod(0o400)
    bucket.take_counts()
    assert take(weights=weights) == path != take(weights=not weights)
    bucket.take_counts()
    assert take(weights=weights) == path and bucket.take_counts()["bytes"] < 10
    assert (path / "__pycache__/model.pyc").exists()


@pytest.mark.parametrize("change", ["replace", "add", "delete"])
def test_a_change_makes_a_new_one_of_the_files_that_changed(change, take, bucket, folder):
    old, before = take(), contents_of(folder)
    if change == "delete":
        (folder / "config.json").unlink()
    else:
        bucket.put("toy/config.json" if change == "replace" else "toy/new/file", b"{}")
    bucket.take_counts()
    assert contents_of(take()) == contents_of(folder) and contents_of(old) == before
    assert bucket.take_counts()["bytes"] < 100


def test_a_rewrite_on_a_disk_is_seen_though_it_keeps_the_time(bucket, folder, config):
    shardload.snapshot(folder, config=config)
    bucket.flip_at_rest("toy/model.safetensors", 100_000)
    assert contents_of(shardload.snapshot(folder, config=config)) == contents_of(folder)


def test_a_store_with_no_versions_is_always_read(folder, config, monkeypatch):
    monkeypatch.setattr("shardload._storage.backends.filesystem._version", lambda *_: "")
    uri, options = "dir://toy", {"path": str(folder.parent), "target_protocol": "file"}
    for text in (b"1", b"2"):
        (folder / "config.json").write_bytes(text)
        path = shardload.snapshot(uri, storage_options=options, config=config)
        assert contents_of(path) == contents_of(folder)


@pytest.mark.parametrize("damage", ["flip", "cut", "delete", "add", "inventory", "everything"])
def test_a_damaged_one_is_made_again(damage, take, folder, config):
    path = take()
    weights, status = path / "model.safetensors", (path / "model.safetensors").stat()
    if damage == "flip":
        with weights.open("r+b") as file:
            os.pwrite(file.fileno(), b"wrong", 100_000)
        os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    else:
        {
            "cut": lambda: os.truncate(weights, 100),
            "delete": weights.unlink,
            "add": (path / "adapter_config.json").touch,
            "inventory": lambda: (path.parent / ".inventory.json").write_text("[1]"),
            "everything": lambda: shutil.rmtree(config.cache_dir),
        }[damage]()
    assert take() == path and contents_of(path) == contents_of(folder)
    assert copies_in(config) == [path.parent]


def test_required_finds_damage_that_left_no_trace(take, bucket, folder, monkeypatch):
    monkeypatch.setattr(inventory, "stamp_of", lambda path: [path.stat().st_size])
    bucket.keep_checksums()
    (take() / "deep/er/a b+é.txt").write_text("rot!")
    assert contents_of(take(checksum="required")) == contents_of(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "new", "deleted"])
def test_a_change_meanwhile_leaves_nothing(name, take, bucket, folder, config):
    delete = (folder / "deep/er/a b+é.txt").unlink
    on_the_weights(bucket, delete if name == "deleted" else lambda: bucket.put(f"toy/{name}", b"1"))
    with pytest.raises(shardload.SourceChangedError, match=name):
        take()
    assert copies_in(config) == []
    assert contents_of(take()) == contents_of(folder)


def test_all_of_it_is_on_the_disk_before_it_appears(take, monkeypatch):
    """So that a power cut cannot leave the name without the contents."""
    events, sync, rename = [], os.fsync, os.rename
    monkeypatch.setattr(os, "fsync", lambda fd: (sync(fd), events.append(os.fstat(fd).st_ino)))
    monkeypatch.setattr(os, "rename", lambda *a, **k: (rename(*a, **k), events.append("rename")))
    copy = take().parent
    synced = set(events[: events.index("rename")])
    assert {path.stat().st_ino for path in (copy, *copy.rglob("*"))} <= synced
    assert copy.parent.stat().st_ino in events[events.index("rename") :]


def test_threads_that_ask_at_once_share_one_download(take, bucket, folder):
    bucket.bytes_per_s = 2e6
    with ThreadPoolExecutor(3) as pool:
        [path] = set(pool.map(lambda _: take(), range(3)))
    assert contents_of(path) == contents_of(folder)
    assert bucket.take_counts()["bytes"] < 1.5 * WEIGHTS_BYTES


def test_a_process_is_waited_for_but_not_once_it_is_stopped_or_killed(take, bucket, folder, config):
    is_reading, may_go_on = threading.Event(), threading.Event()
    on_the_weights(bucket, lambda: (is_reading.set(), may_go_on.wait()))
    slow = replace(config, stall_s=60, timeout_s=60)
    with forked(lambda: take(config=slow)) as first, ThreadPoolExecutor(1) as pool:
        try:
            assert is_reading.wait(120)
            [draft] = copies_in(config)
            second = pool.submit(take, config=replace(config, timeout_s=1.5))
            with pytest.raises(TimeoutError):
                second.result(3.5)
            assert copies_in(config) == [draft] and draft.name.startswith("tmp")
            os.kill(first.pid, signal.SIGSTOP)
            assert contents_of(second.result()) == contents_of(folder)
        finally:
            first.kill()
            may_go_on.set()
    shutil.rmtree(second.result().parent)
    assert copies_in(config) == [draft]
    path = take()
    assert contents_of(path) == contents_of(folder) and copies_in(config) == [path.parent]


def test_it_stays_under_the_limit_and_is_kept_from_other_processes(take, bucket, config):
    config = replace(config, cache_bytes=int(2 * WEIGHTS_BYTES))
    write_model(bucket.folder / "other")
    first = take(config=config)
    assert CacheFolder(config).reserve(WEIGHTS_BYTES) is None and first.exists()
    assert take("other", config=config).exists() and not first.exists()
    with pytest.raises(shardload.LimitError, match=r"s3://bucket/toy needs .* Config.cache_bytes"):
        take(config=replace(config, cache_bytes=1000))


def test_a_refusal_for_room_gives_up_no_other_snapshot(take, bucket, config):
    write_model(bucket.folder / "other")
    first = take()
    with pytest.raises(shardload.LimitError):
        take("other", config=replace(config, cache_bytes=1000))
    assert first.exists() and first.parents[1] in snapshots._held


def test_a_full_disk_is_named_and_leaves_nothing(take, config, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", refuse)
    with pytest.raises(shardload.LimitError, match=r"snapshot of s3://bucket/toy .* No space"):
        take()
    assert copies_in(config) == []


def test_the_command_prints_only_the_path(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def run(*flags):
        return CliRunner().invoke(app, ["snapshot", str(folder), *flags], catch_exceptions=False)

    assert run().stdout == f"{shardload.snapshot(folder)}\n"
    assert run("--no-weights").stdout == f"{shardload.snapshot(folder, weights=False)}\n"
    assert Path(json.loads(run("--json").stdout)["path"]) == shardload.snapshot(folder)
    refused = run("--require-checksum")
    assert (refused.exit_code, refused.stdout) == (1, "") and "cannot be verified" in refused.stderr


def test_a_commit_on_the_hub_meanwhile_is_seen_past_the_old_redirect(tmp_path, config, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with Hub(tmp_path / "hub") as hub:
        old = hub.put("old", b"old weights").rename(tmp_path / "old")
        shutil.copy2(old, hub.folder / "model.onnx")

        def commit(request):
            if request.path.startswith("/cdn/") and request.headers["Range"] != "bytes=0-0":
                hub.signing_key, hub.intercept = 1, serve_the_old_blob
                hub.put("model.onnx", b"new weights")
            return hub.intercept is not commit and serve_the_old_blob(request)

        def serve_the_old_blob(request):
            return request.query.get("Signature") == "0" and not request.send_object(old)

        hub.intercept = commit
        with pytest.raises(shardload.SourceChangedError, match="onnx' was replaced"):
            shardload.snapshot(**hub.at(""), config=config)


def test_a_write_that_fails_in_the_background_is_not_lost(take, bucket, config, monkeypatch):
    has_failed, sync = threading.Event(), inventory.sync

    def fail_once(path):
        if has_failed.is_set():
            return sync(path)
        has_failed.set()
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    def hold_back(request):
        if (request.headers["Range"] or "").startswith(f"bytes={1 << 20}-"):
            has_failed.wait(30)

    bucket.put("large/file.json", bytes(2 << 20))
    bucket.intercept = hold_back
    monkeypatch.setattr(inventory, "sync", fail_once)
    with pytest.raises(shardload.ShardloadError, match="Input/output error"):
        take("large", config=replace(config, chunk_bytes=1 << 20))

"""A snapshot is the store's folder, byte for byte, or an error."""

import io
import os
import shutil
import zipfile
from dataclasses import replace

import fsspec
import pytest
import torch

import shardload
from shardload._snapshot import inventory
from tests.support import samples
from tests.support.folders import contents_of, copies_in, flip_once, write_model
from tests.support.hub import Hub


@pytest.mark.parametrize("transport", ["auto", "fsspec"])
@pytest.mark.parametrize("scheme", ["s3", "gs", "file"])
def test_it_is_the_folder_with_its_subfolders(scheme, transport, bucket, folder, config):
    bucket.put("toy-2/stranger.txt", b"beside it")
    bucket.keep_checksums()
    config = replace(config, transport=transport, chunk_bytes=100_000)
    path = shardload.snapshot(**bucket.at("toy/", scheme), config=config)
    assert contents_of(path) == contents_of(folder)
    assert path.name == "toy" and path.is_relative_to(config.cache_dir)


def test_from_the_hub_with_its_sha_256(tmp_path, config, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with Hub(tmp_path / "hub") as hub:
        write_model(hub.folder)
        assert contents_of(shardload.snapshot(**hub.at(""), config=config)) == contents_of(
            hub.folder
        )
        hub.flip_at_rest("model.safetensors", 5000)
        with pytest.raises(shardload.CorruptCheckpointError, match="the Hub's SHA-256"):
            shardload.snapshot(**hub.at(""), config=replace(config, cache_dir=tmp_path / "new"))


def test_from_any_filesystem_of_fsspec(folder, config, tmp_path):
    memory = fsspec.filesystem("memory")
    memory.put(str(folder), root := f"/{tmp_path.name}", recursive=True)
    try:
        assert contents_of(shardload.snapshot(f"memory:/{root}", config=config)) == contents_of(
            folder
        )
    finally:
        memory.rm(root, recursive=True)
    archive = shutil.make_archive(tmp_path / "all", "zip", folder.parent)
    path = shardload.snapshot(f"zip://toy::file://{archive}", config=config)
    assert contents_of(path) == contents_of(folder)


def test_by_default_it_is_in_the_users_cache_folder(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    path = shardload.snapshot(folder)
    assert path.is_relative_to(tmp_path / "home/shardload")
    assert not any(each.stat().st_mode & 0o077 for each in (path, *path.rglob("*")))


def test_what_is_no_folder_that_lists_is_refused_by_name(bucket, folder, config):
    with pytest.raises(shardload.UnsupportedFormatError, match="bucket/toy cannot be listed"):
        shardload.snapshot(**bucket.at("toy", "http"), config=config)
    for scheme in ("s3", "gs", "file"):
        with pytest.raises(FileNotFoundError, match="bucket/to does not exist"):
            shardload.snapshot(**bucket.at("to", scheme), config=config)
        with pytest.raises(NotADirectoryError, match=r"config\.json is a file"):
            shardload.snapshot(**bucket.at("toy/config.json", scheme), config=config)
    with pytest.raises(ValueError, match="open file"):
        shardload.snapshot(io.BytesIO(), config=config)
    with pytest.raises(ValueError, match="holds the cache itself"):
        shardload.snapshot(folder, config=replace(config, cache_dir=folder / "cache"))
    bucket.intercept = lambda r: "prefix" in r.query and not r.refuse(403, "AccessDenied")
    with pytest.raises(PermissionError, match="s3://bucket/toy cannot be listed"):
        shardload.snapshot(**bucket.at("toy"), config=config)


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_no_name_leads_outside(scheme, bucket, folder, config):
    for name in ("../out", "a/../../out", "/out", "a//b", "./a", "..", "a\0b"):
        bucket.aliases = {f"toy/{name}": folder / "config.json"}
        with pytest.raises(shardload.UnsafeCheckpointError, match="no path inside a folder"):
            shardload.snapshot(**bucket.at("toy", scheme), config=config)
    assert copies_in(config) == []


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_folder_marks_are_no_files_and_a_file_cannot_be_a_folder(scheme, bucket, folder, config):
    bucket.aliases = dict.fromkeys(
        ["toy/", "toy/deep/", "toy/void/", "toy/deep"], folder / ".empty"
    )
    path = shardload.snapshot(**bucket.at("toy", scheme), config=config)
    assert contents_of(path) == contents_of(folder)
    bucket.aliases["toy/deep"] = folder / "config.json"
    with pytest.raises(shardload.UnsupportedFormatError, match="a file and a folder named 'deep'"):
        shardload.snapshot(**bucket.at("toy", scheme), config=config)


def test_an_archives_names_do_not_lead_outside(tmp_path, config):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("toy/config.json", "{}")
        archive.writestr("toy/../../out", "x")
    with pytest.raises(shardload.UnsafeCheckpointError, match="no path inside a folder"):
        shardload.snapshot(f"zip://toy::file://{tmp_path}/all.zip", config=config)


def test_a_disks_links_become_files_unless_they_lead_nowhere_or_round(folder, config, tmp_path):
    (source := tmp_path / "linked").mkdir()
    (source / "config.json").symlink_to(folder / "config.json")
    (source / "dense").symlink_to(folder / "2_Dense")
    path = shardload.snapshot(source, config=config)
    assert set(contents_of(path)) == {"config.json", "dense/model.safetensors"}
    assert not any(each.is_symlink() for each in path.rglob("*"))
    for target in (source, source / "absent"):
        (source / "bad").symlink_to(target)
        with pytest.raises(shardload.UnsupportedFormatError, match="bad is a link"):
            shardload.snapshot(source, config=config)
        (source / "bad").unlink()


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (("CRC32", 50_000), "model.safetensors"),
        (("SHA1", 50_000), "model.safetensors"),
        (("CRC32C",), "spk_dict.pt"),
        (("CRC32C",), "config.json"),
        (("SHA256",), "config.json"),
    ],
)
def test_the_stores_checksum_covers_every_file(kind, name, bucket, folder, config, tmp_path):
    bucket.keep_checksums(*kind)
    seen = flip_once(bucket, name, 12)  # in a zip, the time of a record, which nothing else covers
    assert contents_of(shardload.snapshot(**bucket.at("toy"), config=config)) == contents_of(folder)
    assert len(seen) > 1
    bucket.flip_at_rest(f"toy/{name}", 12)
    config = replace(config, cache_dir=tmp_path / "new")
    with pytest.raises(shardload.CorruptCheckpointError, match=f"toy/{name} is damaged"):
        shardload.snapshot(**bucket.at("toy"), config=config)
    assert copies_in(config) == []


@pytest.mark.parametrize(
    ("offset", "skip"), [(100_000, 0), (100, 0), (28, 0), (-200, 0), (-200, 1), (-31, 1)]
)
def test_a_torch_zip_checks_itself_on_the_way(offset, skip, bucket, config):
    name = "weights.pt" if skip else "no-suffix"
    path = bucket.put(f"toy/{name}", {"w": torch.randn(100_000)})
    seen = flip_once(bucket, name, offset % path.stat().st_size, skip)
    copy = shardload.snapshot(**bucket.at("toy"), config=config)
    assert contents_of(copy) == contents_of(path.parent) and len(seen) > skip + 1


@pytest.mark.parametrize("scheme", ["s3", "file"])
@pytest.mark.parametrize("damage", ["flip", "cut", "deflated"])
def test_a_damaged_torch_zip_is_named(damage, scheme, bucket, config):
    path = bucket.put("toy/weights.pt", {"w": torch.randn(100_000)})
    if damage == "deflated":
        old = zipfile.ZipFile(io.BytesIO(path.read_bytes()))
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
            for name in old.namelist():
                new.writestr(name, old.read(name))
        sound = shardload.snapshot(**bucket.at("toy", scheme), checksum="required", config=config)
        assert contents_of(sound) == contents_of(path.parent)
        shutil.rmtree(config.cache_dir)
    if damage == "cut":
        os.truncate(path, 200_000)
    else:
        bucket.flip_at_rest("toy/weights.pt", 200_000)
    unchecked = shardload.snapshot(**bucket.at("toy", scheme), checksum=False, config=config)
    assert contents_of(unchecked) == contents_of(path.parent)
    with pytest.raises(shardload.CorruptCheckpointError, match=r"weights\.pt is damaged"):
        shardload.snapshot(**bucket.at("toy", scheme), config=config)


def test_other_zips_and_checkpoints_of_every_format_are_copied(tmp_path, config):
    for kind in samples.FORMATS:
        samples.write(kind, tmp_path / "all" / kind)
    (tmp_path / "all/notes.zip").write_bytes(b"PK\3\4 and no more")
    with zipfile.ZipFile(tmp_path / "all/other.bin", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("a", "b")
    assert contents_of(shardload.snapshot(tmp_path / "all", config=config)) == contents_of(
        tmp_path / "all"
    )


def test_required_refuses_what_nothing_can_verify_even_if_it_is_there(bucket, folder, config):
    shardload.snapshot(**bucket.at("toy"), config=config)
    bucket.take_counts()
    with pytest.raises(shardload.MismatchError, match=r"model\.safetensors cannot be verified"):
        shardload.snapshot(**bucket.at("toy"), checksum="required", config=config)
    assert bucket.take_counts()["bytes"] < 1000
    bucket.keep_checksums()
    path = shardload.snapshot(**bucket.at("toy"), checksum="required", config=config)
    assert contents_of(path) == contents_of(folder)


def test_it_outlasts_a_bad_network(bucket, folder, config):
    bucket.keep_checksums("CRC32", 50_000)
    bucket.faults = dict.fromkeys(["error", "reset", "cut", "flip"], 0.05)
    seen = []
    path = shardload.snapshot(
        **bucket.at("toy"),
        config=replace(config, chunk_bytes=20_000),
        progress=lambda *done: seen.append(done),
    )
    assert contents_of(path) == contents_of(folder) and bucket.take_counts()["faults"]
    assert inventory.is_intact(path, thorough=True)
    assert seen[-1][0] == seen[-1][1] > 500_000

"""`export` needs no more of a filesystem than new files. `save` needs a move."""

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

import shardload
from tests.support.compare import assert_same

STATE = {"a": torch.arange(300.0), "b": torch.ones(300)}


class Plain(MemoryFileSystem):
    protocol, denied = "plain", "nothing"
    cp_file = fsspec.AbstractFileSystem.cp_file

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("plain://"))

    def _open(self, path, mode="rb", **keywords):
        if mode != "rb" and path.endswith(self.denied):
            raise PermissionError(path)
        return super()._open(path, mode, **keywords)


class OnlyNewFiles(Plain):
    def _open(self, path, mode="rb", **keywords):
        if mode == "wb":
            raise NotImplementedError(mode)
        return super()._open(path, mode, **keywords)

    def rm_file(self, path):
        raise NotImplementedError


class FailingMoves(Plain):
    def mv(self, *_, **__):
        raise PermissionError


@pytest.fixture(params=[Plain, OnlyNewFiles, FailingMoves])
def folder(request, tmp_path):
    fsspec.register_implementation("plain", request.param, clobber=True)
    torch.save(STATE, tmp_path / "source.pt")
    return f"plain://{tmp_path}"


def names_in(path):
    return sorted(name.rpartition("/")[2] for name in MemoryFileSystem().find(str(path)))


def test_export_writes_in_place_where_save_refuses(folder, tmp_path):
    with pytest.raises((shardload.ShardloadError, PermissionError)):
        shardload.save(STATE, f"{folder}/saved.pt")
    result = shardload.export(tmp_path / "source.pt", folder, max_shard_size=1500)
    assert names_in(tmp_path) == [*result.shards, "model.safetensors.index.json"]
    assert_same(dict(shardload.load(folder)), STATE)


@pytest.mark.parametrize("folder", [Plain], indirect=True)
@pytest.mark.parametrize("denied", ["2-of-00002.safetensors", ".json"])
def test_an_export_that_fails_removes_its_files(folder, denied, tmp_path, monkeypatch):
    monkeypatch.setattr(Plain, "denied", denied)
    with pytest.raises(shardload.ShardloadError, match="access denied"):
        shardload.export(tmp_path / "source.pt", folder, max_shard_size=1500)
    assert not names_in(tmp_path)

"""The Lightning plugin saves and removes: what Lightning can, with the plugin's own options."""

import io
import threading

import fsspec
import lightning.pytorch as pl
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.pytorch.demos import BoringModel
from lightning.pytorch.plugins import AsyncCheckpointIO
from torch.distributed.tensor import DTensor

from shardload.lightning import CheckpointIO
from tests.support.compare import assert_same
from tests.support.saved_layouts import by_rows
from tests.support.sinks import mount_bucket

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
STATE = {"state_dict": {"w": torch.arange(6.0)}, "epoch": 1}


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def plugin_for(bucket, scheme="s3"):
    return CheckpointIO(storage_options=bucket.storage_options(scheme))


class Scored(BoringModel):
    def on_train_epoch_end(self):
        self.log("score", [3.0, 1.0, 4.0, 0.0, 9.0][self.current_epoch])


def fit(plugins, saver, epochs, resume_from=None):
    settings = {"max_epochs": epochs, "limit_train_batches": 1, "limit_val_batches": 0}
    trainer = pl.Trainer(accelerator="cpu", plugins=plugins, callbacks=saver, **settings, **QUIET)
    trainer.fit(Scored(), ckpt_path=resume_from)
    return trainer


@pytest.mark.filterwarnings("ignore")
def test_the_best_and_the_last_are_kept_in_a_bucket_and_plain_lightning_resumes(
    bucket, monkeypatch
):
    looking = bucket.storage_options("s3") | {"key": "read-only"}
    monkeypatch.setitem(fsspec.config.conf, "s3", looking)
    bucket.writes.fault = lambda r: "deny" if "read-only" in r.headers["Authorization"] else None
    bucket.put("run/notes.txt", b"so that Lightning lists the folder, and keeps the listing")
    # With one name for all, only Lightning's look into the bucket tells them apart.
    saver = pl.callbacks.ModelCheckpoint("s3://bucket/run", "best", "score", False, True, 2)
    trainer = fit([plugin_for(bucket)], saver, 4)
    best = [path.rpartition("/")[2] for path in saver.best_k_models]
    assert files_in(bucket.folder / "run") == [*sorted(best), "last.ckpt", "notes.txt"]
    assert {torch.load(bucket.folder / "run" / name)["epoch"] for name in best} == {1, 3}

    nothing = pl.callbacks.ModelCheckpoint(save_top_k=0)
    resumed = fit(None, nothing, 4, "s3://bucket/run/last.ckpt")
    assert resumed.global_step == 4
    assert_same(resumed.model.state_dict(), trainer.model.state_dict())


@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_it_saves_and_removes_with_its_own_options(bucket, scheme):
    plugin, uri = plugin_for(bucket, scheme), f"{scheme}://bucket/a[1].ckpt"
    for name in ("a1.ckpt", "sharded.ckpt/.metadata", "sharded.ckpt/a/0.distcp", "sharded.ckpt2"):
        bucket.put(name, b"1")
    plugin.save_checkpoint({}, uri)
    plugin.save_checkpoint(STATE, uri)
    assert_same(torch.load(bucket.folder / "a[1].ckpt"), STATE)
    for path in (uri, uri, f"{scheme}://bucket/sharded.ckpt"):
        plugin.remove_checkpoint(path)
    assert files_in(bucket.folder) == ["a1.ckpt", "sharded.ckpt2"]


def test_a_call_may_bring_its_options_and_run_in_the_background(bucket):
    plugin = AsyncCheckpointIO(CheckpointIO(storage_options={"endpoint_url": bucket.url}))
    plugin.save_checkpoint(STATE, "s3://bucket/a", storage_options=bucket.storage_options("s3"))
    plugin.teardown()
    assert_same(torch.load(bucket.folder / "a"), STATE)


@pytest.mark.parametrize("step", ["begin", "part", "commit"])
def test_a_refused_save_is_raised_and_leaves_the_old_file(bucket, step):
    bucket.put("last.ckpt", STATE)
    bucket.writes.fault = lambda request: "deny" if request.operation == step else None
    with pytest.raises(PermissionError, match=r"last\.ckpt"):
        plugin_for(bucket).save_checkpoint({"w": torch.ones(5 << 20)}, "s3://bucket/last.ckpt")
    assert_same(torch.load(bucket.folder / "last.ckpt"), STATE)


def test_options_that_can_only_read_give_way_to_the_environments(bucket, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", bucket.storage_options("s3"))
    bucket.writes.fault = lambda r: "deny" if "read-only" in r.headers["Authorization"] else None
    plugin = CheckpointIO(storage_options={"key": "read-only"})
    with pytest.warns(UserWarning, match="environment's credentials"):
        plugin.save_checkpoint(STATE, "s3://bucket/a")
    assert_same(torch.load(bucket.folder / "a"), STATE)
    with pytest.warns(UserWarning, match="environment's credentials"):
        plugin.remove_checkpoint("s3://bucket/a")
    # The environment's endpoint may be another store.
    plugin = CheckpointIO(storage_options={"key": "read-only", "endpoint_url": bucket.url})
    with pytest.raises(PermissionError):
        plugin.save_checkpoint(STATE, "s3://bucket/a")
    assert not files_in(bucket.folder)


def test_what_torch_saves_is_saved_as_torch_does(tmp_path):
    values = {
        "meta": torch.empty(3, device="meta"),
        "sparse": torch.eye(3).to_sparse(),
        "module": torch.nn.Linear(2, 2),
        "shard": by_rows(torch.arange(8.0), 2, 1),
        "whole shard": by_rows(torch.arange(8.0), 1, 0),
    }
    for name, value in values.items():
        CheckpointIO().save_checkpoint({"a": value}, tmp_path / "new" / name)
        TorchCheckpointIO().save_checkpoint({"a": value}, tmp_path / name)
        assert (tmp_path / "new" / name).stat().st_size == (tmp_path / name).stat().st_size
        found = torch.load(tmp_path / "new" / name, weights_only=False)["a"]
        assert type(found) is type(value)
        if isinstance(value, DTensor):
            assert_same(found.to_local(), value.to_local())
    with pytest.raises(TypeError, match="lock"):
        CheckpointIO().save_checkpoint({"a": threading.Lock()}, tmp_path / "new" / "meta")
    assert files_in(tmp_path / "new") == sorted(values)


def test_a_link_is_replaced_or_removed_and_its_target_stays(tmp_path):
    best, last, plugin = tmp_path / "best.ckpt", tmp_path / "last.ckpt", CheckpointIO()
    torch.save({"epoch": 0}, best)
    last.symlink_to(best.name)
    with pytest.raises(TypeError):
        plugin.save_checkpoint({"a": threading.Lock()}, last)
    assert last.is_symlink()
    plugin.save_checkpoint({"epoch": 1}, last)
    assert [torch.load(path)["epoch"] for path in (best, last)] == [0, 1]
    plugin.save_checkpoint({}, tmp_path / "folder" / "a")
    for target in (best, tmp_path / "folder"):
        (tmp_path / "link").symlink_to(target)
        plugin.remove_checkpoint(tmp_path / "link")
    assert files_in(tmp_path) == ["best.ckpt", "folder/a", "last.ckpt"]
    plugin.remove_checkpoint(tmp_path / "folder")
    assert not (tmp_path / "folder").exists()


class Unmoving(MemoryFileSystem):
    protocol = "unmoving"
    cp_file = fsspec.AbstractFileSystem.cp_file

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("unmoving://"))


@pytest.mark.parametrize("scheme", ["memory", "unmoving"])
def test_any_store_that_lightning_can_write_is_written(scheme, tmp_path):
    fsspec.register_implementation("unmoving", Unmoving, clobber=True)
    fs, folder, plugin = MemoryFileSystem(), f"/{tmp_path.name}", CheckpointIO()
    for state in ({}, STATE):
        plugin.save_checkpoint(state, f"{scheme}://{folder}/a")
    assert fs.find(folder) == [f"{folder}/a"]
    assert_same(torch.load(io.BytesIO(fs.cat(f"{folder}/a"))), STATE)
    plugin.remove_checkpoint(f"{scheme}://{folder}/a")
    assert not fs.find(folder)


def test_a_mounted_bucket_is_written_as_lightning_writes_it(tmp_path, monkeypatch):
    mount_bucket(tmp_path, monkeypatch)
    for state in ({}, STATE):
        CheckpointIO().save_checkpoint(state, tmp_path / "run" / "a")
    assert_same(torch.load(tmp_path / "run" / "a"), STATE)
    CheckpointIO().remove_checkpoint(tmp_path / "run" / "a")
    assert not files_in(tmp_path)


def test_the_environments_credentials_do_not_drop_the_encryption(bucket, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", bucket.storage_options("s3"))
    bucket.writes.fault = lambda r: "deny" if "x-amz-server-side-encryption" in r.headers else None
    options = {"s3_additional_kwargs": {"ServerSideEncryption": "aws:kms"}}
    with pytest.raises(PermissionError):
        CheckpointIO(storage_options=options | {"key": "a"}).save_checkpoint(STATE, "s3://bucket/a")
    assert not files_in(bucket.folder)

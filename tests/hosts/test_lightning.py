"""Lightning's Trainer and Fabric with our checkpoint plugin, in one process."""

import argparse
import pickle
import subprocess
import sys

import pytest
import torch
from lightning.fabric import Fabric
from lightning.pytorch.utilities.migration import pl_legacy_patch

import shardload
from shardload.lightning import CheckpointIO
from tests.support import lightning_runs
from tests.support.compare import assert_same


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_a_resumed_run_has_the_losses_of_an_uninterrupted_one(package, bucket):
    options = bucket.storage_options("s3")
    whole = lightning_runs.fit(bucket.folder, options, package=package)
    resumed = lightning_runs.fit(None, options, "s3://bucket/epoch=1.ckpt", package)
    assert len(resumed.losses) == 8 and resumed.losses == whole.losses[8:]
    assert whole.report is None and resumed.report.checksum == "verified"
    plugin = pickle.loads(pickle.dumps(CheckpointIO(storage_options=options)))  # as ddp_spawn does
    want = torch.load(bucket.folder / "epoch=3.ckpt")
    assert_same(plugin.load_checkpoint("s3://bucket/epoch=3.ckpt"), want)

    bucket.flip_at_rest("epoch=1.ckpt", 1 << 20)
    with pytest.raises(shardload.CorruptCheckpointError, match=r"net\.0\.weight"):
        lightning_runs.fit(None, options, "s3://bucket/epoch=1.ckpt", package)


def test_fabric_saves_and_loads(bucket):
    plugin = CheckpointIO(storage_options=bucket.storage_options("s3"))
    fabric, saved, model = (
        Fabric(accelerator="cpu", plugins=plugin),
        torch.nn.Linear(2, 2),
        torch.nn.Linear(2, 2),
    )
    fabric.save(bucket.folder / "a.ckpt", {"model": saved, "step": 3})
    assert fabric.load("s3://bucket/a.ckpt", {"model": model}) == {"step": 3}
    assert_same(model.state_dict(), saved.state_dict())
    plugin.remove_checkpoint(bucket.folder / "a.ckpt")
    with pytest.raises(FileNotFoundError):
        plugin.load_checkpoint("s3://bucket/a.ckpt")
    assert plugin.report is None


def test_a_checkpoint_runs_no_code_unless_the_caller_opts_in(tmp_path):
    torch.save(saved := {"hyper_parameters": argparse.Namespace(lr=0.1)}, path := tmp_path / "a")
    for plugin, said in ((CheckpointIO(), None), (CheckpointIO(weights_only=False), True)):
        with pytest.raises(shardload.UnsafeCheckpointError, match="Namespace"):
            plugin.load_checkpoint(path, weights_only=said)
    assert CheckpointIO().load_checkpoint(path, weights_only=False) == saved
    assert CheckpointIO(weights_only=False).load_checkpoint(path) == saved


@pytest.mark.filterwarnings("ignore:Redirecting import")
def test_lightning_still_redirects_its_old_module_names(tmp_path):
    import lightning.pytorch
    import pytorch_lightning

    torch.save({"class": pytorch_lightning.Callback}, tmp_path / "old.ckpt")
    with pl_legacy_patch():
        found = CheckpointIO(weights_only=False).load_checkpoint(tmp_path / "old.ckpt")
    assert found["class"] is lightning.pytorch.Callback


def test_map_location_is_torchs(tmp_path):
    torch.save({"w": torch.ones(1)}, tmp_path / "a.ckpt")
    assert CheckpointIO().load_checkpoint(tmp_path / "a.ckpt", "meta")["w"].is_meta


def test_an_adapter_says_which_version_of_its_host_it_needs():
    program = """
import importlib, importlib.metadata, shardload._api.stream, shardload._api.inspect
importlib.metadata.version = lambda _: "0.1"
for name in ("lightning", "vllm"):
    try:
        importlib.import_module(f"shardload.{name}")
    except ImportError as error:
        print(error)
"""
    said = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "needs lightning 2.6 or later, but 0.1 is" in said
    assert "needs vllm 0.35 or later, but 0.1 is" in said

"""This torch reads what that of $OTHER_PYTHON wrote. `make test-oldest` runs it both ways."""

import os
import subprocess

import pytest
import torch

import shardload
from hosts.other_torch import writer
from tests.support import samples
from tests.support.compare import assert_same

OF_REAL_RANKS = ["dtensors", "sharded-tensors", "fsdp-over-tp", "meshes", "dcp", "dcp-hf"]
OF_REAL_RANKS += ["dcp-file-per-item", "dcp-no-collectives", "dcp-safetensors", "dcp-hf-indexed"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("written")
    subprocess.run([os.environ["OTHER_PYTHON"], "-m", writer.__name__, root], check=True)
    assert (root / "version").read_text() != torch.__version__
    return root


def ordered(node):
    return {key: ordered(node[key]) for key in sorted(node)} if isinstance(node, dict) else node


def assert_equal(got, want):
    assert_same(ordered(got), ordered(want), layout=False)


@pytest.mark.parametrize("name", ["zip.pt", "legacy.pt"])
def test_torch_save(name, root):
    assert_same(shardload.load(root / name), torch.load(root / name))


@pytest.mark.parametrize("kind", samples.FORMATS)
def test_each_format(kind, root):
    assert_equal(shardload.load(root / "samples" / kind), torch.load(root / "samples.pt"))


@pytest.mark.parametrize("kind", OF_REAL_RANKS)
def test_what_real_ranks_wrote(kind, root):
    assert_equal(shardload.load(root / kind), torch.load(root / f"{kind}.pt"))


def test_sharded_optimizer_state(root):
    loaded = shardload.load(root / "dtensors" / "optim_world_size_3_rank_*.pt")
    assert_equal(loaded, torch.load(root / "optimizer.pt"))


@pytest.mark.parametrize("name", ["zip.pt", "legacy.pt", "training-dcp"])
def test_training_resumes(name, root):
    (model, optimizer), saved = writer.trained(0), torch.load(root / "zip.pt")
    shardload.load_into(model, root / name, optimizer=optimizer)
    assert_equal(model.state_dict(), saved["model"])
    assert_equal(optimizer.state_dict()["state"], saved["optimizer"]["state"])

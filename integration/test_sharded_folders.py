"""Rank files and each kind of Distributed Checkpoint, as real ranks write them."""

import shutil

import pytest
import torch

import shardload
from tests.support import sharded_folders
from tests.support.compare import assert_same

pytestmark = pytest.mark.xdist_group("sharded-folders")

KINDS = ["dtensors", "sharded-tensors", "fsdp-over-tp", "meshes", "dcp", "dcp-file-per-item"]
KINDS += ["dcp-no-collectives", "dcp-safetensors", "dcp-safetensors-no-collectives"]
KINDS += ["dcp-hf", "dcp-hf-indexed"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return sharded_folders.write_all(tmp_path_factory.mktemp("sharded"))


def ordered(node):
    if isinstance(node, dict):
        return {key: ordered(node[key]) for key in sorted(node)}
    return node


def assert_equal(got, want):
    assert_same(ordered(got), ordered(want), layout=False)


def blank(node):
    if isinstance(node, dict):
        return {key: blank(value) for key, value in node.items()}
    return torch.zeros_like(node)


@pytest.mark.parametrize("kind", KINDS)
def test_it_equals_the_unsharded_state(kind, root, bucket):
    want = torch.load(root / f"{kind}.pt")
    shutil.copytree(root / kind, bucket.folder / kind)
    assert_equal(shardload.load(**bucket.at(kind)), want)
    has_crcs = "safetensors" not in kind and "hf" not in kind
    assert shardload.verify(root / kind).checksum == ("verified" if has_crcs else "unavailable")
    weights = want.get("model", want)
    filled = blank(weights)
    shardload.load_into(filled, root / kind)
    assert_equal(filled, weights)


def test_tied_dtensors_stay_tied(root):
    loaded = shardload.load(root / "dtensors")
    assert loaded["0.weight"].data_ptr() == loaded["4.weight"].data_ptr()


def test_the_optimizers_files_by_a_pattern(root):
    loaded = shardload.load(root / "dtensors" / "optim_world_size_3_rank_*.pt")
    assert_equal(loaded, torch.load(root / "optimizer.pt"))


def test_partial_values_are_refused(root):
    with pytest.raises(shardload.UnsupportedFormatError, match="placement 'Partial'"):
        shardload.load(root / "partial")


def test_ranks_that_wrote_over_each_other(root):
    with pytest.raises(shardload.ShardloadError, match=r"save_distributed=True|is damaged"):
        shardload.load(root / "dcp-hf-not-distributed")


@pytest.mark.parametrize(
    ("kind", "removed", "named"),
    [
        ("dcp-no-collectives", "__1.metadata", "__1.metadata"),
        ("dcp-no-collectives", "__2.metadata", "__2.metadata"),
        ("dcp-no-collectives", "__2*", "__2.metadata"),
        ("dcp-hf", "shard-00001-*", "shard-00001-model-00001-of-00001.safetensors"),
        ("dcp-hf", "shard-00002-*", "shard-00002-model-00001-of-00001.safetensors"),
        ("dcp-hf-indexed", "shard-00003-model-00002-*", "shard-00003-model-00002-of-00002"),
    ],
)
def test_a_missing_file_is_named(kind, removed, named, root, tmp_path):
    for path in shutil.copytree(root / kind, tmp_path / kind).glob(removed):
        path.unlink()
    with pytest.raises(shardload.CorruptCheckpointError, match=f"lacks '{named}"):
        shardload.load(tmp_path / kind)


def test_the_hugging_face_form_says_that_its_last_rank_cannot_be_missed(root):
    assert "files of 3 ranks; if a later" in shardload.verify(root / "dcp-hf").unchecked[0]


@pytest.mark.parametrize("kind", ["dcp", "dcp-safetensors"])
def test_a_data_file_in_anothers_place(kind, root, tmp_path):
    shutil.copytree(root / kind, tmp_path / kind)
    shutil.copy(root / kind / "__0_0.distcp", tmp_path / kind / "__2_0.distcp")
    with pytest.raises(shardload.CorruptCheckpointError, match=r"__2_0\.distcp"):
        shardload.load(tmp_path / kind)


@pytest.mark.parametrize("name", ["dcp/__1_0.distcp", "dcp-no-collectives/__1.metadata"])
def test_one_file_says_what_it_is_a_part_of(name, root):
    with pytest.raises(shardload.ShardloadError, match="one file of a Distributed Checkpoint"):
        shardload.inspect(root / name)


def test_one_safetensors_file_says_what_it_is_a_part_of(root):
    shown = repr(shardload.inspect(next((root / "dcp-hf").iterdir())))
    assert "one file of a Distributed Checkpoint" in shown

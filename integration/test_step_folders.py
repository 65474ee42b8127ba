"""Step folders as real trainers write them. Each gives its weights, or says where they are."""

import shutil

import pytest
import torch

import shardload
from tests.support import step_folders
from tests.support.compare import assert_same

pytestmark = pytest.mark.xdist_group("step-folders")

ACCELERATE = "checkpoints/checkpoint_1"
LIGHTNING = "epoch=0-step=2.ckpt"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return step_folders.write_all(tmp_path_factory.mktemp("steps"))


@pytest.mark.parametrize(
    ("run", "step", "key"),
    [
        ("trainer", "checkpoint-2", None),
        ("trainer-fsdp", "checkpoint-2/pytorch_model_fsdp_0", "model"),
        ("accelerate", ACCELERATE, None),
        ("accelerate-bin", ACCELERATE, None),
        ("accelerate-fsdp-full", ACCELERATE, None),
        ("accelerate-fsdp", f"{ACCELERATE}/pytorch_model_fsdp_0", "model"),
        ("lightning", LIGHTNING, "state_dict"),
        ("lightning-sharded", LIGHTNING, "state_dict"),
        ("verl", "global_step_2/actor", None),
    ],
)
def test_a_step_gives_its_weights(run, step, key, root):
    loaded, want = shardload.load(root / run / step), torch.load(root / f"{run}.pt")
    loaded = loaded[key] if key else loaded
    assert_same(dict(sorted(loaded.items())), dict(sorted(want.items())), layout=False)
    assert shardload.inspect(root / run / step).part_of is None


@pytest.mark.parametrize(
    ("folder", "advice"),
    [
        ("trainer", "the last by number is 'checkpoint-2'"),
        ("trainer-fsdp", "the last by number is 'checkpoint-2'"),
        ("trainer-fsdp/checkpoint-2", "the weights are in 'pytorch_model_fsdp_0'"),
        (f"accelerate-fsdp/{ACCELERATE}", "the weights are in 'pytorch_model_fsdp_0'"),
        ("accelerate/checkpoints", "the last by number is 'checkpoint_1'"),
        ("lightning", f"several checkpoints: 'epoch=0-step=1.ckpt', '{LIGHTNING}'"),
        ("lightning-sharded", f"the last by number is '{LIGHTNING}'"),
        ("verl", "the last by number is 'global_step_2'"),
        ("verl/global_step_2", "the folders 'actor'.*'data.pt' holds no weights"),
    ],
)
def test_a_folder_above_the_weights_lists_the_candidates(folder, advice, root):
    with pytest.raises(shardload.UnsupportedFormatError, match=advice):
        shardload.load(root / folder)


@pytest.mark.parametrize(
    ("run", "unwritten", "finished"),
    [
        ("trainer", "checkpoint-2/trainer_state.json", "checkpoint-1"),
        ("trainer-fsdp", "checkpoint-2/optimizer_0/.metadata", "checkpoint-1"),
        ("accelerate/checkpoints", "checkpoint_1/model.safetensors", "checkpoint_0"),
        ("lightning-sharded", f"{LIGHTNING}/.metadata", "epoch=0-step=1.ckpt"),
        ("verl", "global_step_2/actor/model_world_size_2_rank_1.pt", "global_step_1"),
    ],
)
def test_an_unfinished_step_is_not_recommended(run, unwritten, finished, root, tmp_path):
    (shutil.copytree(root / run, tmp_path / "run") / unwritten).unlink()
    with pytest.raises(shardload.UnsupportedFormatError, match=f"is complete is '{finished}'"):
        shardload.load(tmp_path / "run")


def test_no_step_stands_for_what_is_left_without_its_weights(root, tmp_path):
    weights = shutil.ignore_patterns("model*", "pytorch_model*")
    steps = [*root.glob("trainer*/checkpoint-2"), *root.glob(f"*/{ACCELERATE}")]
    for at, step in enumerate([*steps, root / "verl/global_step_2/actor"]):
        with pytest.raises(shardload.UnsupportedFormatError, match="is a folder with"):
            shardload.load(shutil.copytree(step, tmp_path / str(at), ignore=weights))

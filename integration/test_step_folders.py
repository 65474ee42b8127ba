"""Step folders as real trainers write them. Each gives its weights, or says where they are."""

import shutil

import pytest
import torch

import shardload
from tests.support import kills, step_folders
from tests.support.compare import assert_same

pytestmark = pytest.mark.xdist_group("step-folders")

ACCELERATE = "checkpoints/checkpoint_1"
LIGHTNING = "epoch=0-step=2.ckpt"
LATEST = "shardload.latest gives"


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
        ("trainer", LATEST),
        ("trainer-fsdp", LATEST),
        ("trainer-fsdp/checkpoint-2", "the weights are in 'pytorch_model_fsdp_0'"),
        (f"accelerate-fsdp/{ACCELERATE}", "the weights are in 'pytorch_model_fsdp_0'"),
        ("accelerate/checkpoints", LATEST),
        ("lightning", f"several checkpoints: 'epoch=0-step=1.ckpt', '{LIGHTNING}'.*{LATEST}"),
        ("lightning-sharded", LATEST),
        ("verl", LATEST),
        ("verl/global_step_2", "the folders 'actor'.*'data.pt' holds no weights"),
    ],
)
def test_a_folder_above_the_weights_lists_the_candidates(folder, advice, root):
    with pytest.raises(shardload.UnsupportedFormatError, match=advice):
        shardload.load(root / folder)


@pytest.mark.parametrize(
    ("run", "older", "newer"),
    [
        ("trainer", "checkpoint-1", "checkpoint-2"),
        ("trainer-fsdp", "checkpoint-1", "checkpoint-2"),
        *(
            (f"accelerate{kind}", "checkpoints/checkpoint_0", ACCELERATE)
            for kind in ("", "-bin", "-fsdp", "-fsdp-full")
        ),
        ("dcp", "step-9", "step-10"),
        ("lightning", "epoch=0-step=1.ckpt", LIGHTNING),
        ("lightning-sharded", "epoch=0-step=1.ckpt", LIGHTNING),
        ("verl", "global_step_1", "global_step_2"),
    ],
)
def test_latest_is_the_step_before_one_that_was_killed(run, older, newer, root, tmp_path):
    # Lightning's one file appears by a rename.
    assert kills.check_every_moment(root, run, older, newer) or run == "lightning"
    unread = ["config.json", "fsdp_config.json", "training_args.bin"]
    kills.check_every_cut(shutil.copytree(root / run, tmp_path / "run"), older, newer, unread)


def test_no_step_stands_for_what_is_left_without_its_weights(root, tmp_path):
    weights = shutil.ignore_patterns("model*", "pytorch_model*")
    steps = [*root.glob("trainer*/checkpoint-2"), *root.glob(f"*/{ACCELERATE}")]
    for at, step in enumerate([*steps, root / "verl/global_step_2/actor"]):
        with pytest.raises(shardload.UnsupportedFormatError, match="is a folder with"):
            shardload.load(shutil.copytree(step, tmp_path / str(at), ignore=weights))

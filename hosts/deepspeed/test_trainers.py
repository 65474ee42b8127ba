"""Step folders that Trainer and Accelerate write with real DeepSpeed: make test-deepspeed"""

import shutil

import pytest
import torch

import shardload
from hosts.deepspeed import trainers
from tests.support import kills, step_folders
from tests.support.compare import assert_same

ACCELERATE = "checkpoints/checkpoint_1"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return step_folders.write_all(tmp_path_factory.mktemp("steps"), trainers.__name__)


@pytest.mark.parametrize(
    ("run", "step", "key"),
    [
        ("accelerate-stage0", ACCELERATE, "module"),
        ("accelerate-stage2", ACCELERATE, None),
        ("accelerate-stage3", ACCELERATE, None),
        ("trainer-stage2", "checkpoint-2", None),
        ("trainer-stage2", "checkpoint-2/global_step2", None),
        ("trainer-stage3", "checkpoint-2", None),
    ],
)
def test_a_step_gives_its_weights(run, step, key, root):
    loaded, want = shardload.load(root / run / step), torch.load(root / f"{run}.pt")
    loaded = loaded[key] if key else loaded
    assert_same(dict(sorted(loaded.items())), dict(sorted(want.items())), layout=False)
    manifest = shardload.inspect(root / run / step)
    assert (manifest.part_of, manifest.unchecked) == (None, ())


@pytest.mark.parametrize("stage", [2, 3])
def test_an_unfinished_step_is_neither_loaded_nor_recommended(stage, root, tmp_path):
    run = shutil.copytree(root / f"accelerate-stage{stage}/checkpoints", tmp_path / "run")
    for path in run.glob("checkpoint_1/*/*optim_states.pt"):
        path.unlink()
    with pytest.raises(shardload.ShardloadError, match=r"lacks|other files are missing"):
        shardload.load(run / "checkpoint_1")
    assert shardload.latest(run) == str(run / "checkpoint_0")


@pytest.mark.parametrize(
    ("run", "older", "newer", "marks"),
    [
        *((f"alone-stage{n}", "global_step1", "global_step2", ["latest"]) for n in (0, 2, 3)),
        *((f"trainer-stage{n}", "checkpoint-1", "checkpoint-2", []) for n in (2, 3)),
        *((f"accelerate-stage{n}", "checkpoints/checkpoint_0", ACCELERATE, []) for n in (0, 2, 3)),
    ],
)
def test_latest_is_the_step_before_one_that_was_killed(run, older, newer, marks, root, tmp_path):
    assert kills.check_every_moment(root, run, older, newer, marks)
    copy = shutil.copytree(root / run, tmp_path / "run")
    unread = ["zero_to_fp32.py", "zero_to_torch.py", "training_args.bin"]
    merged = ["model.safetensors"] if run.startswith("trainer") else []
    kills.check_every_cut(copy, older, newer, unread, merged)


@pytest.mark.parametrize("stage", [2, 3])
def test_model_files_of_an_earlier_step_are_refused(stage, root, tmp_path):
    run = shutil.copytree(root / f"trainer-stage{stage}", tmp_path / "run")
    for path in run.glob("checkpoint-1/*/*model_states.pt"):
        shutil.copy(path, run / "checkpoint-2/global_step2")
    with pytest.raises(shardload.CorruptCheckpointError, match="its global_steps is 1"):
        shardload.load(run / "checkpoint-2/global_step2")


@pytest.mark.parametrize("stage", [2, 3])
def test_they_are_noted_where_the_folders_name_has_no_step(stage, root, tmp_path):
    run = shutil.copytree(root / f"accelerate-stage{stage}/checkpoints", tmp_path / "run")
    for path in run.glob("checkpoint_0/*/*model_states.pt"):
        shutil.copy(path, run / "checkpoint_1/pytorch_model")
    assert "may be from another save" in shardload.inspect(run / "checkpoint_1").unchecked[0]

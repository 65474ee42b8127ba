"""A real Ray Train run's folder, as a kill at each moment of a report would leave it."""

import shutil
import tempfile
import time
from pathlib import Path

import pytest
import torch

import shardload

pytestmark = pytest.mark.slow


def loop(settings):
    import ray.train

    run, rank = Path(settings["run"]), ray.train.get_context().get_world_rank()

    def upload_last(checkpoint, name):
        deadline = time.monotonic() + 120
        while not (run / name / "part0.pt").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        shutil.copytree(run, run.with_name(f"killed-{step}"))
        return ray.train.Checkpoint(
            shutil.copytree(checkpoint.path, run / name, dirs_exist_ok=True)
        )

    for step in range(3):
        with tempfile.TemporaryDirectory() as folder:
            torch.save({"step": step, "weight": torch.ones(4)}, f"{folder}/part{rank}.pt")
            checkpoint, upload = ray.train.Checkpoint(folder), upload_last if rank else None
            ray.train.report({"loss": step}, checkpoint, checkpoint_upload_fn=upload)
        ray.train.get_all_reported_checkpoints()


def step_of(run):
    return shardload.load(f"{shardload.latest(run)}/part1.pt")["step"]


def test_latest_is_the_last_checkpoint_that_all_workers_reported(cluster, tmp_path):
    from ray.train import CheckpointConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    by_score = CheckpointConfig(checkpoint_score_attribute="loss", checkpoint_score_order="min")
    run = tmp_path / "run"
    result = TorchTrainer(
        loop,
        train_loop_config={"run": str(run)},
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(name="run", storage_path=str(tmp_path), checkpoint_config=by_score),
    ).fit()
    assert shardload.latest(run) == result.checkpoint.path
    assert [step_of(tmp_path / name) for name in ("killed-1", "killed-2", "run")] == [0, 1, 2]
    with pytest.raises(shardload.CorruptCheckpointError, match="no report of it"):
        shardload.latest(tmp_path / "killed-0")
    # All has been uploaded, and the controller has not yet written that down.
    shutil.copy(tmp_path / "killed-2/checkpoint_manager_snapshot.json", run)
    assert step_of(run) == 1

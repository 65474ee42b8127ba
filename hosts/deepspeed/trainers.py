"""Trainer and Accelerate on real DeepSpeed, on CPUs: python -m hosts.deepspeed.trainers FOLDER

Beside each run's folder NAME, `NAME.pt` holds the model's weights after the second step.
"""

import importlib
import os
import sys
import warnings
from pathlib import Path

import accelerate
import torch

from tests.support import kills, step_folders


def _config(stage):
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    return {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero}


def _save_reference(run, model):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        step_folders.save_reference(run, model.state_dict())


def _deepspeed_alone(run, stage):
    import deepspeed

    model = step_folders.Network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=_config(stage))[0]
    for row in step_folders.ROWS[:2]:
        engine.backward(engine(row["x"])["loss"])
        engine.step()
        engine.save_checkpoint(run)
    engine.destroy()


def _rank(rank, root):
    import deepspeed

    warnings.simplefilter("ignore")
    kills.watch(root)
    step_folders.join_group(rank, root)
    deepspeed.init_distributed("gloo")
    for stage in (0, 2, 3):
        _deepspeed_alone(root / f"alone-stage{stage}", stage)
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    for stage in (0, 2, 3):
        run = root / f"accelerate-stage{stage}"
        plugin = accelerate.DeepSpeedPlugin(_config(stage), zero3_init_flag=False)
        accelerator = step_folders.new_accelerator(run, deepspeed_plugin=plugin)
        _save_reference(run, step_folders.train_with_accelerate(accelerator))
    for stage in (2, 3):
        run = root / f"trainer-stage{stage}"
        _save_reference(run, step_folders.train_with_trainer(run, deepspeed=_config(stage)))


if __name__ == "__main__":
    os.environ["DS_ACCELERATOR"] = "cpu"
    # It needs a compiler, and over a minute.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    torch.multiprocessing.start_processes(_rank, (Path(sys.argv[1]),), 2, start_method="fork")

"""Ray Train with FSDP2, from one ordinary checkpoint: python ray_train_fsdp.py URI

After a worker fails, the run goes on exactly, from the step that it saved last.
"""

import sys
import tempfile

import ray.train
import ray.train.torch
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from shardload.train import CheckpointManager, LoadCallback


def loop():
    device = ray.train.torch.get_device()
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Linear(256, 64))
    fully_shard(model, mesh=init_device_mesh(device.type, (torch.distributed.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)

    with CheckpointManager(model, optimizer=optimizer, state={"scheduler": scheduler}) as run:
        last = run.restore()  # in a new run, None, and the weights are the callback's
        for step in range(0 if last is None else last + 1, 4):
            optimizer.zero_grad()
            loss = model(torch.randn(8, 64, device=device)).square().mean()
            loss.backward()
            optimizer.step()
            scheduler.step()
            run.save(step, metrics={"step": step, "loss": loss})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as storage:  # on a cluster, use a bucket
        result = ray.train.torch.TorchTrainer(
            loop,
            scaling_config=ray.train.ScalingConfig(
                num_workers=2, use_gpu=torch.cuda.is_available()
            ),
            run_config=ray.train.RunConfig(
                storage_path=storage,
                callbacks=[LoadCallback(sys.argv[1])],
                failure_config=ray.train.FailureConfig(max_failures=2),
                checkpoint_config=ray.train.CheckpointConfig(num_to_keep=2),
            ),
        ).fit()
    print(f"reached step {result.metrics['step']}")

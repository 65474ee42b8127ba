"""Ray Train with FSDP2, from one ordinary checkpoint: python ray_train_fsdp.py URI

After a worker fails, the run goes on from the checkpoint that it reported last.
"""

import sys
import tempfile

import ray.train
import ray.train.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from shardload.train import LoadCallback, restore


def loop():
    device = ray.train.torch.get_device()
    with torch.device("meta"):
        model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Linear(256, 64))
    fully_shard(model, mesh=init_device_mesh(device.type, (torch.distributed.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())

    first = restore(model, optimizer=optimizer).extra["step"]

    for step in range(first, first + 2):
        optimizer.zero_grad()
        loss = model(torch.randn(8, 64, device=device)).square().mean()
        loss.backward()
        optimizer.step()
        weights, moments = get_state_dict(model, optimizer)
        with tempfile.TemporaryDirectory() as folder:
            # Each rank saves its shards, and Ray Train puts them together in one folder.
            dcp.save(
                {"model": weights, "optimizer": moments, "step": step + 1}, checkpoint_id=folder
            )
            ray.train.report({"step": step + 1}, ray.train.Checkpoint.from_directory(folder))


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
            ),
        ).fit()
    print(f"reached step {result.metrics['step']}")

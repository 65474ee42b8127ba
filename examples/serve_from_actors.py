"""Load a model into your own Ray actors, and serve from them: python serve_from_actors.py URI"""

import sys

import ray
import torch

import shardload


@ray.remote(num_cpus=0.5, num_gpus=int(torch.cuda.is_available()))
class Replica:
    def __init__(self):
        with torch.device("meta"):
            self.model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Linear(256, 64))

    def predict(self, batch):
        with torch.no_grad():
            return self.model(batch.to(self.model[0].weight.device)).cpu()


def install(shard):
    shard.actor.model.load_state_dict(shard, assign=True)  # no copy


if __name__ == "__main__":
    replicas = [Replica.remote() for _ in range(2)]
    with shardload.load_distributed(
        sys.argv[1], replicas, split="replicate", include="model.*", strip_prefix="model."
    ) as checkpoint:
        checkpoint.map(install)
        print(checkpoint.report)

    first, second = ray.get([replica.predict.remote(torch.ones(1, 64)) for replica in replicas])
    print(f"the replicas agree: {torch.equal(first, second)}")

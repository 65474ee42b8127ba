"""Give running Ray actors new weights, all of them or none: python refresh_actors.py URI..."""

import sys

import ray
import torch
import torch.distributed as dist

import shardload


# One call runs at a time, so no prediction sees a model that is half new.
@ray.remote(num_cpus=0.5, num_gpus=int(torch.cuda.is_available()))
class Replica:
    def __init__(self):
        with torch.device("meta"):
            self.model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Linear(256, 64))

    def host(self):
        """Returns where the replicas meet."""
        address = ray.util.get_node_ip_address()
        self.store = dist.TCPStore(address, 0, is_master=True)
        return address, self.store.port

    def join(self, place, rank, size):
        dist.init_process_group("gloo", store=dist.TCPStore(*place), rank=rank, world_size=size)

    def refresh(self, uri):
        """Each replica reads a part of the file, and passes it on to the others."""
        return shardload.load_into(self.model, uri, atomic=True).report

    def predict(self, batch):
        with torch.no_grad():
            return self.model(batch.to(self.model[0].weight.device)).sum().item()


if __name__ == "__main__":
    replicas = [Replica.remote() for _ in range(2)]
    place = replicas[0].host.remote()
    ray.get([one.join.remote(place, rank, len(replicas)) for rank, one in enumerate(replicas)])

    for uri in sys.argv[1:]:
        try:
            report, *_ = ray.get([replica.refresh.remote(uri) for replica in replicas])
            print(f"read {report.bytes_read} bytes of {uri}")
        except shardload.ShardloadError as error:
            print(f"going on with the old weights: {error.cause}")
        first, second = ray.get([replica.predict.remote(torch.ones(1, 64)) for replica in replicas])
        print(f"the replicas agree: {first == second}, on {first}")

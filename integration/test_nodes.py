"""A Ray cluster of several nodes, each with its own raylet. Its GPUs exist only on paper."""

import os

import pytest
import ray
import torch
from ray.cluster_utils import Cluster

import shardload
from integration.support.workers import assert_nothing_left, once_under_way
from shardload._ray.start import loopback_only
from tests.support.compare import assert_same

pytestmark = pytest.mark.slow

STATE = {f"t{n}": torch.full((500_000,), n) for n in range(4)}
SLOWLY = {"chunk_bytes": "256KiB", "concurrency": 1}


@pytest.fixture(scope="module")
def nodes():
    with loopback_only():
        cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False})
        for _ in range(2):
            cluster.add_node(num_cpus=1, num_gpus=2, object_store_memory=100 << 20)
    ray.init(address=cluster.address)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


def node_ids(loaded):
    return loaded.map(lambda _: ray.get_runtime_context().get_node_id())


def test_a_local_path_that_a_node_cannot_see(nodes, tmp_path):
    # This path leads to the file in this process alone, as a disk that only one node has would.
    torch.save(STATE, tmp_path / "x.pt")
    folder = os.dup2(os.open(tmp_path, os.O_RDONLY), 900)
    with pytest.raises(FileNotFoundError, match=r"exists on the driver, but rank \d on node"):
        shardload.load_distributed(f"/proc/self/fd/{folder}/x.pt", world=2)
    os.close(folder)
    assert_nothing_left()


def test_workers_spread_over_nodes_and_outlive_the_loss_of_one(nodes, bucket):
    bucket.put("x.pt", STATE)
    where = bucket.at("x.pt", "http")
    with shardload.load_distributed(**where, world=2) as loaded:
        assert len(set(node_ids(loaded))) == 2
        assert loaded.map(lambda _: len(ray.get_gpu_ids())) == [1, 1]
        assert_same(loaded.gather(), STATE)
    assert_nothing_left()

    def lose_a_node():
        return once_under_way(lambda: nodes.remove_node(next(iter(nodes.worker_nodes)), False))

    bucket.latency_s, config = 0.05, shardload.Config(**SLOWLY)
    with shardload.load_distributed(
        **where, world=2, device="cpu", progress=lose_a_node(), config=config
    ) as loaded:
        assert len(set(node_ids(loaded))) == 1
        assert_same(loaded.gather(), STATE)

    config = shardload.Config(**SLOWLY, world_timeout_s=3)
    with pytest.raises(shardload.WorldError, match=r"rank 0 was lost.*no node has room"):
        shardload.load_distributed(**where, world=1, progress=lose_a_node(), config=config)

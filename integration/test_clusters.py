"""Ray as it runs in a cloud: nodes that come later, or lack shardload, and a driver elsewhere."""

import contextlib
import gc
import os
import socket
import subprocess
import sys

import psutil
import pytest
import ray
import torch
from ray.cluster_utils import Cluster

import shardload
from integration.support.workers import assert_nothing_left, wait_until
from shardload._ray import internals
from shardload._ray.start import loopback_only
from tests.support.compare import assert_same

pytestmark = pytest.mark.slow

STATE = {f"t{n}": torch.full((1000,), n) for n in range(4)}
WITHOUT_SHARDLOAD = """
import sys

class Hide:
    def find_spec(name, path=None, target=None):
        if name == "shardload":
            raise ModuleNotFoundError("No module named 'shardload'", name=name)

sys.meta_path.insert(0, Hide)
"""
THROUGH_RAY_CLIENT = """
import sys, ray, shardload, torch

address, path = sys.argv[1:]
ray.init(address)
mine = ray.remote(num_cpus=0)(type("Mine", (), {})).remote()
cache = shardload.TensorCache()
for world in (1, [mine]):
    with shardload.load_distributed(path, world, device="cpu", cache=cache) as got:
        torch.testing.assert_close(got.gather(), torch.load(path))
        assert got.map(len) == [4]
"""


@pytest.fixture(scope="module")
def cluster():
    """A head node with no room for workers, labelled as KubeRay labels one."""
    with loopback_only(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_NODE_TYPE_NAME", "headgroup")
        cluster = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    ray.init(address=cluster.address)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


@contextlib.contextmanager
def node(cluster, **resources):
    with loopback_only():
        added = cluster.add_node(**resources, object_store_memory=100 << 20)
    try:
        yield added
    finally:
        cluster.remove_node(added)


@pytest.fixture
def path(tmp_path):
    torch.save(STATE, tmp_path / "x.pt")
    return tmp_path / "x.pt"


def test_gpu_nodes_that_scale_from_zero(cluster, path, caplog):
    config = shardload.Config(world_timeout_s=0.2)
    with pytest.raises(shardload.WorldError, match=r"2 GPU, and the cluster.*on their way"):
        shardload.load_distributed(path, 2, device="cuda", config=config)
    bundles = [group["bundles"] for group in ray.util.placement_group_table().values()]
    assert any("GPU" in bundle[0] for bundle in bundles)  # what an autoscaler acts on
    assert not caplog.text
    with pytest.raises(shardload.WorldError):
        shardload.load_distributed(path, 2, config=config)
    assert "pass device='cuda'" in caplog.text


def test_workers_that_lack_shardload(cluster, path, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_SHARDLOAD)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with node(cluster, num_cpus=2):
        mine = ray.remote(num_cpus=1)(type("Mine", (), {})).remote()
        for world in (1, [mine]):
            with pytest.raises(
                shardload.WorldError, match="shardload is not installed on the work"
            ):
                shardload.load_distributed(path, world, device="cpu")


def test_no_placement_group_is_left_if_starting_the_world_raises(cluster, path, monkeypatch):
    def fail(*_):
        raise RuntimeError("it cannot be sent")

    monkeypatch.setattr(internals, "call_in", fail)
    with node(cluster, num_cpus=1), pytest.raises(RuntimeError, match="cannot be sent"):
        shardload.load_distributed(path, 1, device="cpu")
    assert_nothing_left()


def test_a_driver_that_is_not_a_node(cluster, path):
    from ray.util.client.server import server

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    served = server.serve("127.0.0.1", port, lambda *_, **__: None)
    try:
        with node(cluster, num_cpus=1):
            arguments = f"ray://127.0.0.1:{port}", path
            subprocess.run([sys.executable, "-c", THROUGH_RAY_CLIENT, *arguments], check=True)
    finally:
        served.stop(0)


def test_a_cache_is_freed_in_the_actors_with_the_drivers(cluster, path):
    def cached_bytes(_):
        gc.collect()
        return sum(x.nbytes for x in gc.get_objects() if type(x) is shardload.TensorCache)

    def held():
        return ray.get(internals.call_in(actor, cached_bytes))

    def load():
        with shardload.load_distributed(path, [actor], device="cpu", cache=cache) as loaded:
            assert_same(loaded.gather(), STATE)
            return loaded.report.bytes_read

    actor = ray.remote(num_cpus=0)(type("Mine", (), {})).remote()
    cache = shardload.TensorCache()
    assert (load() > 0, load(), held()) == (True, 0, 32_000)
    cache.clear()
    assert (held(), load() > 0, held()) == (0, True, 32_000)
    cache = shardload.TensorCache()
    gc.collect()
    assert held() == 0

    # Nor does the cache keep the actor alive.
    load()
    process = psutil.Process(ray.get(internals.call_in(actor, lambda _: os.getpid())))
    actor = None
    gc.collect()
    wait_until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)
    cache.clear()

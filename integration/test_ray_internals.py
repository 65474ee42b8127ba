"""Fails when a private Ray name that shardload relies on moves."""

import os

import pytest
from ray._private import services
from ray.train.v2._internal.execution import callback

from shardload._ray import internals


def test_the_names_exist(cluster):
    assert internals.train_worker_callback() is callback.WorkerCallback
    assert isinstance(internals.started_cluster_address(), str | None)
    assert cluster.get_runtime_context().worker.mode != cluster.WORKER_MODE


def test_our_ray_stays_on_loopback_and_workers_keep_their_home(cluster):
    assert services.get_node_ip_address() == "127.0.0.1"
    assert cluster.get(cluster.remote(lambda: os.environ["HOME"]).remote()) == os.environ["HOME"]


def test_an_unsupported_ray_is_named(monkeypatch):
    monkeypatch.delattr(callback, "WorkerCallback")
    with pytest.raises(ImportError, match=r"does not support Ray \d.*WorkerCallback"):
        internals.train_worker_callback()

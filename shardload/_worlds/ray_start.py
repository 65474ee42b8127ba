"""Connects to the running Ray, or starts one that talks to this machine only."""

import atexit
import logging
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import ray

from shardload._worlds import ray_internals


def ensure_ray() -> bool:
    """Returns whether this call started a local Ray, which can never grow."""
    if ray.is_initialized():
        return False
    if os.environ.get("RAY_ADDRESS", "local") != "local" or (
        "RAY_ADDRESS" not in os.environ and ray_internals.started_cluster_address()
    ):
        ray.init()
        return False
    start_local_ray()
    return True


def start_local_ray(**options: Any) -> None:
    # Unless it finds this file at home, Ray asks cloud metadata addresses which cloud it is in.
    home = tempfile.mkdtemp(prefix="shardload-ray-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    real_home = os.path.expanduser("~")
    settings = {
        "HOME": home,
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", os.path.join(real_home, ".local")),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    ray_internals.keep_node_on_loopback()
    with mock.patch.dict(os.environ, settings):
        ray.init(
            address="local",
            include_dashboard=False,
            logging_level=logging.WARNING,
            runtime_env={"env_vars": {"HOME": real_home}},  # workers need ~/.aws and the like
            **options,
        )

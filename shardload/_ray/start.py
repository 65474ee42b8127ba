"""Connects to the running Ray, or starts one that talks to this machine only."""

import atexit
import logging
import os
import shutil
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray

from shardload._ray import internals


def ensure_ray() -> bool:
    """Returns whether this call started a local Ray, which can never grow."""
    if ray.is_initialized():
        return False
    if os.environ.get("RAY_ADDRESS", "local") != "local" or (
        "RAY_ADDRESS" not in os.environ and internals.started_cluster_address()
    ):
        ray.init()
        return False
    start_local_ray()
    return True


def start_local_ray(**options: Any) -> None:
    real_home = str(Path.home())
    with loopback_only():
        ray.init(
            address="local",
            include_dashboard=False,
            logging_level=logging.WARNING,
            runtime_env={"env_vars": {"HOME": real_home}},  # workers need ~/.aws and the like
            **options,
        )


@contextmanager
def loopback_only() -> Iterator[None]:
    """Ray processes that start in here make no outside connection."""
    # Unless it finds this file at home, Ray asks cloud metadata addresses which cloud it is in.
    home = Path(tempfile.mkdtemp(prefix="shardload-ray-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    # Ray keeps its authentication token at home too, and both homes must hold the same one.
    token = internals.ensure_default_token()
    if token.exists():
        (home / token.parent.name).mkdir(0o700)
        shutil.copy(token, home / token.parent.name)
    settings = {
        "HOME": str(home),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    before = {name: os.environ[name] for name in settings if name in os.environ}
    os.environ.update(settings)
    try:
        with internals.node_on_loopback():
            yield
    finally:
        for name in settings:
            del os.environ[name]
        os.environ.update(before)

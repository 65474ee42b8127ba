"""The actors of a load: new ones in a placement group, or the caller's own."""

import logging
import re
import time
from collections.abc import Sequence
from typing import Any

import ray
import torch
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from shardload._base.config import Config
from shardload._base.errors import WorldError
from shardload._distributed.devices import Device
from shardload._memory.cache import TensorCache
from shardload._ray import caches, internals
from shardload._ray.start import ensure_ray

log = logging.getLogger("shardload")

_PLACEMENT_POLL_S = 0.02
_MISSING_MODULE = re.compile(r"No module named '([\w.]+)'")


class ShardloadWorker:
    """It needs no methods: all work reaches it as functions, as it does a borrowed actor."""


class Actors:
    """The caller's actors, which are never ended or replaced."""

    are_ours = False

    def __init__(self, handles: Sequence[Any]) -> None:
        self.handles = list(handles)

    def wait_until_placed(self) -> None:
        pass

    def raise_if_not_installed(self, rank: int, error: BaseException) -> None:
        """For any error of Ray's about `rank`. A replacement would lack the package too."""
        if missing := _MISSING_MODULE.search(str(error)):
            package = missing[1].partition(".")[0]
            how = "is not installed" if package == missing[1] else "has another version"
            raise WorldError(
                f"rank {rank} cannot import {missing[1]}: {package} {how} on the workers. Install "
                "it on every node as it is on the driver, or list it under 'pip' in "
                "ray.init(runtime_env=...)."
            ) from None

    def replace(self, rank: int, cause: str) -> None:
        raise WorldError(
            f"rank {rank} was lost ({cause}). It is one of your own actors, so it was not "
            "replaced. Start a new one, and load again."
        )

    def release(self) -> None:
        pass


class OwnActors(Actors):
    are_ours = True

    def __init__(self, size: int, config: Config, device: Device) -> None:
        is_fixed = ensure_ray()
        self._config, self._restarts = config, [0] * size
        cluster = ray.cluster_resources()
        self._gpus = int(_needs_gpus(device, cluster))
        # Ray refuses an empty bundle.
        self._bundle = {"CPU": max(config.worker_cpus, 0.001)} | ({"GPU": 1} if self._gpus else {})
        self._needs = {name: amount * size for name, amount in self._bundle.items()}
        self._available = ray.available_resources()
        if is_fixed and any(cluster.get(name, 0) < need for name, need in self._needs.items()):
            raise self._does_not_fit()
        self._class: Any = ray.remote(ShardloadWorker)
        self.handles = []
        self._group = ray.util.placement_group([self._bundle] * size, strategy="SPREAD")
        try:
            self.handles += (self._start(rank) for rank in range(size))
        except BaseException:
            self.release()
            raise

    def _start(self, rank: int) -> Any:
        return self._class.options(
            num_cpus=self._bundle["CPU"],
            num_gpus=self._gpus,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, rank),
        ).remote()

    def wait_until_placed(self) -> None:
        if not self._is_placed_in_time():
            self._available = ray.available_resources()
            raise self._does_not_fit()

    def _is_placed_in_time(self) -> bool:
        # Not `PlacementGroup.wait`, which can neither be interrupted nor see a lost node.
        deadline = time.monotonic() + self._config.world_timeout_s
        while ray.util.placement_group_table(self._group)["state"] != "CREATED":
            if time.monotonic() > deadline:
                return False
            time.sleep(_PLACEMENT_POLL_S)
        return True

    def _does_not_fit(self) -> WorldError:
        needed = " and ".join(f"{need:g} {name}" for name, need in self._needs.items())
        free = " and ".join(f"{self._available.get(name, 0):g} {name}" for name in self._needs)
        return WorldError(
            f"a world of {len(self._restarts)} does not fit: it needs {needed}, and the cluster "
            f"has {free} available. Use a smaller world, add nodes or, if nodes are on their way, "
            "raise Config.world_timeout_s."
        )

    def replace(self, rank: int, cause: str) -> None:
        ray.kill(self.handles[rank])  # it may only be stuck
        self._restarts[rank] += 1
        if self._restarts[rank] > self._config.worker_restarts:
            raise WorldError(
                f"rank {rank} was lost {self._restarts[rank]} times (the last: {cause}). Check "
                "its node's memory and logs, or raise Config.worker_restarts."
            )
        if not self._is_placed_in_time():
            raise WorldError(
                f"rank {rank} was lost ({cause}), and no node has room for its replacement. "
                "Add a node, or use a smaller world."
            )
        self.handles[rank] = self._start(rank)

    def release(self) -> None:
        if not ray.is_initialized():
            return
        try:
            for handle in self.handles:
                ray.kill(handle)
        finally:
            ray.util.remove_placement_group(self._group)


def _needs_gpus(device: Device, cluster: dict[str, float]) -> bool:
    if device != "auto":
        # Even with none in the cluster: the request is what makes an autoscaler add some.
        return torch.device(device).type not in ("cpu", "meta")
    if cluster.get("GPU", 0) > 0:
        return True
    # KubeRay and the cluster launcher set this label. Ray does not tell which nodes they could add.
    if any("ray.io/node-group" in node.get("Labels", {}) for node in ray.nodes()):
        log.warning(
            "the Ray cluster has no GPU now, so device='auto' loads onto the CPU. If its GPU nodes "
            "scale from zero, pass device='cuda'; if the CPU is meant, pass device='cpu'."
        )
    return False


def actors_for(
    world: int | Sequence[Any], config: Config, device: Device, cache: TensorCache | None = None
) -> Actors:
    if isinstance(world, int):
        return OwnActors(world, config, device)
    handles = list(world)
    if not all(map(internals.is_actor, handles)):
        raise TypeError("world must be a number of workers, or a list of Ray actor handles")
    if len(set(handles)) != len(handles):
        raise ValueError("world lists an actor twice; each rank needs its own")
    if cache is not None:
        caches.keep_in(handles, cache)
    return Actors(handles)

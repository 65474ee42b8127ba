"""Where this process runs."""

import math
import os
import socket
import sys

import torch

from shardload._distributed import container
from shardload._distributed.devices import Device, own_device
from shardload._types.work import NodeInfo


def this_node() -> NodeInfo:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    return NodeInfo(socket.gethostname(), math.ceil(min(cores or 1, container.cpu_limit())))


def this_device(name: str, device: Device) -> torch.device:
    # Once CUDA has been asked about, a forked child cannot use it.
    may_be_gpu = str(device) in ("auto", "cuda") and torch.cuda.is_available()
    return own_device(name, device, _ray_gpus() if may_be_gpu else None)


def _ray_gpus() -> list[str] | None:
    """None outside a Ray task or actor. A process that has not imported Ray is neither."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return None
    if ray.get_runtime_context().worker.mode != ray.WORKER_MODE:
        return None
    return [str(gpu) for gpu in ray.get_gpu_ids()]

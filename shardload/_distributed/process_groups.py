"""Finds the channel for a caller's process group, and keeps its links for as long as it lives."""

import os
import weakref
from typing import Any

import torch
import torch.distributed as dist

from shardload._base import torch_internals
from shardload._base.errors import WorldError
from shardload._distributed.channel import Channel
from shardload._distributed.devices import CPU, Device
from shardload._distributed.group_channel import ControlPath, GroupChannel
from shardload._distributed.node import this_device

_paths: weakref.WeakKeyDictionary[Any, ControlPath] = weakref.WeakKeyDictionary()
# A save may run in the background, where its steps must not pair up with those of a load.
_saving_paths: weakref.WeakKeyDictionary[Any, ControlPath] = weakref.WeakKeyDictionary()


def channel_for(group: Any, device: Device = "auto", *, saving: bool = False) -> Channel:
    """The group, else the default group, else this process alone; with False, alone.

    `device` is where the caller's tensors are. It decides for a GPU group that is bound to none.
    """
    if is_alone(group):
        return Channel()
    if dist.get_rank(group) < 0:
        raise ValueError("this process is not a member of group")
    group, backends = group or dist.group.WORLD, dist.get_backend_config(group)
    kind = "cpu" if "cpu" in backends else backends.partition(":")[0]
    paths = _saving_paths if saving else _paths
    path = paths.get(group)
    place = device_of_group(kind, group.bound_device_id or (path.device if path else None), device)
    if path is None:
        path = paths[group] = ControlPath(place)
        weakref.finalize(group, _close_path, path, os.getpid()).atexit = False
    try:
        timeout_s = torch_internals.timeout_s_of(group, place)
    except RuntimeError:  # a group that is written in Python has no backend to ask
        timeout_s = dist.default_pg_timeout.total_seconds()
    return GroupChannel(group, path, place, timeout_s)


def is_alone(group: Any) -> bool:
    if group is False or not (dist.is_available() and dist.is_initialized()):
        return True
    return dist.get_world_size(group) == 1


def device_of_group(kind: str, bound: torch.device | None, device: Device) -> torch.device:
    if kind == "cpu":
        return CPU
    if bound is not None:
        return bound
    if not isinstance(device, int) and not str(device).startswith((kind, "auto")):
        # `set_device` starts CUDA. Until then, no device has been chosen.
        device = kind if kind != "cuda" or torch.cuda.is_initialized() else "auto"
    found = this_device("the process group", device)
    return found if found != CPU else this_device("the process group", kind)


def _close_path(path: ControlPath, pid: int) -> None:
    if os.getpid() == pid:
        path.close()


def _leave_in_child() -> None:
    """Its copies of the sockets would keep the other ranks from seeing the parent die."""
    for path in (*_paths.values(), *_saving_paths.values()):
        path.loss = WorldError(
            "a forked child is no member of its parent's group. Pass group=False."
        )
        if path.links:
            path.links.close()


os.register_at_fork(after_in_child=_leave_in_child)

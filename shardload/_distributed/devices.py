"""Which device a tensor goes to."""

import os
from collections.abc import Callable
from typing import Any

import torch

from shardload._base.errors import MismatchError
from shardload._base.text import quoted

Device = str | int | torch.device
CPU = torch.device("cpu")


def check_device(device: Device) -> None:
    try:
        if device != "auto":
            torch.device(device)
    except RuntimeError:
        raise ValueError(f"device must be 'auto' or a torch device, not {device!r}") from None


def own_device(name: str, device: Device, ray_gpus: list[str] | None = None) -> torch.device:
    """Resolve "auto". `ray_gpus` is what Ray gave this process, if it is a Ray worker."""
    check_device(device)
    if device != "auto":
        wanted = torch.device(device)
        if wanted.type != "cuda" or wanted.index is not None or not torch.cuda.is_available():
            return usable(name, wanted, "device")
    elif not torch.cuda.is_available() or ray_gpus == []:  # it may see GPUs, but owns none
        return CPU
    if index := torch.cuda.current_device():
        return torch.device("cuda", index)
    if ray_gpus:
        index = _index_of(name, ray_gpus[0])
    elif device == "auto":  # "cuda" is the current device, as in torch
        index = int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()
    return torch.device("cuda", index)


def _index_of(name: str, ray_gpu: str) -> int:
    """Ray names a GPU as the machine does; torch counts those that are visible."""
    # ROCm reads both variables, and HIP's wins. It is the one that Ray sets on AMD.
    hip = torch.version.hip and os.environ.get("HIP_VISIBLE_DEVICES")
    if not (listed := hip or os.environ.get("CUDA_VISIBLE_DEVICES")):
        return int(ray_gpu)
    visible = [gpu.strip() for gpu in listed.split(",")]
    if ray_gpu.strip() not in visible:
        raise MismatchError(
            f"{name}: Ray gave this worker GPU {ray_gpu}, but it can see only {listed}. "
            f"Leave {'HIP' if hip else 'CUDA'}_VISIBLE_DEVICES to Ray, or pass device='cuda:N'."
        )
    return visible.index(ray_gpu.strip())


def usable(name: str, device: torch.device, option: str) -> torch.device:
    """`device` with its index filled in, if this machine has it."""
    if device.type in ("cpu", "meta"):
        return torch.device(device.type)
    module = getattr(torch, device.type, None)
    count = module.device_count() if module and module.is_available() else 0
    if (device.index or 0) >= count:
        raise MismatchError(
            f"{name}: tensors are to go to {device}, but this process has {count} {device.type} "
            f"devices. Pass {option}='cpu', or a device that exists."
        )
    if device.index is None:
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device


def by_saved_location(name: str, map_location: Any) -> Callable[[str], torch.device]:
    """Torch's `map_location`, other than a callable: from a saved tag to a device."""
    known: dict[str, torch.device] = {}

    def find(location: str) -> torch.device:
        if (device := known.get(location)) is None:
            if map_location is None or isinstance(map_location, dict):
                wanted = (map_location or {}).get(location, location)
            else:
                wanted = map_location
            try:
                device = torch.device(wanted)
            except RuntimeError:
                raise MismatchError(
                    f"{name}: {quoted(wanted)} is not a device that torch knows. "
                    "Pass map_location='cpu'."
                ) from None
            device = known[location] = usable(name, device, "map_location")
        return device

    return find

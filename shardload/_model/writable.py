"""Refuses a destination that would not keep what is written to it."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from shardload._base import torch_internals
from shardload._base.errors import MismatchError
from shardload._base.text import quoted
from shardload._model.layout import is_dtensor, is_strided, local_of
from shardload._types.geometry import Region
from shardload._types.manifest import TensorInfo

_FSDP1 = (
    "is managed by FullyShardedDataParallel (FSDP1), which keeps its values in flat shards. Load "
    "the model before you wrap it, or shard it with fully_shard"
)
_ZERO3 = (
    "is partitioned by DeepSpeed's ZeRO stage 3, which keeps its values elsewhere. Build the model "
    "outside deepspeed.zero.Init and load it before deepspeed.initialize, or use the engine's "
    "load_checkpoint"
)
_OFFLOADED = (
    "is offloaded by Accelerate, which puts its own copy of the weights back on each forward pass. "
    "Load the model before you offload it, or load it anew with from_pretrained and device_map="
)


def require_unmanaged(uri: str, model: object, tensors: Mapping[str, torch.Tensor]) -> None:
    """These libraries hold the real values, so the names and shapes in sight mean nothing."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for path, module in model.named_modules() if isinstance(model, torch.nn.Module) else ():
        name = quoted(path) if path else "the model"
        if fsdp and isinstance(module, fsdp.FullyShardedDataParallel):
            raise MismatchError(f"{uri}: {name} {_FSDP1}.")
        if _offloads(vars(module).get("_hf_hook")):
            raise MismatchError(f"{uri}: {name} {_OFFLOADED}.")
    for name, tensor in tensors.items():
        if torch_internals.is_flattened_by_fsdp1(tensor):
            raise MismatchError(f"{uri}: {quoted(name)} {_FSDP1}.")
        if hasattr(tensor, "ds_id"):
            raise MismatchError(f"{uri}: {quoted(name)} {_ZERO3}.")


def require_memory(uri: str, name: str, tensor: torch.Tensor) -> None:
    """Each element needs a place of its own, unless it is yet to get one."""
    if torch_internals.is_fake(tensor):
        cause = "is a FakeTensor, which holds no values. Build it outside FakeTensorMode"
    elif not is_strided(tensor) or not (local := local_of(tensor)).numel():
        return
    elif _repeats_elements(local):
        cause = "is expanded, so several of its elements share memory. Replace it with a clone()"
    elif not local.is_meta and local.untyped_storage().nbytes() < _end_in_storage(local):
        cause = "has no memory, since its storage was freed. Have whatever freed it restore it"
    else:
        return
    raise MismatchError(f"{uri}: {quoted(name)} {cause}.")


def other_kind(tensor: torch.Tensor, source: TensorInfo) -> str | None:
    """The tensor's kind, if torch cannot copy the saved kind into it."""
    if source.kind not in ("dense", "sparse", "quantized") or is_lazy(tensor):
        return None
    local = local_of(tensor) if is_dtensor(tensor) else tensor
    if torch_internals.has_own_operators(type(local)):
        return None
    if local.is_quantized:  # it quantizes the floats that it is given
        return "quantized" if source.kind == "sparse" else None
    kind = "dense" if local.layout == torch.strided else "sparse"
    return None if kind == source.kind or local.is_mkldnn else kind


def _offloads(hook: Any) -> bool:
    """Accelerate puts several hooks of one module into a `SequentialHook`."""
    return getattr(hook, "offload", None) is True or any(map(_offloads, getattr(hook, "hooks", ())))


def _end_in_storage(tensor: torch.Tensor) -> int:
    region = Region(int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())
    return region.reach * tensor.itemsize


def _repeats_elements(tensor: torch.Tensor) -> bool:
    if tensor.is_contiguous():
        return False
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += (size - 1) * stride
    return False

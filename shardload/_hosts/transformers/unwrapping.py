"""A model as it was before DDP, `torch.compile`, activation checkpointing and FSDP2 wrapped it."""

from typing import Any

import torch
from torch import nn

from shardload._base.errors import MismatchError
from shardload._base.text import quoted

_WRAPPED = "_orig_mod", "_checkpoint_wrapped_module"
_MIXINS = "torch.distributed.fsdp", "torch.distributed._composable"


def unwrapped(uri: str, model: nn.Module) -> Any:
    """New module objects of the original classes, with the same parameters, buffers and hooks.

    Transformers finds a module's renames and fusions by its class and its name.
    """
    for name, parameter in model.named_parameters():
        if any(hasattr(parameter, mark) for mark in ("ds_id", "_is_flat_param", "_fsdp_flattened")):
            raise MismatchError(
                f"{uri}: {quoted(name)} is partitioned by ZeRO-3 or FSDP1, so no rank's part is a "
                "slice of it. Shard the model with fully_shard, or save it with its trainer."
            )
    return _copy(model, {})


def _copy(module: Any, copies: dict[int, Any]) -> Any:
    if module is None or isinstance(module, torch.jit.ScriptModule):
        return module
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _copy(module.module, copies)
    for name in _WRAPPED:
        if name in module._modules:
            return _copy(module._modules[name], copies)
    if id(module) not in copies:
        # `fully_shard` and `replicate` each put a class of torch's in front of the model's.
        kind = type(module)
        while len(kind.__bases__) == 2 and kind.__bases__[0].__module__.startswith(_MIXINS):
            kind = kind.__bases__[-1]
        copy = copies[id(module)] = object.__new__(kind)
        children = {name: _copy(child, copies) for name, child in module._modules.items()}
        vars(copy).update(vars(module), _modules=children)
    return copies[id(module)]

"""Whether a module loads as torch's own modules do, or runs code of its own."""

from typing import NamedTuple

import torch

from shardload._base import torch_internals

_KNOWN_STEPS = (
    torch_internals.PLAIN_STEP,
    torch_internals.BATCH_NORM_STEP,
    torch_internals.INSTANCE_NORM_STEP,
)


class CustomCode(NamedTuple):
    """When, in a module's turn in `load_state_dict`, its own code runs."""

    before_tensors: bool  # it is handed the saved tensors of the module and all its children
    before_children: bool  # `set_extra_state`, which may rebuild them
    after_children: bool  # a post hook, which may excuse missing and unexpected names


def overrides_load_state_dict(model: object) -> bool:
    if not isinstance(model, torch.nn.Module):
        return False
    return getattr(model.load_state_dict, "__func__", None) is not torch.nn.Module.load_state_dict


def custom_code(module: torch.nn.Module, is_root: bool) -> CustomCode:
    """Torch calls `load_state_dict` on the root alone, so a child's override does not count."""
    return CustomCode(
        (is_root and overrides_load_state_dict(module))
        or torch_internals.load_step(module) not in _KNOWN_STEPS
        or torch_internals.has_custom_pre_hook(module),
        type(module).set_extra_state is not torch.nn.Module.set_extra_state,
        torch_internals.has_custom_post_hook(module),
    )

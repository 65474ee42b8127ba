"""Tells weights from what trainers save beside them, by a file's name and by what it holds."""

import re
from collections.abc import Iterator
from typing import Any, Literal

import torch

from shardload._types.tree import META, Call, Dense, View, dense_in, mapping_of

_NAMES = re.compile(
    r"(optim(izer)?s?|(lr_)?schedulers?|scaler|rng|random_states|training_args|extra_state"
    r"|data_?loader|dl_state_dict)([_.-].*)?|sampler(_[0-9]+)?\.bin"
)
# In the state of a scheduler, a scaler or torchdata's loader, however its file is named.
_OWN_KEYS = (
    *("base_lrs", "_last_lr", "_growth_tracker"),
    *("_num_yielded", "_sampler_iter_state", "_snapshot"),
)
# Of Adam and SGD, for optimizer state that was flattened or saved without its groups.
_MOMENTS = re.compile(r"(?s)(.*\.)?((max_)?exp_avg(_sq)?|momentum_buffer)")
_LONGEST_GENERATOR = 5056  # bytes, on a CPU. A GPU's state is shorter.

# "A state dict" is surely a model's. "Tensors" may be weights, or a data loader's order.
Holding = Literal["a state dict", "tensors", "no weights"]


def is_named(name: str) -> bool:
    return _NAMES.fullmatch(name) is not None


def holding(root: Any) -> Holding:
    """What a tree holds once optimizers, schedulers, counters and generators are left out."""
    found: Holding = "no weights"
    for values in _groups(root):
        inside = [_tensors_in(value) for value in values]
        if kept := [tensor for tensors in inside for tensor in tensors if _may_be_a_weight(tensor)]:
            if all(inside) and any(tensor.dtype.is_floating_point for tensor in kept):
                return "a state dict"
            found = "tensors"
        elif all(inside) and any(_is_float_scalar(t) for tensors in inside for t in tensors):
            found = "tensors"  # such as a learned temperature
        elif any(type(value) is Call and value.path == META for value in values):
            found = "tensors"
    return found


def _groups(root: Any) -> Iterator[list[Any]]:
    """The values of each container that is not a trainer's own."""
    pending: list[Any] = [[root]]
    seen: dict[int, Any] = {}
    while pending:
        node = pending.pop()
        items = mapping_of(node)
        if id(node) in seen or (items and any(key in items for key in _OWN_KEYS)):
            continue
        seen[id(node)] = node
        if items is None:
            values = list(node)
        else:
            # Weights may lie beside an optimizer's two keys, as in {**model, **optimizer}.
            own = ("state", "param_groups") if "param_groups" in items else ()
            values = [v for k, v in items.items() if k not in own and not _is_moment(k)]
        pending += filter(_is_container, values)
        yield values


def _is_moment(key: Any) -> bool:
    return type(key) is str and _MOMENTS.fullmatch(key) is not None


def _is_container(node: Any) -> bool:
    return type(node) in (list, tuple) or mapping_of(node) is not None


def _tensors_in(node: Any) -> list[Dense]:
    if type(node) is View:
        return [node]
    return [] if _is_container(node) else dense_in(node)


def _is_float_scalar(tensor: Dense) -> bool:
    return not tensor.shape and tensor.dtype.is_floating_point


def _may_be_a_weight(tensor: Dense) -> bool:
    if tensor.dtype == torch.uint8 and len(tensor.shape) == 1:
        return tensor.shape[0] > _LONGEST_GENERATOR
    return bool(tensor.shape) and 0 not in tensor.shape

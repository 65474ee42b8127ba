"""Finds the model in a saved object."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from shardload._base.errors import MismatchError
from shardload._base.text import listed, nearest, quoted
from shardload._model.names import ModelNames, canonical
from shardload._planning import renaming
from shardload._types.manifest import TensorInfo
from shardload._types.tree import mapping_of

_USUAL_KEYS = ("model", "state_dict", "model_state_dict")
# The keys of a `CheckpointManager`'s file that mark it as one, and that hold its model.
STEP_HEADER, STEP_MODEL = "shardload", "model"


class SavedModel(NamedTuple):
    prefix: str  # empty, or ending in a dot
    entries: dict[str, Any]  # nodes, by saved name
    versions: dict[str, Any]  # `_metadata`, by saved module name
    rest: dict[Any, Any]


def dotted(path: Iterable[Any]) -> str:
    return ".".join(map(str, path))


def model_in(
    uri: str,
    root: Any,
    tensors: Iterable[TensorInfo],
    names: ModelNames,
    key: str | None,
    *,
    nested: bool,
) -> SavedModel:
    """With `nested`, a dict under a submodule's name is that submodule's state dict."""
    tensors = list(tensors)
    prefix = _best_prefix(uri, root, tensors, names) if key is None else key and f"{key}."
    members, rest = renaming.split_off(root, prefix)
    if not members and (key or not tensors):
        choices = {dotted(info.path[:n]) for info in tensors for n in range(1, len(info.path))}
        raise MismatchError(
            f"{uri} has nothing under key={quoted(key or '')}. "
            f"The nearest keys are {listed(nearest(key or '', sorted(choices))) or 'none'}."
        )
    versions = {
        f"{name}.".removeprefix(prefix).removesuffix("."): node
        for name, node in renaming.versions_under(root, prefix)
    }
    entries = _entries(members, names) if nested else ((str(k), node) for k, node in members)
    return SavedModel(prefix, dict(entries), versions, rest)


def _entries(
    members: Iterable[tuple[Any, Any]], names: ModelNames, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    for key, node in members:
        name, items = f"{prefix}{key}", mapping_of(node)
        if items is not None and names.is_module(name):  # one state dict for each submodule
            yield from _entries(items.items(), names, f"{name}.")
        else:
            yield name, node


def _best_prefix(uri: str, root: Any, tensors: list[TensorInfo], names: ModelNames) -> str:
    named: Counter[str] = Counter()
    shaped: Counter[str] = Counter()
    for info in tensors:
        path = info.path
        if path[:1] == ("state_dict",):  # Lightning adds the attribute that holds the model
            path = tuple(dotted(path).split("."))
        for depth in range(len(path)):
            if (own := names.find(dotted(path[depth:]))) is not None:
                prefix = "".join(f"{part}." for part in path[:depth])
                named[prefix] += 1
                shaped[prefix] += _has_shape(own, info)
    if not named:  # load hooks may yet rename them
        return next(
            (f"{k}." for k in _USUAL_KEYS if mapping_of((mapping_of(root) or {}).get(k))), ""
        )
    top = max((shaped[prefix], named[prefix]) for prefix in named)
    best = [prefix for prefix in named if (shaped[prefix], named[prefix]) == top]
    # A container called "module" matches as well as the one around it.
    best = [p for p in best if not any(_only_wraps(p, other) for other in best)]
    if f"{STEP_MODEL}." in best and STEP_HEADER in (mapping_of(root) or {}):
        return f"{STEP_MODEL}."  # and not an average of it among the step's other state
    if len(best) > 1:
        keys = [prefix.removesuffix(".") for prefix in best]
        raise MismatchError(
            f"{uri} is ambiguous: the model fits each of {listed(keys)}. Choose one with key=."
        )
    return best[0]


def _only_wraps(outer: str, inner: str) -> bool:
    between = inner.removeprefix(outer).removesuffix(".")
    return inner != outer and inner.startswith(outer) and not canonical(between)


def _has_shape(own: Any, info: TensorInfo) -> bool:
    if not isinstance(own, torch.Tensor) or torch.nn.parameter.is_lazy(own):
        return True
    return tuple(own.shape) == info.shape

"""A model's names, seen through the wrappers that DDP and `torch.compile` add."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from shardload._base.errors import MismatchError
from shardload._base.text import listed, quoted

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module"}


def canonical(name: str) -> str:
    if "mod" not in name:  # every wrapper's name has it
        return name
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


class ModelNames:
    def __init__(self, uri: str, model: torch.nn.Module | Mapping[str, Any]) -> None:
        self._uri = uri
        if isinstance(model, torch.nn.Module):
            self.state: dict[str, Any] = model.state_dict(keep_vars=True)
            paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
        else:
            self.state = _flattened(model)
            paths = [key[:at] for key in self.state for at, c in enumerate(key) if c == "."]
        self._keys: dict[str, list[str]] = defaultdict(list)
        for key in self.state:
            self._keys[canonical(key)].append(key)
        # Activation checkpointing hides its own name, and a wrapper comes before what it wraps.
        paths = [path for path in paths if "_checkpoint_wrapped_module" not in path]
        self._modules = {"": "", **{canonical(path): path for path in paths}}

    @property
    def known(self) -> list[str]:
        return list(self._keys)

    def find(self, saved: str) -> Any:
        """The model's value for a saved name; None if it has none."""
        keys = self._keys.get(canonical(saved))
        return self.state[keys[0]] if keys else None

    def is_module(self, saved: str) -> bool:
        return canonical(saved) in self._modules and canonical(saved) not in self._keys

    def key_for(self, saved: str) -> str:
        """The saved name as the model would write it, even if only a load hook knows it."""
        name = canonical(saved)
        if saved in self.state:
            return saved
        if keys := self._keys.get(name):
            if len(keys) > 1:
                raise MismatchError(
                    f"{self._uri}: {quoted(saved)} is ambiguous; it fits each of {listed(keys)}. "
                    "Make the names exact with strip_prefix= or add_prefix=."
                )
            return keys[0]
        owner = name.rpartition(".")[0]
        while owner not in self._modules:
            owner = owner.rpartition(".")[0]
        return f"{self._modules[owner]}.{name[len(owner) :].removeprefix('.')}".removeprefix(".")


def _flattened(tensors: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in tensors.items():
        if isinstance(value, Mapping):
            flat.update(_flattened(value, f"{prefix}{key}."))
        elif isinstance(value, torch.Tensor):
            flat[f"{prefix}{key}"] = value
        else:
            raise TypeError(f"'{prefix}{key}' is a {type(value).__name__}, not a tensor")
    return flat

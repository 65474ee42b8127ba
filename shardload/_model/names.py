"""A model's names, seen through the wrappers that DDP and `torch.compile` add."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch

from shardload._base import torch_internals
from shardload._base.errors import MismatchError
from shardload._base.text import listed, quoted
from shardload._model.custom_code import custom_code

_WRAPPERS = {"module", "_orig_mod", "_checkpoint_wrapped_module"}
_PARALLEL = torch.nn.parallel.DistributedDataParallel, torch.nn.DataParallel


def canonical(name: str) -> str:
    if "mod" not in name:  # every wrapper's name has it
        return name
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def unwrapped(model: torch.nn.Module, name: str) -> str:
    """One of a model's names as it would be without wrappers. A child may be called "module"."""
    if "mod" not in name:
        return name
    kept, module = [], cast(torch.nn.Module | None, model)
    for part in name.split("."):
        while module is not None and torch_internals.is_activation_wrapper(module):
            [module] = torch_internals.child_modules(module).values()
        if part not in _WRAPPERS or (part == "module" and not isinstance(module, _PARALLEL)):
            kept.append(part)
        if module is not None and part != "_checkpoint_wrapped_module":
            module = torch_internals.child_modules(module).get(part)
    return ".".join(kept)


class ModelNames:
    def __init__(self, uri: str, model: torch.nn.Module | Mapping[str, Any]) -> None:
        self._uri = uri
        if isinstance(model, torch.nn.Module):
            modules = list(modules_by_prefix(model))
            self.tensors = {
                prefix + name: tensor
                for prefix, module in modules
                for name, tensor in torch_internals.own_tensors(module).items()
            }
            paths = [prefix.removesuffix(".") for prefix, _ in modules]
            self.has_custom_code = any(any(custom_code(m, m is model)) for _, m in modules)
        else:
            self.tensors = _flattened(model)
            paths = [key[:at] for key in self.tensors for at, c in enumerate(key) if c == "."]
            self.has_custom_code = False
        self._state: dict[str, Any] = dict(self.tensors)
        if isinstance(model, torch.nn.Module) and self.has_custom_code:
            # It may save under other names. They only help to find it in the checkpoint, and a
            # model that is built by its own loading may not be able to say them yet.
            with contextlib.suppress(Exception):
                self._state = {**model.state_dict(), **self.tensors}
        self._keys: dict[str, list[str]] = defaultdict(list)
        for key in self._state:
            self._keys[canonical(str(key))].append(key)
        # A wrapper comes before what it wraps.
        self._modules = {"": "", **{canonical(path): path for path in paths}}

    @property
    def known(self) -> list[str]:
        return list(self._keys)

    def find(self, saved: str) -> Any:
        """The model's value for a saved name; None if it has none."""
        keys = self._keys.get(canonical(saved))
        return self._state[keys[0]] if keys else None

    def has(self, saved: str) -> bool:
        return canonical(saved) in self._keys

    def is_module(self, saved: str) -> bool:
        return canonical(saved) in self._modules and canonical(saved) not in self._keys

    def key_for(self, saved: str) -> str:
        """The saved name as the model would write it, even if only a load hook knows it."""
        name = canonical(saved)
        if saved in self._state:
            return saved
        if keys := self._keys.get(name):
            if len(keys) > 1:
                raise MismatchError(
                    f"{self._uri}: {quoted(saved)} is ambiguous; it fits each of {listed(keys)}. "
                    "Make the names exact with strip_prefix= or add_prefix=."
                )
            return keys[0]
        parts = saved.split(".")
        owned = len(parts) - 1
        while (owner := canonical(".".join(parts[:owned]))) not in self._modules:
            owned -= 1
        return ".".join([self._modules[owner], *parts[owned:]]).removeprefix(".")


def modules_by_prefix(
    module: torch.nn.Module, prefix: str = ""
) -> Iterator[tuple[str, torch.nn.Module]]:
    """Each module under each of its names, with the prefix of its keys in a state dict."""
    yield prefix, module
    hides = torch_internals.is_activation_wrapper(module)
    for name, child in torch_internals.child_modules(module).items():
        yield from modules_by_prefix(child, prefix if hides else f"{prefix}{name}.")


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

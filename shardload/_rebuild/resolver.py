"""Finds the classes and functions that a pickle names."""

import contextlib
import io
import pickle
from collections import OrderedDict
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from shardload._base import torch_internals
from shardload._base.errors import UnsafeCheckpointError, UnsupportedFormatError
from shardload._base.text import quoted
from shardload._formats.pickles.allowlist import find_allowed
from shardload._types.tree import Global


@dataclass
class Resolver:
    name: str
    weights_only: bool
    unpickler: Any = pickle.Unpickler
    known: dict[Global, Any] = field(default_factory=dict)
    allowed_types: frozenset[str] | None = None  # by name; None asks this process's allow-list

    def find(self, wanted: Global) -> Any:
        if wanted not in self.known:
            allowed = self.weights_only
            self.known[wanted] = (
                find_allowed(self.name, wanted) if allowed else self._import(wanted)
            )
        return self.known[wanted]

    def _import(self, wanted: Global) -> Any:
        try:
            return self.unpickler(io.BytesIO()).find_class(wanted.module, wanted.name)
        except (ImportError, AttributeError, ValueError) as error:
            raise UnsupportedFormatError(
                f"{self.name} needs {quoted(wanted.path)}, which cannot be imported here. "
                "Install or define it first."
            ) from error

    def require_state_allowed(self, instance: object) -> None:
        """As in torch, a pickle may set the state only of a type that is itself allowed."""
        kind = type(instance)
        if not self.weights_only or kind in (OrderedDict, torch.nn.Parameter):
            return
        allowed = _allowed_types() if self.allowed_types is None else self.allowed_types
        if _path(kind) not in allowed:
            raise UnsafeCheckpointError(
                f"{self.name} sets the state of a {quoted(_path(kind))}, which weights_only=True "
                "does not allow. If you trust it, pass it to torch.serialization.add_safe_globals."
            )

    def snapshot(self, needed: frozenset[Global]) -> "Resolver":
        """For later, or another process, where the allow-list and `__main__` may be different."""
        defaults, known = torch_internals.default_globals(), {}
        for wanted in needed:
            if wanted.path not in defaults and (self.weights_only or wanted.module == "__main__"):
                with contextlib.suppress(UnsupportedFormatError, UnsafeCheckpointError):  # unused
                    known[wanted] = self.find(wanted)
        return replace(self, known=known, allowed_types=_allowed_types())


def _path(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _allowed_types() -> frozenset[str]:
    added = torch_internals.user_globals().values()
    return frozenset(_path(kind) for kind in added if isinstance(kind, type))

"""Finds the optimizers in a saved object, in the forms that torch writes them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardload._model.locating import dotted
from shardload._types.manifest import Path
from shardload._types.tree import mapping_of

_DEEPEST = 8
_GROUPS, _STATE = "param_groups", "state"


@dataclass(frozen=True)
class SavedOptimizer:
    """Nodes of the tree. A group's "params" lists the keys of `states`: indices or names."""

    path: Path
    groups: list[dict[Any, Any]]
    states: dict[Any, Any]
    others: dict[Any, Any]  # what an optimizer's own `state_dict` adds
    is_flat: bool = False  # it has forgotten its groups, so each parameter is in one of its own

    @property
    def key(self) -> str:
        return dotted(self.path)


def optimizers_in(root: Any) -> list[SavedOptimizer]:
    return list(_search(root, (), set()))


def _search(node: Any, path: Path, seen: set[int]) -> Iterator[SavedOptimizer]:
    if id(node) in seen:  # a container may hold itself, or another many times over
        return
    items = mapping_of(node)
    if items is not None and type(items.get(_GROUPS)) is list:
        groups = [mapping_of(group) or {} for group in items[_GROUPS]]
        others = {key: value for key, value in items.items() if key not in (_GROUPS, _STATE)}
        yield SavedOptimizer(path, groups, mapping_of(items.get(_STATE)) or {}, others)
    elif items and _is_flat(items):
        yield _unflattened(path, items)
    elif len(path) < _DEEPEST and (items is not None or type(node) in (list, tuple)):
        seen.add(id(node))
        for key, value in enumerate(node) if items is None else items.items():
            if not (type(key) is str and key.endswith("_extra_state")):  # that is the model's
                yield from _search(value, (*path, key), seen)


def _is_flat(items: dict[Any, Any]) -> bool:
    """As `flatten_optimizer_state_dict=True` writes it."""
    starts = f"{_GROUPS}.", f"{_STATE}."
    return all(type(key) is str and key.startswith(starts) for key in items) and any(
        key.startswith(starts[0]) for key in items
    )


def _unflattened(path: Path, items: dict[str, Any]) -> SavedOptimizer:
    """The keys are "param_groups.NAME.SETTING" and "state.NAME.KEY", where NAME has dots too."""
    groups: dict[str, dict[str, Any]] = {}
    for key, value in items.items():
        if key.startswith(_GROUPS):
            name, _, setting = key.removeprefix(f"{_GROUPS}.").rpartition(".")
            groups.setdefault(name, {"params": [name]})[setting] = value
    states: dict[str, Any] = {}
    for key, value in items.items():
        if key.startswith(_STATE):
            name = rest = key.removeprefix(f"{_STATE}.")
            while name and name not in groups:
                name = name.rpartition(".")[0]
            *outer, last = rest.removeprefix(f"{name}.").split(".")
            entry = states.setdefault(name, {})
            for part in outer:
                if type(entry.get(part)) is not dict:
                    entry[part] = {}
                entry[part] = entry = dict(entry[part])  # never write to the saved tree
            entry[last] = value
    return SavedOptimizer(path, list(groups.values()), states, {}, is_flat=True)

"""`strip_prefix` and `add_prefix`, applied to the tree so that names and structure agree."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from shardload._base.errors import MismatchError
from shardload._base.text import quoted
from shardload._types.tree import ORDERED_DICT, Call, mapping_of


def renamed(uri: str, root: Any, names: Iterable[str], strip: str, add: str) -> Any:
    """What lies under `strip` moves to the top level, where each key then gets `add`."""
    if _members(root) is None:
        raise MismatchError(f"{uri} holds one unnamed object, so it has no prefix to change.")
    origins: dict[str, str] = {}
    for name in names:
        new = add + name.removeprefix(strip)
        if origins.setdefault(new, name) != name:
            raise _collision(uri, new, f"{quoted(origins[new])} and {quoted(name)}")
    items: dict[Any, Any] = {}
    moved, left = split_off(root, strip)
    for key, value in [*moved, *left.items()]:
        key = f"{add}{key}" if add else key
        if key in items:
            raise _collision(uri, key, "two entries")
        items[key] = value
    # A state dict's `_metadata` tells modules which version of them was saved.
    versions = {
        (add + (key and f"{key}.".removeprefix(strip))).removesuffix("."): value
        for key, value in versions_under(root, strip)
    }
    if type(root) is not Call and not versions:
        return items
    states = [{"_metadata": Call(ORDERED_DICT, (), items=versions)}] if versions else []
    if type(root) is Call:
        return replace(root, items=items, states=states or root.states)
    return Call(ORDERED_DICT, (), items=items, states=states)


def _own_versions(node: Any) -> dict[Any, Any]:
    """The `_metadata` of a saved state dict, by module name."""
    if type(node) is Call and node.states and type(node.states[0]) is dict:
        return mapping_of(node.states[0].get("_metadata")) or {}
    return {}


def _members(node: Any) -> Iterable[tuple[Any, Any]] | None:
    if type(node) in (list, tuple):
        return enumerate(node)
    items = mapping_of(node)
    return None if items is None else items.items()


def split_off(node: Any, strip: str) -> tuple[list[tuple[Any, Any]], dict[Any, Any]]:
    """The members whose names start with `strip`, without it; and what is left of `node`."""
    moved, left = [], {}
    for key, value in _members(node) or ():
        label = str(key) if type(key) in (str, int) else ""
        if not strip:
            moved.append((key, value))
        elif label.startswith(strip):
            moved.append((label.removeprefix(strip), value))
        elif strip.startswith(f"{label}.") and _members(value) is not None:
            inner, rest = split_off(value, strip.removeprefix(f"{label}."))
            moved += inner
            if rest or not inner:
                left[key] = rest if inner else value
        else:
            left[key] = value
    return moved, left


def versions_under(node: Any, strip: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The `_metadata` of `node` and of the state dicts that `strip` reaches into, by full name."""
    for key, value in _own_versions(node).items():
        name = f"{prefix}{key}".removesuffix(".")
        if not prefix or f"{name}.".startswith(strip):
            yield name, value
    for key, value in (mapping_of(node) or {}).items():
        if type(key) is str and strip.startswith(f"{prefix}{key}."):
            yield from versions_under(value, strip, f"{prefix}{key}.")


def _collision(uri: str, name: object, who: str) -> MismatchError:
    return MismatchError(
        f"{uri}: after strip_prefix and add_prefix, the names of {who} collide as {quoted(name)}. "
        "Leave one out with exclude=, or choose another prefix."
    )

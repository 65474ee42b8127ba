"""A checkpoint's values that are not tensors, named and compared without being built."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any

from shardload._read.bare_values import dense_value
from shardload._types.manifest import Manifest, TensorInfo
from shardload._types.tree import BRANCHES, ORDERED_DICT, Call, Dense, Tiled, View, mapping_of

_HAS_STATE = ("_rebuild_from_type_v2", "_rebuild_parameter_with_state")
# As torch's default pickle protocol writes them, in an order that differs from process to process.
_SETS = [
    f"{module}.{name}" for module in ("builtins", "__builtin__") for name in ("set", "frozenset")
]


def attributes_of(info: TensorInfo) -> dict[str, Any]:
    """What was set on a dense tensor, as in `weight.scale = 0.5`, by dotted name."""
    node = info.node
    if not (type(node) is Call and node.path.endswith(_HAS_STATE) and dense_value(info)):
        return {}
    state = node.args[-1]  # its __dict__, or that and its slots
    parts = state if type(state) is tuple else (state,)
    if not all(part is None or _has_plain_keys(part) for part in parts):
        return {f"{info.name}.__dict__": state}
    return {f"{info.name}.{k}": v for part in parts for k, v in (mapping_of(part) or {}).items()}


def extras_of(manifest: Manifest) -> dict[str, Any]:
    """By dotted name. Containers have no say, since formats differ in which ones they keep."""
    found: dict[str, Any] = {}
    repeats: dict[str, int] = {}
    for plain, node in _leaves(manifest):
        name = plain
        while name in found:
            repeats[plain] = repeats.get(plain, 1) + 1
            name = f"{plain}#{repeats[plain]}"
        found[name] = node
    return found


def _leaves(manifest: Manifest) -> Iterator[tuple[str, Any]]:
    tensors = {id(info.node) for info in manifest.tensors.values()}
    seen, has_cycle = set[int](), False
    pending: list[tuple[str, Any, tuple[int, ...]]] = [("", manifest.root, ())]
    while pending:
        name, node, above = pending.pop()
        if id(node) in tensors:
            continue
        has_cycle |= id(node) in above
        if (has_cycle and id(node) in seen) or (members := _members(node)) is None:
            yield name, node
            continue
        seen.add(id(node))
        prefix, above = f"{name}." if above else "", (*above, id(node))
        pending += ((f"{prefix}{key}", value, above) for key, value in reversed(members))
    for info in manifest.tensors.values():
        yield from attributes_of(info).items()


def _has_plain_keys(node: Any) -> bool:
    items = mapping_of(node)
    return items is not None and all(
        type(key) is str or (type(key) is int and key.bit_length() <= 64) for key in items
    )


def _members(node: Any) -> list[tuple[Any, Any]] | None:
    if type(node) in (list, tuple):
        is_nested = any(type(n) in BRANCHES or type(n) in (View, Tiled) for n in node)
        return list(enumerate(node)) if is_nested else None
    is_empty = type(node) is Call and node.func == ORDERED_DICT and not (node.items or node.args)
    if not (is_empty or _has_plain_keys(node)):
        return None
    members = list((mapping_of(node) or {}).items())
    if type(node) is Call:
        # A state dict's `_metadata` holds the versions of modules, which only torch's format keeps.
        states = [s for s in node.states if type(s) is not dict or s.keys() - {"_metadata"}]
        args = () if node.path.startswith("collections.") else node.args
        own = {"__dict__": states, "__args__": args, "__kwargs__": node.kwargs}
        members += ((key, value) for key, value in own.items() if value)
    return members


def paired(a: Any, b: Any) -> list[tuple[Dense, Dense]] | None:
    """None if two trees differ in more than their tensors' elements. Else those tensors, in pairs.

    Floats are compared bit for bit, and 1 differs from 1.0 and from True.
    """
    pairs: list[tuple[Dense, Dense]] = []
    seen: set[tuple[int, int]] = set()
    pending = [(a, b)]
    while pending:
        x, y = pending.pop()
        is_dense = type(x) in (View, Tiled) and type(y) in (View, Tiled)
        if not is_dense and type(x) not in BRANCHES:
            if type(x) is not type(y) or _exact(x) != _exact(y):
                return None
        elif (id(x), id(y)) not in seen:
            seen.add((id(x), id(y)))
            if is_dense:
                if (x.dtype, x.shape) != (y.dtype, y.shape):
                    return None
                pairs.append((x, y))
            elif type(x) is not type(y) or len(ours := _parts(x)) != len(theirs := _parts(y)):
                return None
            else:
                pending += zip(ours, theirs, strict=True)
    return pairs


def _exact(leaf: Any) -> Any:
    return struct.pack("d", leaf) if type(leaf) is float else leaf


def _parts(node: Any) -> list[Any]:
    """A branch's own nodes, in an order that does not depend on that of a dict's or set's."""
    if type(node) is Call:
        own = node.kwargs, node.items, node.elements, node.states, node.after
        args = node.args
        if node.path in _SETS and len(args) == 1 and type(args[0]) is list:
            args = tuple(sorted(args[0], key=_order))
        return [node.func, *args, node.is_new, *(part or None for part in own)]
    if isinstance(node, Mapping):
        return [part for key in sorted(node, key=_order) for part in (key, node[key])]
    return sorted(node, key=_order) if type(node) in (set, frozenset) else list(node)


def _order(key: Any) -> str:
    return hex(key) if type(key) is int else repr(key)  # repr refuses very large integers

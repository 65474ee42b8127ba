"""A copy of a tree without some of its members. Untouched branches are shared, not copied."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from shardload._types.manifest import Path
from shardload._types.recursion import Recursive, evaluate
from shardload._types.tree import Call, mapping_of

_GONE = object()


class _New(NamedTuple):
    node: Any


def without(root: Any, paths: Iterable[Path], replaced: Mapping[Path, Any] | None = None) -> Any:
    """A container that loses everything goes too. A list keeps None in each emptied place.

    `replaced` has new nodes for some of the members that stay.
    """
    trie: dict[Any, Any] = {}
    for path, new in (replaced or {}).items():
        node = trie
        for key in path[:-1]:
            node = node.setdefault(key, {})
        node[path[-1]] = _New(new)
    for path in paths:
        if not path:
            return {}
        node = trie
        for key in path[:-1]:
            if (node := node.setdefault(key, {})) is _GONE:
                break
        else:
            node[path[-1]] = _GONE
    pruned = evaluate(_prune(root, trie)) if trie else root
    return {} if pruned is _GONE else pruned


def _prune(node: Any, trie: dict[Any, Any]) -> Recursive[Any]:
    items = mapping_of(node)
    kept = dict(enumerate(node) if items is None else items)
    for key, below in trie.items():
        if type(below) is _New:
            kept[key] = below.node
        elif key in kept:
            kept[key] = _GONE if below is _GONE else (yield _prune(kept[key], below))
            if kept[key] is _GONE:
                del kept[key]
    if not kept:
        return _GONE
    if items is None:
        return type(node)(map(kept.get, range(len(node))))
    return replace(node, items=kept) if type(node) is Call else kept

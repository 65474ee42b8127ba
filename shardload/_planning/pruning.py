"""A copy of a tree without some of its members. Untouched branches are shared, not copied."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from shardload._types.manifest import Path
from shardload._types.tree import Call, mapping_of

_GONE = object()


def without(root: Any, paths: Iterable[Path]) -> Any:
    """A container that loses everything goes too. A list keeps None in each emptied place."""
    trie: dict[Any, Any] = {}
    for path in paths:
        if not path:
            return {}
        node = trie
        for key in path[:-1]:
            if (node := node.setdefault(key, {})) is _GONE:
                break
        else:
            node[path[-1]] = _GONE
    pruned = _prune(root, trie) if trie else root
    return {} if pruned is _GONE else pruned


def _prune(node: Any, trie: Any) -> Any:
    if trie is _GONE:
        return _GONE
    items = mapping_of(node)
    members = enumerate(node) if items is None else items.items()
    left = {key: _prune(value, trie[key]) if key in trie else value for key, value in members}
    kept = {key: value for key, value in left.items() if value is not _GONE}
    if not kept:
        return _GONE
    if items is None:
        return type(node)(kept.get(position) for position in left)
    return replace(node, items=kept) if type(node) is Call else kept

"""A Hugging Face `*.index.json`, which says which shard holds each tensor."""

from collections.abc import Callable
from typing import Any

from shardload._base.errors import UnsupportedFormatError, damaged
from shardload._base.text import quoted
from shardload._formats import json_text, shard_files
from shardload._formats.draft import Draft
from shardload._formats.window import PROBE_BYTES, Window
from shardload._types.tree import mapping_of


def read(draft: Draft, index: Window, read_shard: Callable[[Draft, Window], Any]) -> dict[str, Any]:
    draft.allow_bytes(index.name, "the index", index.size, "max_directory_bytes")
    parsed = json_text.parse_object(index.name, "it", index.read(0, index.size))
    weight_map = parsed.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise UnsupportedFormatError(
            f"{index.name} is JSON with no 'weight_map' of tensors, so it is not a checkpoint's "
            "index. Pass the model's folder, or its weights file."
        )
    draft.allow_tensors(index.name, len(weight_map))
    windows = shard_files.open_named(draft, index, weight_map.values(), PROBE_BYTES)
    shards: dict[int, dict[Any, Any]] = {}
    for window in windows.values():
        if window.index not in shards:
            if (contents := mapping_of(read_shard(draft, window))) is None:
                raise damaged(window.name, "it is named as a shard, but holds no state dict")
            shards[window.index] = contents
    root = {}
    for key, shard in weight_map.items():
        contents = shards[windows[shard].index]
        if key not in contents:
            raise damaged(index.name, f"it puts {quoted(key)} in {quoted(shard)}, which lacks it")
        root[key] = contents[key]
    for contents in shards.values():  # as in transformers, a tensor needs no line in the index
        for key, value in contents.items():
            if key in root and key not in weight_map:
                raise damaged(index.name, "two shards hold a tensor that it does not list")
            root.setdefault(key, value)
    return root

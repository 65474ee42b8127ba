"""A Hugging Face `*.index.json`, which says which shard holds each tensor."""

from typing import Any

from shardload._base.errors import CorruptCheckpointError, UnsupportedFormatError, damaged
from shardload._base.text import quoted
from shardload._formats import json_text, shard_files, single_file
from shardload._formats.cached_file import PROBE_BYTES, CachedFile
from shardload._formats.dcp import hugging_face
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._types.tree import mapping_of


def read(builder: ManifestBuilder, index: CachedFile) -> dict[str, Any]:
    builder.allow_bytes(index.name, "the index", index.size, "max_directory_bytes")
    parsed = json_text.parse_object(index.name, "it", index.read(0, index.size))
    weight_map = parsed.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise UnsupportedFormatError(
            f"{index.name} is JSON with no 'weight_map' of tensors, so it is not a checkpoint's "
            "index. Pass the model's folder, or its weights file."
        )
    builder.allow_tensors(index.name, len(weight_map))
    cached_files = shard_files.open_named(builder, index, weight_map.values(), PROBE_BYTES)
    single_file.prefetch(builder, cached_files.values())
    shards: dict[int, dict[Any, Any]] = {}
    for cached in cached_files.values():
        if cached.index not in shards:
            if (contents := mapping_of(single_file.read(builder, cached))) is None:
                raise damaged(cached.name, "it is named as a shard, but holds no state dict")
            shards[cached.index] = contents
    _require_one_save(builder, index, cached_files)
    if builder.format == "safetensors":
        hugging_face.require_whole_tensors(builder, index, parsed, set(cached_files.values()))
    builder.format += "-shards"
    root = {}
    for key, shard in weight_map.items():
        contents = shards[cached_files[shard].index]
        if key not in contents:
            raise damaged(index.name, f"it puts {quoted(key)} in {quoted(shard)}, which lacks it")
        root[key] = contents[key]
    for contents in shards.values():  # as in transformers, a tensor needs no line in the index
        for key, value in contents.items():
            if key in root and key not in weight_map:
                raise damaged(index.name, "two shards hold a tensor that it does not list")
            root.setdefault(key, value)
    return root


def _require_one_save(
    builder: ManifestBuilder, index: CachedFile, shards: dict[str, CachedFile]
) -> None:
    """Each shard of a mix is sound by itself."""
    by_save = {builder.saves.get(cached.file.path): name for name, cached in shards.items()}
    if len(names := [quoted(name) for save, name in by_save.items() if save]) > 1:
        raise CorruptCheckpointError(
            f"{index.name} names {names[0]} and {names[1]}, which are from different saves. If the "
            "folder is being saved or copied, load it once that has ended, or else copy it again. "
            "If they were put together on purpose, load it with checksum=False."
        )

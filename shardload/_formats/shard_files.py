"""Opens the files that an index names, if they lie inside its folder."""

from collections.abc import Iterable
from typing import Any

from shardload._base.errors import UnsafeCheckpointError, damaged
from shardload._base.text import quoted
from shardload._formats.cached_file import CachedFile
from shardload._formats.manifest_builder import ManifestBuilder


def open_named(
    builder: ManifestBuilder, index: CachedFile, names: Iterable[Any], head_bytes: int
) -> dict[str, CachedFile]:
    relative = {}
    for name in names:
        if type(name) is not str or name not in relative:
            path = relative_path(index.name, name)
            relative[name] = path
    distinct = sorted(set(relative.values()))
    try:
        cached_files = builder.open_all(
            [builder.beside(index, name) for name in distinct], head_bytes
        )
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{index.name} names a missing shard: {error} Copy the whole folder."
        ) from None
    opened = dict(zip(distinct, cached_files, strict=True))
    return {name: opened[path] for name, path in relative.items()}


def relative_path(named_in: str, name: Any) -> str:
    if type(name) is not str or not name or not name.isprintable() or len(name) > 255:
        raise damaged(named_in, "it names a shard with something that is not a file name")
    parts = name.replace("\\", "/").split("/")
    if not parts[0] or ".." in parts or ":" in name or "?" in name:
        raise UnsafeCheckpointError(
            f"{named_in} names {quoted(name)}, outside its folder. "
            "Put what it names beside it, and use relative paths."
        )
    return "/".join(part for part in parts if part not in ("", "."))

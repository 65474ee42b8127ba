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
        if type(name) is not str or not name or not name.isprintable() or len(name) > 255:
            raise damaged(index.name, "it names a shard with something that is not a file name")
        parts = name.replace("\\", "/").split("/")
        if not parts[0] or ".." in parts or ":" in name or "?" in name:
            raise UnsafeCheckpointError(
                f"{index.name} names the shard {quoted(name)}, outside its folder. "
                "Put the shards beside it, and name them by relative paths."
            )
        relative[name] = "/".join(part for part in parts if part not in ("", "."))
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

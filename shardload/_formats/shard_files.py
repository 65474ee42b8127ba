"""Opens the files that an index names, if they lie inside its folder."""

from collections.abc import Iterable
from typing import Any

from shardload._base.errors import UnsafeCheckpointError, damaged
from shardload._base.text import quoted
from shardload._formats.draft import Draft
from shardload._formats.window import Window


def open_named(
    draft: Draft, index: Window, names: Iterable[Any], head_bytes: int
) -> dict[str, Window]:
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
        windows = draft.open_all([draft.beside(index, name) for name in distinct], head_bytes)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"{index.name} names a missing shard: {error} Copy the whole folder."
        ) from None
    opened = dict(zip(distinct, windows, strict=True))
    return {name: opened[path] for name, path in relative.items()}

"""The JSON files beside a checkpoint that say what its tensors mean."""

import json
from typing import Any

from shardload._base.config import KIB, MIB
from shardload._base.errors import damaged
from shardload._read.restarts import read_confirmed
from shardload._storage.source import Source
from shardload._storage.store import require_version
from shardload._types.manifest import Manifest

LARGEST = 64 * MIB  # a config with 22,000 labels takes 2 MiB
_USUAL = 16 * KIB


def read_small(source: Source, path: str) -> bytes | None:
    """All of a file, checked if its store has a checksum. None if it is too large."""
    file, head = source.stat(path, _USUAL, for_checksum=True)
    require_version(file, source.location.versions)
    return read_confirmed(source, file, head) if file.size <= LARGEST else None


def settings_beside(source: Source, manifest: Manifest, name: str) -> dict[str, Any] | None:
    """From the weights' own folder, or else the one that was named. None if neither has it."""
    if source.location.handle is not None:
        return None
    store, named = source.store, source.location.path
    folders = [store.split(manifest.files[0].path)[0]]
    if all(file.path != named for file in manifest.files):
        folders.append(named)
    for folder in dict.fromkeys(folders):
        try:
            data = read_small(source, path := store.join(folder, name))
        except (FileNotFoundError, NotADirectoryError, PermissionError):  # S3 may say 403 for 404
            continue
        try:
            found = json.loads(data or b"")
        except (ValueError, RecursionError):
            found = None
        if not isinstance(found, dict):
            raise damaged(store.name(path), "it is not a JSON object of settings")
        return found
    return None

"""The JSON files beside a checkpoint that say what its tensors mean."""

import json
from typing import Any

from shardload._base.config import MIB
from shardload._base.errors import damaged
from shardload._read.restarts import read_confirmed
from shardload._storage.source import Source
from shardload._types.manifest import Manifest

_LARGEST = 64 * MIB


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
            file, _ = source.stat(store.join(folder, name), 1)
        except (FileNotFoundError, NotADirectoryError, PermissionError):  # S3 may say 403 for 404
            continue
        try:
            found = json.loads(read_confirmed(source, file)) if file.size <= _LARGEST else None
        except (ValueError, RecursionError):
            found = None
        if not isinstance(found, dict):
            raise damaged(file.name, "it is not a JSON object of settings")
        return found
    return None

"""`snapshot`: a checked local copy of a folder."""

import os
from pathlib import Path

from shardload._api.options import Checksum, StorageOptions, load_options
from shardload._base.config import Config
from shardload._read.progress import ProgressOption
from shardload._snapshot import headers, snapshots


def snapshot(
    uri: str | os.PathLike[str],
    *,
    weights: bool = True,
    storage_options: StorageOptions = None,
    checksum: Checksum = True,
    progress: ProgressOption = None,
    config: Config | None = None,
) -> Path:
    """Copy a folder and its subfolders into the cache, for any tool that wants a path.

    The copy appears whole or not at all. It is made once, however many processes ask, and is used
    again while it is intact and the store has the same versions. Do not write to it.

    Args:
        uri: A folder that can be listed, as a path or a URI.
        weights: With False, a stand-in that has only the header takes each weights file's place.
            shardload's calls follow it to the source, and any other reader of its tensors fails.
        storage_options: For the store, as in fsspec.
        checksum: Check the store's checksums and a torch file's own. "required" refuses, before
            reading, a file of tensors that nothing can verify, and rereads a copy that it reuses.
        progress: Whether to draw a bar, or a function of the bytes done and the total.
        config: Tuning and limits. With no `cache_dir`, the copy goes in the user's cache folder.
    """
    options = load_options(
        uri,
        storage_options=storage_options,
        byteorder=None,
        weights_only=True,
        config=config,
        checksum=checksum,
        progress=progress,
    )
    return snapshots.take(options, None if weights else headers.is_weights_file).path

"""`latest`: the newest complete step of a training run."""

import os
from typing import Any, cast

from shardload._api.options import StorageOptions, options_for_values
from shardload._base.config import Config
from shardload._distributed.process_groups import channel_for
from shardload._read.agreement import require_agreement
from shardload._runs import newest
from shardload._runs.step import Step
from shardload._storage import chained
from shardload._storage.location import Location
from shardload._storage.source import Source


def latest(
    folder: str | os.PathLike[str],
    *,
    group: Any = None,
    storage_options: StorageOptions = None,
    config: Config | None = None,
) -> str | None:
    """The path or URI of the newest complete step in a run's folder. Reads no tensor data.

    It knows the steps of `CheckpointManager`, Trainer, Accelerate, DeepSpeed, Lightning and Ray
    Train, and names like `step-100`. Each newer step that is unfinished or damaged is logged as a
    warning. Returns None if the run is new. Raises `CorruptCheckpointError` if no step is complete,
    and `UnsupportedFormatError` if the names of its checkpoints do not say which is the newest.

    Args:
        folder: The run's folder, as a path or a URI.
        group: The process group whose ranks all make this call, and get rank 0's answer. None is
            the default group, if any. With False this process looks alone.
        storage_options: Credentials and settings of the store, as fsspec takes them.
        config: Tuning and limits.
    """
    channel = channel_for(group)
    with channel.sharing_errors():
        if not isinstance(folder, str | os.PathLike) and not hasattr(folder, "storage_options"):
            raise TypeError(f"latest takes a folder's path or URI, not a {type(folder).__name__}")
        options = options_for_values(folder, storage_options=storage_options, config=config)
        require_agreement(channel, options, {})

        def find() -> Step | None:
            with Source(options.location, options.config) as source:
                return newest.find(source)

        step = channel.from_leader(find)
    if step is None:
        return None
    if hasattr(folder, "storage_options"):  # a universal_pathlib path, which carries its own
        return cast(Any, folder) / step.name
    if isinstance(folder, str) and "://" in folder:  # as it was spelled, or its options may not fit
        return chained.joined(folder, step.name)
    return Location.of(folder).child(step.name).uri

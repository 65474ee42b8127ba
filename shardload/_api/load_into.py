"""`load_into`: fills a model and its optimizer, on every rank of a process group."""

from collections.abc import Mapping
from typing import Any

import torch

from shardload._api.options import ByteOrder, StorageOptions, Uri, make_job
from shardload._base.config import Config
from shardload._distributed.channel import channel_for
from shardload._distributed.devices import Device
from shardload._engine.cache import TensorCache
from shardload._engine.job import Job
from shardload._engine.progress import ProgressOption
from shardload._model.restoration import Goal, Restored, restore
from shardload._planning.selection import Globs


def load_into(
    model: torch.nn.Module | Mapping[str, Any],
    uri: Uri | Any,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    key: str | None = None,
    optimizer_key: str | None = None,
    strict: bool = True,
    filename: str | None = None,
    group: Any = None,
    storage_options: StorageOptions = None,
    device: Device = "auto",
    include: Globs = None,
    exclude: Globs = None,
    strip_prefix: str = "",
    add_prefix: str = "",
    byteorder: ByteOrder = None,
    weights_only: bool = True,
    checksum: bool = True,
    cache: TensorCache | None = None,
    progress: ProgressOption = None,
    config: Config | None = None,
) -> Restored:
    """Fill a model, or a dict of tensors, and its optimizer in place, however they are sharded.

    `uri` may also be a `ray.train.Checkpoint`. `device` is where tensors on `meta` go. A mismatch
    changes nothing, but a failure during the read leaves the model partly overwritten.
    """
    channel = channel_for(group)

    def start() -> Job:
        if not isinstance(model, torch.nn.Module | Mapping):
            raise TypeError("load_into takes a module or a dict of tensors first, then the uri")
        if cache is not None and optimizer is not None:
            raise ValueError("training would change the cached tensors; drop cache= or optimizer=")
        return make_job(
            uri,
            filename=filename,
            storage_options=storage_options,
            byteorder=byteorder,
            weights_only=weights_only,
            config=config,
            include=include,
            exclude=exclude,
            strip_prefix=strip_prefix,
            add_prefix=add_prefix,
            checksum=checksum,
            cache=cache,
            progress=progress,
        )

    goal = Goal(model, optimizer, key, optimizer_key, strict, device)
    return restore(channel, channel.together(start), goal)

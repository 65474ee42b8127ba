"""`save`: any number of ranks write one ordinary file."""

import contextlib
from typing import Any

from shardload._api.options import StorageOptions, Uri
from shardload._base.config import Config
from shardload._distributed.devices import Device
from shardload._distributed.process_groups import is_alone
from shardload._model.layout import accelerator_of
from shardload._read.report import Report
from shardload._storage.location import Location
from shardload._write import saving
from shardload._write.contents import Contents
from shardload._write.torch_file import TorchFile


def save(
    obj: Any,
    uri: Uri,
    *,
    overwrite: bool = False,
    group: Any = None,
    storage_options: StorageOptions = None,
    config: Config | None = None,
) -> Report:
    """Write an object as one `torch.save` file, with its DTensors whole.

    Every rank of the group must make the call. When it returns, the file is whole and durable.
    Until then, and after a failure, which is raised on all ranks, the name holds what it held.

    Args:
        obj: What `torch.save` takes. Names that only some ranks have in their dicts are joined.
            Where ranks differ in anything but a DTensor's shards, the lowest rank's is saved, with
            a warning.
        uri: A path or a URI, the same on all ranks. Alone, also a binary file that is open.
        overwrite: Whether to replace a file of that name. Otherwise it is a `FileExistsError`.
        group: The process group whose ranks save together. None is the default group, if any.
            With False this process saves alone.
        storage_options: Credentials and settings of the store, as fsspec takes them.
        config: Tuning and limits.
    """
    return saving.save(
        lambda: job_of(obj, uri, overwrite, group, storage_options, config), group, device_of(obj)
    )


def device_of(obj: Any) -> Device:
    """It decides for a GPU group that is bound to no device."""
    with contextlib.suppress(RecursionError):  # a dict may hold itself
        return accelerator_of(obj) or "auto"
    return "auto"


def job_of(
    obj: Any,
    uri: Uri,
    overwrite: bool,
    group: Any,
    storage_options: StorageOptions,
    config: Config | None,
) -> saving.Job:
    if config is not None and not isinstance(config, Config):
        raise TypeError("config must be a shardload.Config; read a file with Config.from_file")
    location = Location.of(uri, storage_options)
    return saving.Job(location, config or Config(), overwrite, contents_of(obj, location, group))


def contents_of(obj: Any, location: Location, group: Any) -> Contents:
    return TorchFile(location.name, obj, is_alone=is_alone(group))

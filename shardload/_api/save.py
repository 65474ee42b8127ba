"""`save`: any number of ranks write one ordinary file."""

import contextlib
from typing import Any, Literal

from shardload._api.options import StorageOptions, Uri
from shardload._base.config import Config, config_of
from shardload._base.text import parse_size
from shardload._distributed.devices import Device
from shardload._distributed.process_groups import is_alone
from shardload._model.layout import accelerator_of
from shardload._read.report import Report
from shardload._storage.location import Location
from shardload._write import saving
from shardload._write.contents import Contents
from shardload._write.tensor_files import TensorFile, TensorFolder, shares_of
from shardload._write.torch_file import TorchFile

Format = Literal["torch", "safetensors"] | None


def save(
    obj: Any,
    uri: Uri,
    *,
    format: Format = None,
    max_shard_size: int | str | None = None,
    overwrite: bool = False,
    group: Any = None,
    storage_options: StorageOptions = None,
    config: Config | None = None,
) -> Report:
    """Write an object as one `torch.save` file or as safetensors, with its DTensors whole.

    Every rank of the group must make the call. When it returns, the file is whole and durable.
    Until then, and after a failure, which is raised on all ranks, the name holds what it held.

    Args:
        obj: What `torch.save` takes. Names that only some ranks have in their dicts are joined.
            Where ranks differ in anything but a DTensor's shards, the lowest rank's is saved, with
            a warning.
        uri: A path or a URI, the same on all ranks. Alone, also a binary file that is open.
        format: "torch" or "safetensors", which takes a flat dict of tensors. By default it is
            "safetensors" for a name that ends in `.safetensors`, and else "torch".
        max_shard_size: In bytes, or like "5GB". With `format="safetensors"`, it makes `uri` a
            folder of shards with a Hugging Face index. A larger tensor gets a shard of its own.
        overwrite: Whether to replace a file of that name. Otherwise it is a `FileExistsError`.
        group: The process group whose ranks save together. None is the default group, if any.
            With False this process saves alone.
        storage_options: Credentials and settings of the store, as fsspec takes them.
        config: Tuning and limits.
    """
    return saving.save(
        lambda: job_of(obj, uri, format, max_shard_size, overwrite, group, storage_options, config),
        group,
        device_of(obj),
    )


def device_of(obj: Any) -> Device:
    """It decides for a GPU group that is bound to no device."""
    with contextlib.suppress(RecursionError):  # a dict may hold itself
        return accelerator_of(obj) or "auto"
    return "auto"


def job_of(
    obj: Any,
    uri: Uri,
    format: Format,
    max_shard_size: int | str | None,
    overwrite: bool,
    group: Any,
    storage_options: StorageOptions,
    config: Config | None,
) -> saving.Job:
    config = config_of(config)
    location = Location.to_write(uri, storage_options)
    contents: Contents
    if _format_of(location, format, max_shard_size) == "torch":
        contents = TorchFile(location.name, obj, is_alone=is_alone(group))
    elif max_shard_size is None:
        contents = TensorFile(location.name, shares_of(location.name, obj))
    else:
        shares, most_bytes = shares_of(location.name, obj), parse_size(str(max_shard_size))
        contents = TensorFolder(location.name, shares, most_bytes, overwrite=overwrite)
    return saving.Job(location, config, overwrite, contents)


def _format_of(location: Location, format: Format, max_shard_size: int | str | None) -> str:
    if format not in (None, "torch", "safetensors"):
        raise ValueError(f"format must be 'torch' or 'safetensors', not {format!r}")
    has_suffix = (location.path or location.name).endswith(".safetensors")
    is_file = has_suffix or location.handle is not None
    if max_shard_size is not None and (is_file or format != "safetensors"):
        raise ValueError(
            f"{location.name}: max_shard_size writes a folder of safetensors shards. Give a "
            "folder's name and format='safetensors', or leave max_shard_size out."
        )
    return format or ("safetensors" if has_suffix else "torch")

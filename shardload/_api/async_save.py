"""`async_save`: `save`, from a copy, while training goes on."""

from concurrent.futures import Future
from typing import Any

from shardload._api.options import StorageOptions, Uri
from shardload._api.save import Format, device_of, job_of
from shardload._base.config import Config
from shardload._read.report import Report
from shardload._write import saving


def async_save(
    obj: Any,
    uri: Uri,
    *,
    format: Format = None,
    max_shard_size: int | str | None = None,
    overwrite: bool = False,
    group: Any = None,
    storage_options: StorageOptions = None,
    config: Config | None = None,
) -> Future[Report]:
    """Copy this rank's part of an object into host memory, and `save` it in the background.

    Once it returns, the object may change and the group may be used. The next save waits for this
    one, and so does the process's exit. A failure that nobody took from the future is raised by
    the next save, or else is printed at exit, and makes the exit status 1.

    Args:
        obj: What `save` takes. The memory of its copy is kept for the next call.
        uri: A path or a URI, the same on all ranks. Alone, also a binary file that is open.
        format: "torch" or "safetensors", which takes a flat dict of tensors. By default it is
            "safetensors" for a name that ends in `.safetensors`, and else "torch".
        max_shard_size: In bytes, or like "5GB". With `format="safetensors"`, it makes `uri` a
            folder of shards with a Hugging Face index. A larger tensor gets a shard of its own.
        overwrite: Whether to replace a file of that name. Otherwise the future fails with a
            `FileExistsError`.
        group: The process group whose ranks save together. None is the default group, if any.
            With False this process saves alone.
        storage_options: Credentials and settings of the store, as fsspec takes them.
        config: Tuning and limits.
    """
    return saving.save_in_background(
        lambda: job_of(obj, uri, format, max_shard_size, overwrite, group, storage_options, config),
        group,
        device_of(obj),
    )

"""`async_save`: `save`, from a copy, while training goes on."""

from concurrent.futures import Future
from typing import Any

from shardload._api.options import StorageOptions, Uri
from shardload._api.save import device_of, job_of
from shardload._base.config import Config
from shardload._read.report import Report
from shardload._write import saving


def async_save(
    obj: Any,
    uri: Uri,
    *,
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
        overwrite: Whether to replace a file of that name. Otherwise the future fails with a
            `FileExistsError`.
        group: The process group whose ranks save together. None is the default group, if any.
            With False this process saves alone.
        storage_options: Credentials and settings of the store, as fsspec takes them.
        config: Tuning and limits.
    """
    return saving.save_in_background(
        lambda: job_of(obj, uri, overwrite, group, storage_options, config), group, device_of(obj)
    )

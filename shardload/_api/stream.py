"""`stream`: tensors one by one, in bounded memory."""

import os
import weakref
from collections.abc import Callable
from typing import Any

import torch

from shardload._api.options import ByteOrder, Checksum, StorageOptions, Uri, load_options
from shardload._base.config import Config
from shardload._base.errors import WorldError
from shardload._distributed.channel import Channel
from shardload._distributed.devices import Device
from shardload._distributed.node import this_device
from shardload._distributed.process_groups import channel_for
from shardload._planning.selection import Globs, Selected
from shardload._read.checkpoint import Checkpoint
from shardload._read.options import LoadOptions
from shardload._read.progress import ProgressOption
from shardload._read.report import Report
from shardload._read.streaming import BatchStream, close_dropped


class TensorStream:
    """What `stream` returns: an iterator of (name, tensor), to be gone through once."""

    def __init__(
        self,
        options: LoadOptions,
        channel: Channel,
        device: torch.device,
        arrange: Callable[[Checkpoint], Selected] | None = None,
    ) -> None:
        self._name, self._pid = options.location.name, os.getpid()
        self._batches = BatchStream(device, arrange)
        self._tensors = self._batches.run(options, channel, vars(options.selection))
        weakref.finalize(self, close_dropped, self._tensors, self._pid)
        next(self._tensors)

    @property
    def report(self) -> Report:
        """The report of all ranks, once the loop has ended."""
        if self._batches.report is None:
            raise RuntimeError("a stream has a report only once it has been read to its end")
        return self._batches.report

    def close(self) -> None:
        """Stop the reads, and free their threads and memory."""
        if os.getpid() == self._pid:
            self._tensors.close()

    def __iter__(self) -> "TensorStream":
        return self

    def __next__(self) -> tuple[str, torch.Tensor]:
        if os.getpid() != self._pid:
            raise WorldError(
                f"{self._name}: this process was forked after the stream began, and has none of "
                "its threads. Call stream after the fork, as inside a DataLoader's worker."
            )
        return next(filter(None, self._tensors))

    def __enter__(self) -> "TensorStream":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def stream(
    uri: Uri,
    *,
    device: Device = "cpu",
    group: Any = None,
    storage_options: StorageOptions = None,
    include: Globs = None,
    exclude: Globs = None,
    strip_prefix: str = "",
    add_prefix: str = "",
    dtype: torch.dtype | None = None,
    dequantize: bool = False,
    byteorder: ByteOrder = None,
    weights_only: bool = True,
    checksum: Checksum = True,
    progress: ProgressOption = None,
    config: Config | None = None,
) -> TensorStream:
    """Yield (name, tensor) in the order that is fastest to read. The caller owns each tensor.

    A tensor with a checksum of its own is checked before it is yielded. A store's checksum is
    known only at an object's end: if the loop raises, discard what it has yielded.

    Reads run ahead of the loop, by at most `Config.stream_bytes` plus the largest tensor. Leaving
    the loop early stops them.

    Args:
        uri: A path, a URI or a seekable binary file.
        device: Where the tensors go. "auto" is this process's GPU if it has one.
        group: A process group, such as `torch.distributed.group.WORLD`. All its ranks make this
            call and get every tensor in the same order, and each byte is read once. With None or
            False, this process reads alone.
        storage_options: Settings for fsspec, such as credentials and an endpoint.
        include: Globs of the saved names to load. By default all.
        exclude: Globs of the saved names to leave out.
        strip_prefix: Taken off the front of each name, after filtering.
        add_prefix: Put in front of each name, after that.
        dtype: Cast floating tensors to this as they arrive.
        dequantize: Multiply FP8 codes by their scales, and leave the scales out. The values have
            `dtype`, or else the dtype in the model's config.json, or else float32.
        byteorder: "little" or "big", for a file that does not say.
        weights_only: Refuse a pickle that would run code, as torch does.
        checksum: Check the file's checksums, or else its store's. "required" also reads whatever
            more that takes, and refuses a load that nothing can verify.
        progress: True or False for a bar, or a function of (done_bytes, total_bytes). By default
            a bar in a terminal or notebook.
        config: Tuning and limits.
    """
    channel = channel_for(False if group is None else group, device)
    with channel.sharing_errors():
        options = load_options(
            uri,
            storage_options=storage_options,
            byteorder=byteorder,
            weights_only=weights_only,
            config=config,
            include=include,
            exclude=exclude,
            strip_prefix=strip_prefix,
            add_prefix=add_prefix,
            dtype=dtype,
            dequantize=dequantize,
            checksum=checksum,
            progress=progress,
        )
        place = this_device(options.location.name, device)
    return TensorStream(options, channel, place)

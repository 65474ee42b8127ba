"""`load`: `torch.load`, in parallel and verified."""

import pickle
from collections.abc import Callable
from typing import Any

import torch

from shardload._api.options import ByteOrder, Checksum, StorageOptions, Uri, load_options
from shardload._base.config import Config
from shardload._distributed import devices
from shardload._distributed.channel import Channel
from shardload._memory.allocator import tensor_over
from shardload._memory.cache import TensorCache
from shardload._model import text_keys
from shardload._planning.selection import Globs
from shardload._read.checkpoint import Checkpoint, run
from shardload._read.head_start import HeadStartSource
from shardload._read.progress import ProgressOption
from shardload._read.report import Report
from shardload._rebuild.builder import Builder


def load(
    uri: Uri | None = None,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = False,
    encoding: str = "utf-8",
    storage_options: StorageOptions = None,
    include: Globs = None,
    exclude: Globs = None,
    strip_prefix: str = "",
    add_prefix: str = "",
    dtype: torch.dtype | None = None,
    dequantize: bool = False,
    byteorder: ByteOrder = None,
    checksum: Checksum | None = None,
    cache: TensorCache | None = None,
    progress: ProgressOption = None,
    on_report: Callable[[Report], object] | None = None,
    config: Config | None = None,
    f: Uri | None = None,
    errors: str = "strict",
) -> Any:
    """Load a checkpoint into this process, as `torch.load` does.

    Args:
        uri: A path, a URI or a seekable binary file.
        map_location: As in torch: a device, a dict from saved to new devices, or a function of
            (storage, saved device). By default each tensor goes where it was saved from.
        pickle_module: Its `Unpickler.find_class` finds the classes that the file names.
        weights_only: Refuse a pickle that would run code. True unless there is a `pickle_module`.
        mmap: Map a local file privately in place of reading it.
        encoding: How the strings of a Python 2 pickle are decoded.
        storage_options: Settings for fsspec, such as credentials and an endpoint.
        include: Globs of the saved names to load. By default all.
        exclude: Globs of the saved names to leave out.
        strip_prefix: Taken off the front of each name, after filtering.
        add_prefix: Put in front of each name, after that.
        dtype: Cast floating tensors to this as they arrive.
        dequantize: Multiply FP8 codes by their scales, and leave the scales out. The values have
            `dtype`, or else the dtype in the model's config.json, or else float32.
        byteorder: "little" or "big", for a file that does not say.
        checksum: Check the file's checksums, or else its store's. "required" also reads whatever
            more that takes, and refuses a load that nothing can verify. True unless `mmap` is.
        cache: Share tensors with earlier loads that used the same cache.
        progress: True or False for a bar, or a function of (done_bytes, total_bytes). By default a
            bar in a terminal or notebook.
        on_report: Called with the load's `Report`.
        config: Tuning and limits.
        f: Torch's name for `uri`. Pass one of the two.
        errors: What happens to a string that `encoding` cannot decode, as in `bytes.decode`.
    """
    if (uri is None) == (f is None):
        raise TypeError("load takes one checkpoint: as its first argument, as uri= or as f=")
    if weights_only and pickle_module is not None:
        raise ValueError("pickle_module may run any code; pass weights_only=False with it")
    options = load_options(
        f if uri is None else uri,
        storage_options=storage_options,
        byteorder=byteorder,
        weights_only=pickle_module is None if weights_only is None else weights_only,
        config=config,
        include=include,
        exclude=exclude,
        strip_prefix=strip_prefix,
        add_prefix=add_prefix,
        dtype=dtype,
        dequantize=dequantize,
        checksum=not mmap if checksum is None else checksum,
        cache=cache,
        progress=progress,
        encoding=encoding,
        errors=errors,
    )
    if mmap and options.location.scheme != "file":
        raise ValueError(f"mmap=True needs the path of a local file, not {options.location.name}")
    stays_on_cpu = not mmap and (map_location is None or str(map_location) == "cpu")

    def head_start(source: HeadStartSource) -> None:
        source.expect_load(source.reserve if stays_on_cpu and options.keeps_all else None)

    def read(checkpoint: Checkpoint) -> tuple[Any, Report]:
        return read_whole(checkpoint, map_location, pickle_module, mmap=bool(mmap))

    loaded, report = run(options, Channel(), read, head_start=head_start)
    if on_report:
        on_report(report)
    return loaded


def read_whole(
    checkpoint: Checkpoint, map_location: Any, pickle_module: Any = None, *, mmap: bool = False
) -> tuple[Any, Report]:
    """The saved object, on every rank of the checkpoint's channel."""
    name, location = checkpoint.manifest.uri, checkpoint.options.location
    locate = devices.by_saved_location(name, "cpu" if callable(map_location) else map_location)
    # Looked up now: while it resumes, Lightning swaps in an unpickler that knows its old names.
    resolver = checkpoint.resolver(checkpoint.selected.root, (pickle_module or pickle).Unpickler)
    share, targets, report = checkpoint.load("replicate", locate, mmap=mmap)
    if callable(map_location):
        tags = (target.location for target in share.demand.targets)
        targets = [_moved(name, *pair, map_location) for pair in zip(targets, tags, strict=True)]
    loaded = Builder(resolver, share.slots, targets, map_location).build(checkpoint.selected.root)
    text_keys.restore_or_warn(checkpoint.manifest, loaded)
    if location.handle is not None:  # another checkpoint may follow
        location.handle.seek(location.origin + checkpoint.manifest.ends_at)
    return loaded, report


def _moved(name: str, target: torch.Tensor, tag: str, map_location: Any) -> torch.Tensor:
    """As in torch, a callable gets each storage on the CPU, and None means "as it was saved"."""
    storage = map_location(target.untyped_storage(), tag)
    if storage is None:
        return target.to(devices.by_saved_location(name, None)(tag))
    return tensor_over(storage.untyped(), target.dtype, tuple(target.shape))

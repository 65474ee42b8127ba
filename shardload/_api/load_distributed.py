"""`load_distributed`: one checkpoint onto many Ray workers."""

from functools import partial

import torch

from shardload._api.options import (
    ByteOrder,
    Checksum,
    StorageOptions,
    Uri,
    World,
    checked_world,
    load_options,
)
from shardload._base.config import Config
from shardload._distributed.channel import Channel
from shardload._distributed.devices import Device
from shardload._memory.cache import TensorCache
from shardload._planning.selection import Globs
from shardload._planning.splits import Split, check_split, share_of
from shardload._ray.checkpoint import DistributedCheckpoint
from shardload._read.checkpoint import Checkpoint, run
from shardload._read.head_start import HeadStartSource
from shardload._read.progress import ProgressOption


def load_distributed(
    uri: Uri,
    world: World,
    *,
    storage_options: StorageOptions = None,
    device: Device = "auto",
    split: Split = "records",
    include: Globs = None,
    exclude: Globs = None,
    strip_prefix: str = "",
    add_prefix: str = "",
    dtype: torch.dtype | None = None,
    dequantize: bool = False,
    byteorder: ByteOrder = None,
    weights_only: bool = True,
    checksum: Checksum = True,
    cache: TensorCache | None = None,
    progress: ProgressOption = None,
    config: Config | None = None,
) -> DistributedCheckpoint:
    """Load onto Ray actors, on the running Ray or else a local one. Close what it returns.

    Args:
        uri: A URI, or a path that every node can read.
        world: A number of new Ray actors, or a list of the caller's own.
        storage_options: Settings for fsspec, such as credentials and an endpoint.
        device: Where the tensors go. "auto" is each rank's own GPU if it has one, else the CPU.
        split: "records" deals whole tensors by size, "ordered" in runs of saved order, "rows" cuts
            each as FSDP2 does, and "replicate" gives every rank all of them.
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
        cache: Share tensors with earlier loads that used the same cache.
        progress: True or False for a bar, or a function of (done_bytes, total_bytes). By default a
            bar in a terminal or notebook.
        config: Tuning and limits.
    """
    from shardload._ray.world import RayWorld  # only now, since Ray is slow to import

    check_split(split)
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
        cache=cache,
        progress=progress,
    )
    ranks = RayWorld(options, checked_world(world), device)

    def head_start(source: HeadStartSource) -> None:
        source.expect_load(ranks.reserve if options.keeps_all else None, connects=False)

    def load(checkpoint: Checkpoint) -> DistributedCheckpoint:
        selected = checkpoint.selected
        resolver = checkpoint.resolver(selected.root).snapshot(checkpoint.manifest.globals)
        report = ranks.load(checkpoint, selected, partial(share_of, split=split), resolver)
        holders = range(1 if split == "replicate" else ranks.size)
        return DistributedCheckpoint(ranks, selected, holders, resolver, report)

    try:
        return run(options, Channel(), load, head_start=head_start)
    except BaseException:
        ranks.close()
        raise

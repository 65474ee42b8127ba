"""`load_shard`: every rank of a process group gets its share."""

from typing import Any

import torch

from shardload._api.options import ByteOrder, Checksum, StorageOptions, Uri, load_options
from shardload._base.config import Config
from shardload._distributed.devices import Device
from shardload._distributed.node import this_device
from shardload._distributed.process_groups import channel_for
from shardload._memory.cache import TensorCache
from shardload._planning.selection import Globs
from shardload._planning.splits import Split, check_split
from shardload._read.checkpoint import Checkpoint, run
from shardload._read.progress import ProgressOption
from shardload._read.shard import Shard
from shardload._rebuild.builder import Builder


def load_shard(
    uri: Uri,
    *,
    group: Any = None,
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
) -> Shard:
    """This rank's share of a checkpoint. Every rank of the group calls it.

    Args:
        uri: A path, a URI or a seekable binary file.
        group: A process group. By default the default one. With False, or if there is none, this
            process gets it all.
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
            bar in a terminal or notebook. Only rank 0 shows it.
        config: Tuning and limits.
    """
    channel = channel_for(group, device)
    with channel.sharing_errors():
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
        place = this_device(options.location.name, device)
    # Tensors can be dealt out only if all ranks see the same ones. Replicas may differ.
    filters = {"include": options.selection.include, "exclude": options.selection.exclude}
    same = {"split": split} | ({} if split == "replicate" else filters)
    return run(options, channel, lambda checkpoint: _load(checkpoint, split, place), same)


def _load(checkpoint: Checkpoint, split: Split, device: torch.device) -> Shard:
    # `extra` is built when it is first used, and the allow-list may have changed by then.
    resolver = checkpoint.resolver(checkpoint.selected.root).snapshot(checkpoint.manifest.globals)
    share, targets, report = checkpoint.load(split, lambda _: device)
    builder, extra = Builder(resolver, share.slots, targets, device), checkpoint.selected.extra()
    rank, size = checkpoint.channel.rank, checkpoint.channel.size
    return Shard(share, builder, extra, rank=rank, world_size=size, report=report)

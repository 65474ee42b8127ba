"""`load_shard`: every rank of a process group gets its share."""

from typing import Any

import torch

from shardload._api.options import ByteOrder, StorageOptions, Uri, make_job
from shardload._base.config import Config
from shardload._distributed.channel import channel_for
from shardload._distributed.devices import Device
from shardload._distributed.node import this_device
from shardload._engine import collective
from shardload._engine.allocation import Allocation
from shardload._engine.cache import TensorCache
from shardload._engine.job import Job
from shardload._engine.progress import ProgressOption
from shardload._engine.shard import Shard
from shardload._planning.selection import Globs, Selected
from shardload._planning.splits import Split, check_split, share_of
from shardload._rebuild.builder import Builder
from shardload._rebuild.resolver import Resolver
from shardload._types.work import Share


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
    byteorder: ByteOrder = None,
    weights_only: bool = True,
    checksum: bool = True,
    cache: TensorCache | None = None,
    progress: ProgressOption = None,
    config: Config | None = None,
) -> Shard:
    """This rank's share of a checkpoint. With no process group, all of it."""
    channel = channel_for(group)

    def start() -> Job:
        check_split(split)
        return make_job(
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
            checksum=checksum,
            cache=cache,
            progress=progress,
        )

    job = channel.together(start)
    manifest = collective.shared_manifest(channel, job)

    def prepare() -> tuple[Selected, Share, Allocation, torch.device]:
        selected, place = job.select(manifest), this_device(manifest.uri, device)
        share = share_of(selected, split, channel.size, channel.rank)
        places = [place] * len(share.demand.targets)
        allocation = Allocation(manifest.uri, share.demand, places, job.cache_use(manifest))
        return selected, share, allocation, place

    selected, share, allocation, place = channel.together(prepare)
    report = collective.fill(channel, job, manifest, allocation, selected.skipped, str(place))
    resolver = Resolver(manifest.uri, job.reading.weights_only)
    builder = Builder(resolver, share.slots, allocation.targets, place)
    return channel.together(
        lambda: Shard(
            share,
            builder,
            selected.extra(),
            rank=channel.rank,
            world_size=channel.size,
            report=report,
        )
    )

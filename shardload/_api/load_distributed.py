"""`load_distributed`: one checkpoint onto many Ray workers."""

import torch

from shardload._api.options import ByteOrder, StorageOptions, Uri, World, checked_world, make_job
from shardload._base.config import Config
from shardload._base.pausing import gc_paused
from shardload._distributed.devices import Device
from shardload._engine.cache import TensorCache
from shardload._engine.progress import ProgressOption
from shardload._planning.selection import Globs
from shardload._planning.splits import Split, check_split, shares_of
from shardload._ray.checkpoint import DistributedCheckpoint
from shardload._rebuild.resolver import Resolver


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
    byteorder: ByteOrder = None,
    weights_only: bool = True,
    checksum: bool = True,
    cache: TensorCache | None = None,
    progress: ProgressOption = None,
    config: Config | None = None,
) -> DistributedCheckpoint:
    """Load onto `world`: that many new Ray actors, or a list of the caller's own."""
    from shardload._ray.world import RayWorld  # only now, since Ray is slow to import

    check_split(split)
    job = make_job(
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
    ranks = RayWorld(job, checked_world(world), device)
    try:
        with gc_paused():
            selected = job.select(manifest := job.read_manifest())
            shares = shares_of(selected, split, ranks.size)
        resolver = Resolver(manifest.uri, job.reading.weights_only)
        report = ranks.load(selected, shares, resolver.for_workers(manifest.globals))
        return DistributedCheckpoint(ranks, selected, shares, resolver, report)
    except BaseException:
        ranks.close()
        raise

"""`load_shard` and `load_into`: every rank of a process group makes the same call."""

from collections.abc import Mapping
from typing import Any

import torch

from shardload._api.options import ByteOrder, StorageOptions, Uri, make_job
from shardload._base.config import Config
from shardload._execution.builder import Builder
from shardload._execution.cache import TensorCache
from shardload._execution.devices import Device
from shardload._execution.intake import Intake
from shardload._execution.resolver import Resolver
from shardload._planning.selection import Globs, Selected
from shardload._planning.splits import Split, check_split, share_of
from shardload._restore.restoration import Goal, Restored, restore
from shardload._types.work import Share
from shardload._worlds import collective
from shardload._worlds.job import Job
from shardload._worlds.progress import ProgressOption
from shardload._worlds.seat import this_device
from shardload._worlds.shard import Shard
from shardload._worlds.team import team_for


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
    team = team_for(group)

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

    job = team.together(start)
    manifest = collective.shared_manifest(team, job)

    def prepare() -> tuple[Selected, Share, Intake, torch.device]:
        selected, place = job.select(manifest), this_device(manifest.uri, device)
        share = share_of(selected, split, team.size, team.rank)
        places = [place] * len(share.demand.targets)
        intake = Intake(manifest.uri, share.demand, places, job.cache_use(manifest))
        return selected, share, intake, place

    selected, share, intake, place = team.together(prepare)
    report = collective.fill(team, job, manifest, intake, selected.skipped, str(place))
    resolver = Resolver(manifest.uri, job.reading.weights_only)
    builder = Builder(resolver, share.slots, intake.targets, place)
    return team.together(
        lambda: Shard(
            share, builder, selected.extra(), rank=team.rank, world_size=team.size, report=report
        )
    )


def load_into(
    model: torch.nn.Module | Mapping[str, Any],
    uri: Uri | Any,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    key: str | None = None,
    optimizer_key: str | None = None,
    strict: bool = True,
    filename: str | None = None,
    group: Any = None,
    storage_options: StorageOptions = None,
    device: Device = "auto",
    include: Globs = None,
    exclude: Globs = None,
    strip_prefix: str = "",
    add_prefix: str = "",
    byteorder: ByteOrder = None,
    weights_only: bool = True,
    checksum: bool = True,
    cache: TensorCache | None = None,
    progress: ProgressOption = None,
    config: Config | None = None,
) -> Restored:
    """Fill a model, or a dict of tensors, and its optimizer in place, however they are sharded.

    `uri` may also be a `ray.train.Checkpoint`. `device` is where tensors on `meta` go. A mismatch
    changes nothing, but a failure during the read leaves the model partly overwritten.
    """
    team = team_for(group)

    def start() -> Job:
        if not isinstance(model, torch.nn.Module | Mapping):
            raise TypeError("load_into takes a module or a dict of tensors first, then the uri")
        if cache is not None and optimizer is not None:
            raise ValueError("training would change the cached tensors; drop cache= or optimizer=")
        return make_job(
            uri,
            filename=filename,
            storage_options=storage_options,
            byteorder=byteorder,
            weights_only=weights_only,
            config=config,
            include=include,
            exclude=exclude,
            strip_prefix=strip_prefix,
            add_prefix=add_prefix,
            checksum=checksum,
            cache=cache,
            progress=progress,
        )

    goal = Goal(model, optimizer, key, optimizer_key, strict, device)
    return restore(team, team.together(start), goal)

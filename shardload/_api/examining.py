"""`inspect`, `plan` and `verify`: they keep no tensors."""

from contextlib import closing

import torch

from shardload._api.options import ByteOrder, StorageOptions, Uri, World, checked_world, make_job
from shardload._base.config import Config
from shardload._base.pausing import gc_paused
from shardload._execution.intake import Intake
from shardload._planning.checking import demands_to_verify
from shardload._planning.plan import Plan, make_plan
from shardload._planning.selection import Globs, Selection, records_under, select
from shardload._planning.splits import Split, check_split
from shardload._types.manifest import Manifest
from shardload._types.work import Share
from shardload._validation.report import Report
from shardload._worlds import collective
from shardload._worlds.progress import ProgressOption
from shardload._worlds.team import Team


def inspect(
    uri: Uri,
    *,
    storage_options: StorageOptions = None,
    byteorder: ByteOrder = None,
    weights_only: bool = True,
    config: Config | None = None,
) -> Manifest:
    """List a checkpoint's tensors. Reads no tensor data, and never runs the checkpoint's code."""
    job = make_job(
        uri,
        storage_options=storage_options,
        byteorder=byteorder,
        weights_only=weights_only,
        config=config,
    )
    return job.read_manifest()


def plan(
    manifest: Manifest,
    world: World,
    *,
    split: Split = "records",
    include: Globs = None,
    exclude: Globs = None,
    strip_prefix: str = "",
    add_prefix: str = "",
    dtype: torch.dtype | None = None,
    config: Config | None = None,
) -> Plan:
    """What each rank of `load_distributed` would read and hold. Touches no store and no Ray."""
    if not isinstance(manifest, Manifest):
        raise TypeError("plan takes a manifest; get one with shardload.inspect(uri)")
    check_split(split)
    ranks, config = checked_world(world), config or Config()
    selection = Selection.of(include, exclude, strip_prefix, add_prefix, dtype)
    with gc_paused():
        size = ranks if isinstance(ranks, int) else len(ranks)
        return make_plan(select(manifest, selection, config), split, size, config)


def verify(
    uri: Uri,
    world: World | None = None,
    *,
    storage_options: StorageOptions = None,
    include: Globs = None,
    exclude: Globs = None,
    byteorder: ByteOrder = None,
    weights_only: bool = True,
    progress: ProgressOption = None,
    config: Config | None = None,
) -> Report:
    """Read and check every record in bounded memory: here, or on a `world` of Ray actors.

    Raises CorruptCheckpointError, whose `tensors` names each damaged tensor.
    """
    job = make_job(
        uri,
        storage_options=storage_options,
        byteorder=byteorder,
        weights_only=weights_only,
        config=config,
        include=include,
        exclude=exclude,
        progress=progress,
    )
    if world is None:
        selected = job.select(manifest := job.read_manifest())
        [demand] = demands_to_verify(manifest.records, records_under(selected.tensors.values()), 1)
        intake = Intake(manifest.uri, demand, [], None)
        return collective.fill(Team(), job, manifest, intake, (), "cpu")
    from shardload._worlds.ray_world import RayWorld

    with closing(RayWorld(job, checked_world(world), "cpu")) as ranks:
        selected = job.select(manifest := job.read_manifest())
        wanted = records_under(selected.tensors.values())
        demands = demands_to_verify(manifest.records, wanted, ranks.size)
        return ranks.load(selected, [Share(demand=demand) for demand in demands], None)

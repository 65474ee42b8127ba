"""`verify`: reads and checks everything, and keeps nothing."""

from contextlib import closing

from shardload._api.options import ByteOrder, StorageOptions, Uri, World, checked_world, make_job
from shardload._base.config import Config
from shardload._distributed.channel import Channel
from shardload._engine import collective
from shardload._engine.allocation import Allocation
from shardload._engine.progress import ProgressOption
from shardload._engine.report import Report
from shardload._planning.checking import demands_to_verify
from shardload._planning.selection import Globs, records_under
from shardload._types.work import Share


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
        allocation = Allocation(manifest.uri, demand, [], None)
        return collective.fill(Channel(), job, manifest, allocation, (), "cpu")
    from shardload._ray.world import RayWorld

    with closing(RayWorld(job, checked_world(world), "cpu")) as ranks:
        selected = job.select(manifest := job.read_manifest())
        wanted = records_under(selected.tensors.values())
        demands = demands_to_verify(manifest.records, wanted, ranks.size)
        return ranks.load(selected, [Share(demand=demand) for demand in demands], None)

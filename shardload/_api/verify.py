"""`verify`: reads and checks everything, and keeps nothing."""

from contextlib import closing
from dataclasses import replace
from typing import Literal

from shardload._api.options import ByteOrder, StorageOptions, Uri, World, checked_world, make_job
from shardload._base.config import Config
from shardload._distributed.channel import Channel
from shardload._engine import collective
from shardload._engine.allocation import Allocation
from shardload._engine.job import Job
from shardload._engine.progress import ProgressOption
from shardload._engine.report import Report
from shardload._planning.checking import demands_to_verify, share_to_verify
from shardload._planning.selection import Globs, records_under


def verify(
    uri: Uri,
    world: World | None = None,
    *,
    storage_options: StorageOptions = None,
    include: Globs = None,
    exclude: Globs = None,
    byteorder: ByteOrder = None,
    weights_only: bool = True,
    checksum: Literal[True, "required"] = True,
    progress: ProgressOption = None,
    config: Config | None = None,
) -> Report:
    """Read and check every record in bounded memory: here, or on a `world` of Ray actors.

    Where a file has no checksums it uses its store's, even a SHA that takes a pass in order.
    In a folder it checks every checkpoint file, and the report's `unchecked` lists what it skipped.
    Raises CorruptCheckpointError, whose `tensors` names each damaged tensor. Those that a load of
    the folder would not give are named "FILE:NAME".

    Args:
        uri: A file or a folder, as a path or a URI; or a seekable binary file.
        world: How many Ray actors to start, or a list of your own. None reads in this process.
        storage_options: For the store, as in fsspec.
        include: Globs of the tensors to check. With a filter, a folder's other files are skipped.
        exclude: Globs of the tensors to leave out.
        byteorder: That of a file with no mark.
        weights_only: Whether to refuse classes that a load would refuse. No code runs either way.
        checksum: "required" refuses, before reading, an object that nothing can verify.
        progress: Whether to draw a bar, or a function of the bytes done and the total.
        config: Tuning and limits.
    """
    job = make_job(
        uri,
        storage_options=storage_options,
        byteorder=byteorder,
        weights_only=weights_only,
        config=config,
        include=include,
        exclude=exclude,
        checksum=checksum or True,
        progress=progress,
    )
    is_filtered = job.selection.include is not None or job.selection.exclude
    reading = replace(job.reading, folder="main, naming the rest" if is_filtered else "all")
    job = replace(job, reading=replace(reading, thorough=True))
    if world is None:
        return job.run(_verify_here)
    from shardload._ray.world import RayWorld

    def verify_on_ranks(job: Job) -> Report:
        selected = replace(job.select(job.read_manifest()), skipped=frozenset())
        return ranks.load(job, selected, share_to_verify, None)

    with closing(RayWorld(job, checked_world(world), "cpu")) as ranks:
        return job.run(verify_on_ranks)


def _verify_here(job: Job) -> Report:
    if job.source:
        job.source.expect_load()
    selected = job.select(manifest := job.read_manifest())
    [demand] = demands_to_verify(manifest.records, records_under(selected.tensors.values()), 1)
    allocation = Allocation(manifest.uri, demand, [], None)
    return collective.fill(Channel(), job, manifest, allocation, (), "cpu")

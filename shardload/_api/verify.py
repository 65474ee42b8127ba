"""`verify`: reads and checks everything, and keeps nothing."""

from contextlib import closing
from dataclasses import replace
from typing import Literal

from shardload._api.options import (
    ByteOrder,
    StorageOptions,
    Uri,
    World,
    checked_world,
    load_options,
)
from shardload._base.config import Config
from shardload._distributed.channel import Channel
from shardload._planning.checking import share_to_verify
from shardload._planning.selection import Globs, records_under
from shardload._read.checkpoint import Checkpoint, run
from shardload._read.progress import ProgressOption
from shardload._read.report import Report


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
        config: Tuning and limits. Its disk cache is not used.
    """
    options = load_options(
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
    is_filtered = options.selection.is_filtered
    reading = replace(options.reading, folder="main, naming the rest" if is_filtered else "all")
    uncached = replace(options.config, cache_dir=None)  # the question is about the source
    options = replace(options, reading=replace(reading, thorough=True), config=uncached)
    if world is None:
        return run(options, Channel(), _verify_here)
    from shardload._ray.world import RayWorld

    def verify_on_ranks(checkpoint: Checkpoint) -> Report:
        checkpoint.require_allowed(checkpoint.selected.root)
        selected = replace(checkpoint.selected, skipped=frozenset())
        return ranks.load(checkpoint, selected, share_to_verify, None)

    with closing(RayWorld(options, checked_world(world), "cpu")) as ranks:
        return run(options, Channel(), verify_on_ranks, head_start=None)


def _verify_here(checkpoint: Checkpoint) -> Report:
    checkpoint.require_allowed(checkpoint.selected.root)
    return checkpoint.verify(records_under(checkpoint.selected.tensors.values()))

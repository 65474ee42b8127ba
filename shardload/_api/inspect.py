"""`inspect` and `plan`: they read no tensor data."""

import torch

from shardload._api.options import (
    ByteOrder,
    StorageOptions,
    Uri,
    World,
    checked_world,
    load_options,
)
from shardload._base.config import Config
from shardload._base.pausing import gc_paused
from shardload._distributed.channel import Channel
from shardload._planning.plan import Plan, make_plan
from shardload._planning.selection import Globs, Selection, select
from shardload._planning.splits import Split, check_split
from shardload._read.checkpoint import Checkpoint, run
from shardload._types.manifest import Manifest


def inspect(
    uri: Uri,
    *,
    storage_options: StorageOptions = None,
    byteorder: ByteOrder = None,
    weights_only: bool = True,
    config: Config | None = None,
) -> Manifest:
    """List a checkpoint's tensors. Reads no tensor data, and never runs the checkpoint's code.

    Args:
        uri: A path, a URI or a seekable binary file.
        storage_options: Settings for fsspec, such as credentials and an endpoint.
        byteorder: "little" or "big", for a file that does not say.
        weights_only: With False, a file that names other classes opens too. None is called.
        config: Tuning and limits.
    """
    options = load_options(
        uri,
        storage_options=storage_options,
        byteorder=byteorder,
        weights_only=weights_only,
        config=config,
    )
    return run(options, Channel(), _allowed_manifest, head_start=None)


def _allowed_manifest(checkpoint: Checkpoint) -> Manifest:
    checkpoint.require_allowed(checkpoint.manifest.root)
    return checkpoint.manifest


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
    """What each rank of `load_distributed` would read and hold. Touches no store and no Ray.

    Args:
        manifest: From `inspect`.
        world: A number of ranks, or a list of actors, of which only the length counts.
        split: "records" deals whole tensors by size, "ordered" in runs of saved order, "rows" cuts
            each as FSDP2 does, and "replicate" gives every rank all of them.
        include: Globs of the saved names to load. By default all.
        exclude: Globs of the saved names to leave out.
        strip_prefix: Taken off the front of each name, after filtering.
        add_prefix: Put in front of each name, after that.
        dtype: The dtype that floating tensors would be cast to.
        config: Tuning and limits.
    """
    if not isinstance(manifest, Manifest):
        raise TypeError("plan takes a manifest; get one with shardload.inspect(uri)")
    check_split(split)
    ranks, config = checked_world(world), config or Config()
    selection = Selection.of(include, exclude, strip_prefix, add_prefix, dtype)
    with gc_paused():
        size = ranks if isinstance(ranks, int) else len(ranks)
        return make_plan(select(manifest, selection, config), split, size, config)

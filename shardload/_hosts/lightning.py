"""Saves and removes a checkpoint in one process, wherever and whatever Lightning itself can."""

import io
import warnings
from collections.abc import Callable
from dataclasses import replace

import torch

from shardload._base.config import Config
from shardload._base.errors import MismatchError, ShardloadError
from shardload._storage import whole_files
from shardload._storage.location import Location
from shardload._write import saving
from shardload._write.torch_file import TorchFile


def save(checkpoint: object, location: Location, config: Config) -> None:
    # With save_last="link", the target of last.ckpt is one of the best checkpoints.
    with whole_files.sparing_link_target(location) as place:
        _change(place, lambda at: _save(checkpoint, at, config))


def remove(location: Location, config: Config) -> None:
    _change(location, lambda at: whole_files.remove(at, config))


def _save(checkpoint: object, location: Location, config: Config) -> None:
    if whole_files.has_sink(location) and (contents := _contents(checkpoint, location)):
        saving.save(lambda: saving.Job(location, config, True, contents), False)
    else:
        torch.save(checkpoint, buffer := io.BytesIO())
        whole_files.write(location, buffer.getbuffer(), config)


def _contents(checkpoint: object, location: Location) -> TorchFile | None:
    """None unless the file would be `torch.save`'s, which keeps a DTensor as this rank's shard."""
    try:
        contents = TorchFile(location.name, checkpoint, is_alone=True)
    except (MismatchError, RuntimeError):
        return None
    shares = contents.shares.values()
    devices = {block.device.type for share in shares for _, block in share.blocks}
    return None if any(share.mesh for share in shares) or devices - {"cpu", "cuda"} else contents


def _change(location: Location, action: Callable[[Location], None]) -> None:
    """The options may be for loads alone, as `anon=True` is. Lightning uses the environment's."""
    try:
        action(location)
    except (PermissionError, ShardloadError) as error:
        # Without the options, the name must still mean the same store, and the same encryption.
        kept = {k: v for k, v in location.options.items() if k == "s3_additional_kwargs"}
        bare = replace(location, options=kept)
        if bare == location or location.is_parsed_by_fsspec or bare.realm != location.realm:
            raise
        try:
            action(bare)
        except (PermissionError, ShardloadError):
            raise error from None
        warnings.warn(
            f"The plugin's storage_options cannot write to {location.name.rpartition('/')[0]} "
            f"({type(error).__name__}), so the environment's credentials were used.",
            stacklevel=1,
        )
    finally:
        whole_files.forget_listings(location)

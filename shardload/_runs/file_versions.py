"""Tells two files that have had one step's name apart."""

from typing import NamedTuple

from shardload._base.config import KIB
from shardload._runs import step_names
from shardload._storage.source import Source
from shardload._types.manifest import File

_HEAD_BYTES = 4 * KIB  # the id of a step's job is in them


class Version(NamedTuple):
    step: int
    size: int
    of_store: str
    finer: object


def look_up(source: Source, step: int) -> tuple[File, Version]:
    """As it is now in the folder of `source`."""
    file, _ = source.stat(source.store.join(source.location.path, step_names.own_name(step)), 1)
    finer: object = None
    if local := file.local_version:
        _, ctime = local.stamp  # not the inode, which FUSE may change at any time
        finer = ctime, local.sample
    elif not file.version:
        finer = bytes(source.read(file, 0, min(file.size, _HEAD_BYTES)))
    return file, Version(step, file.size, file.version, finer)

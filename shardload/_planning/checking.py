"""What each rank reads when a checkpoint is only verified, and whether it can be."""

from collections.abc import Collection, Sequence

import torch

from shardload._base.errors import MismatchError
from shardload._planning.selection import Selected, records_under
from shardload._types.manifest import Record
from shardload._types.work import GRAIN, NOWHERE, Demand, ReadItem, Share


def demands_to_verify(
    records: Sequence[Record], wanted: Collection[int], world_size: int
) -> list[Demand]:
    """Each rank checks one run of the records, all runs of about the same size."""
    demands = [Demand() for _ in range(world_size)]
    quota = sum(records[index].nbytes for index in wanted) // world_size + GRAIN
    done = 0
    for index in sorted(wanted, key=lambda i: (records[i].file, records[i].offset)):
        record, at = records[index], 0
        while at < record.nbytes:
            rank = min(world_size - 1, done // quota)
            stop = -(-(at + max(1, (rank + 1) * quota - done)) // GRAIN) * GRAIN
            stop = record.nbytes if record.deflated_bytes is not None else min(stop, record.nbytes)
            demands[rank].items.append(ReadItem(index, at, stop, NOWHERE, torch.uint8))
            done, at = done + stop - at, stop
    return demands


def share_to_verify(selected: Selected, world_size: int, rank: int) -> Share:
    """Pass a `selected` that skips nothing, since every record is to be read whole."""
    wanted = records_under(selected.tensors.values())
    return Share(demand=demands_to_verify(selected.manifest.records, wanted, world_size)[rank])


def require_checksums(selected: Selected) -> None:
    """Refuse a load that needs an object for which neither its format nor its store has one."""
    manifest = selected.manifest
    records = (manifest.records[index] for index in records_under(selected.tensors.values()))
    for file in sorted({r.file for r in records if not r.has_crc and r.nbytes}):
        if isinstance(why := manifest.object_checks[file], str):
            raise MismatchError(
                f"{manifest.files[file].name} cannot be verified: the file has no checksum, and "
                f"{why}. Upload it to S3 or GCS with a CRC, or drop checksum='required'."
            )

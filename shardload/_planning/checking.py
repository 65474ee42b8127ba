"""What each rank reads when a checkpoint is only verified."""

from collections.abc import Collection, Sequence

import torch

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

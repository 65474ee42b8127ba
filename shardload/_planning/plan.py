"""A dry run: what each rank would read and hold."""

import math
from dataclasses import dataclass

from shardload._base.config import Config
from shardload._base.text import format_size
from shardload._planning.schedule import Schedule
from shardload._planning.selection import Selected
from shardload._planning.splits import Split, shares_of
from shardload._types.work import NodeInfo, Share

# A dry run has no cluster to ask, so each rank is taken to have a node's share of cores.
_CORES_PER_RANK = 8


@dataclass(frozen=True, repr=False)
class Plan:
    """By rank: the tensor bytes read, the requests made, the bytes held and the tensors' names."""

    split: str
    bytes_per_rank: list[int]
    requests_per_rank: list[int]
    memory_per_rank: list[int]
    names_per_rank: list[list[str]]

    @property
    def world_size(self) -> int:
        return len(self.bytes_per_rank)

    def __repr__(self) -> str:
        most = format_size(max(self.bytes_per_rank))
        return f"Plan({self.world_size} ranks, split={self.split!r}, at most {most} each)"


def make_plan(selected: Selected, split: Split, world_size: int, config: Config) -> Plan:
    # Replicas all do the same, so one stands for the rest.
    copies = world_size if split == "replicate" else 1
    shares = shares_of(selected, split, world_size // copies)
    nodes = [NodeInfo(str(rank), _CORES_PER_RANK) for rank in range(len(shares))]
    demands = [share.demand for share in shares]
    schedule = Schedule(
        selected.manifest, demands, selected.skipped, nodes, config, exchanges=False
    )
    nbytes = [0] * len(shares)
    for chunk in schedule.chunks:
        nbytes[chunk.rank] += chunk.stop - chunk.start
    return Plan(
        split,
        nbytes * copies,
        [len(part.reads) for part in schedule.parts(schedule.chunks)] * copies,
        [_memory(share) for share in shares] * copies,
        [[info.name for info in share.tensors] for share in shares] * copies,
    )


def smallest_world(selected: Selected, split: Split, memory: int, most: int) -> int | None:
    """The fewest ranks, up to `most`, of which none holds more than `memory` bytes."""

    def fits(world_size: int) -> bool:
        return max(map(_memory, shares_of(selected, split, world_size))) <= memory

    if split == "replicate":
        return 1 if fits(1) else None
    low = high = max(1, math.ceil(_memory(shares_of(selected, split, 1)[0]) / max(1, memory) / 2))
    while high > most or not fits(high):
        if high >= most:
            return None
        low, high = high + 1, min(most, 2 * high)
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if fits(middle) else (middle + 1, high)
    return high


def _memory(share: Share) -> int:
    return sum(target.nbytes for target in share.demand.targets)

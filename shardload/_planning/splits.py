"""The four ways to divide a checkpoint's tensors among ranks."""

import heapq
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Literal

from shardload._base.config import MIB
from shardload._base.pausing import gc_paused
from shardload._planning.blocks import Blocks, box_slot
from shardload._planning.selection import Selected
from shardload._types.geometry import Box, chunk_range
from shardload._types.manifest import TensorInfo
from shardload._types.tree import Dense, View, pieces_of
from shardload._types.work import Share, Slot

Split = Literal["records", "ordered", "rows", "replicate"]

# Past this, a longer run of small neighbours saves no time.
_LONGEST_RUN = 8 * MIB


@dataclass(slots=True, eq=False)
class _Bundle:
    """Tensors that share memory, and so stay on one rank."""

    place: tuple[int, int]  # file and offset
    nbytes: int = 0
    members: list[int] = field(default_factory=list)
    merged_into: "_Bundle | None" = None


def check_split(split: str) -> None:
    if split not in _SPLITS:
        raise ValueError(f"split must be one of {', '.join(map(repr, _SPLITS))}, not {split!r}")


@gc_paused()
def shares_of(selected: Selected, split: Split, world_size: int) -> list[Share]:
    return _SPLITS[split](selected, list(selected.tensors.values()), world_size)


@gc_paused()
def share_of(selected: Selected, split: Split, world_size: int, rank: int) -> Share:
    """One of `shares_of`. Every rank holds rows of every tensor, so the others' are not made."""
    if split == "rows":
        return _rows(selected, list(selected.tensors.values()), world_size, only=rank)[0]
    return shares_of(selected, split, world_size)[rank]


def _replicate(selected: Selected, tensors: list[TensorInfo], world_size: int) -> list[Share]:
    return [Blocks(selected, tensors, math.inf).mirror(tensors, Share())] * world_size


def _records(selected: Selected, tensors: list[TensorInfo], world_size: int) -> list[Share]:
    return _whole_tensors(selected, tensors, world_size, _balanced)


def _ordered(selected: Selected, tensors: list[TensorInfo], world_size: int) -> list[Share]:
    return _whole_tensors(selected, tensors, world_size, _in_runs)


def _rows(
    selected: Selected, tensors: list[TensorInfo], world_size: int, only: int | None = None
) -> list[Share]:
    inside_others = {part for info in tensors if info.kind != "dense" for part in info.parts}
    cut = [t for t in tensors if t.kind == "dense" and t.parts[0] not in inside_others]
    whole = [t for t in tensors if t.kind != "dense" or t.parts[0] in inside_others]
    dealt = _whole_tensors(selected, whole, world_size, _balanced)
    shares = dict(enumerate(dealt)) if only is None else {only: dealt[only]}
    blocks = Blocks(selected, (), math.inf)
    ties: dict[Hashable, list[Slot]] = {}
    for info in cut:
        [part] = info.parts
        dtype = selected.dtype if selected.dtype and blocks.cast_parts(info) else part.dtype
        if (slots := ties.get(_identity(part))) is None:
            slots = ties[_identity(part)] = [
                box_slot(share, part, _rows_of(part, world_size, rank), dtype)
                for rank, share in shares.items()
            ]
        for share, slot in zip(shares.values(), slots, strict=True):
            share.tensors.append(info)
            share.slots[part] = slot
    return list(shares.values())


def _rows_of(dense: Dense, world_size: int, rank: int) -> Box:
    if not dense.shape:
        return Box((), ())
    rows, *others = dense.shape
    mine = chunk_range(rows, world_size, rank)
    return Box((mine.start, *(0 for _ in others)), (len(mine), *others))


def _identity(dense: Dense) -> Hashable:
    if isinstance(dense, View):
        return dense.record, dense.dtype, dense.region, frozenset(dense.bits or ())
    return dense


def _whole_tensors(
    selected: Selected,
    tensors: list[TensorInfo],
    world_size: int,
    deal: Callable[[list[_Bundle], int], list[list[_Bundle]]],
) -> list[Share]:
    if world_size == 1:
        return _replicate(selected, tensors, 1)
    # A record that would upset the balance is divided between its views.
    blocks = Blocks(selected, tensors, selected.manifest.nbytes / world_size / 8)
    hands = deal(_bundles(selected, blocks, tensors), world_size)
    return [
        blocks.mirror((tensors[i] for i in sorted(i for b in hand for i in b.members)), Share())
        for hand in hands
    ]


def _bundles(selected: Selected, blocks: Blocks, tensors: list[TensorInfo]) -> list[_Bundle]:
    """In the order in which their first tensors were saved."""
    records, bundles = selected.manifest.records, []
    holders: dict[Hashable, _Bundle] = {}
    for index, info in enumerate(tensors):
        bundle = _Bundle((0, 0), 0, [index])
        bundles.append(bundle)
        for part in info.parts:
            for piece in (part,) if isinstance(part, View) else (p.view for p in pieces_of(part)):
                block = blocks.of(piece)
                if (holder := holders.get(block)) is None:
                    holders[block], record = bundle, records[block.record]
                    bundle.place = record.file, record.offset + block.start
                    bundle.nbytes += block.stop - block.start
                    continue
                while holder.merged_into is not None:
                    holder = holder.merged_into
                if holder is not bundle:
                    early, late = sorted((holder, bundle), key=lambda b: b.members[0])
                    early.members += late.members
                    early.nbytes += late.nbytes
                    late.merged_into = bundle = early
                holders[block] = bundle
    return [bundle for bundle in bundles if bundle.merged_into is None]


def _balanced(bundles: list[_Bundle], world_size: int) -> list[list[_Bundle]]:
    """Largest first, each to the lightest rank. Small neighbours go together, in one request."""
    longest = min(_LONGEST_RUN, sum(bundle.nbytes for bundle in bundles) / world_size / 16)
    runs: list[list[_Bundle]] = []
    sizes: list[int] = []
    for bundle in sorted(bundles, key=lambda b: b.place):
        if not runs or sizes[-1] + bundle.nbytes > longest:
            runs.append([])
            sizes.append(0)
        runs[-1].append(bundle)
        sizes[-1] += bundle.nbytes
    hands: list[list[_Bundle]] = [[] for _ in range(world_size)]
    loads = [(0, rank) for rank in range(world_size)]
    for index in sorted(range(len(runs)), key=lambda i: -sizes[i]):
        load, rank = loads[0]
        hands[rank] += runs[index]
        heapq.heapreplace(loads, (load + sizes[index], rank))
    return hands


def _in_runs(bundles: list[_Bundle], world_size: int) -> list[list[_Bundle]]:
    """Consecutive runs, the heaviest as light as can be."""

    def cut(capacity: int) -> list[list[_Bundle]]:
        hands: list[list[_Bundle]] = [[]]
        load = 0
        for index, bundle in enumerate(bundles):
            one_each = len(bundles) - index <= world_size - len(hands)
            if hands[-1] and (load + bundle.nbytes > capacity or one_each):
                hands.append([])
                load = 0
            hands[-1].append(bundle)
            load += bundle.nbytes
        return hands

    total, heaviest = sum(b.nbytes for b in bundles), max((b.nbytes for b in bundles), default=0)
    low, high = max(heaviest, total // world_size), total // world_size + heaviest + 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if len(cut(middle)) <= world_size else (middle + 1, high)
    hands = cut(low)
    return hands + [[] for _ in range(world_size - len(hands))]


_SPLITS: dict[str, Callable[[Selected, list[TensorInfo], int], list[Share]]] = {
    "records": _records,
    "ordered": _ordered,
    "rows": _rows,
    "replicate": _replicate,
}

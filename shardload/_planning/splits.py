"""The four ways to divide a checkpoint's tensors among ranks."""

import heapq
import math
from collections.abc import Hashable
from typing import Literal, get_args

import torch

from shardload._base.config import MIB
from shardload._base.pausing import gc_paused
from shardload._planning.blocks import Block, Blocks, box_slot, span_of
from shardload._planning.bundles import Bundle, bundles_of, in_file_order, members_of, runs_of
from shardload._planning.selection import Selected
from shardload._types.geometry import Box, chunk_range
from shardload._types.manifest import TensorInfo
from shardload._types.tree import Dense, View
from shardload._types.work import Share

Split = Literal["records", "ordered", "rows", "replicate"]

# Past this, a longer run of small neighbours saves no time.
_LONGEST_RUN = 8 * MIB


def check_split(split: str) -> None:
    if split not in (known := get_args(Split)):
        raise ValueError(f"split must be one of {', '.join(map(repr, known))}, not {split!r}")


@gc_paused()
def share_of(selected: Selected, world_size: int, rank: int, split: Split = "records") -> Share:
    return Assignment(selected, split, world_size).share(rank)


class Assignment:
    """Who holds what. Its size grows with the tensors, and not with the ranks."""

    def __init__(self, selected: Selected, split: Split, world_size: int) -> None:
        self.world_size = world_size
        whole = list(selected.tensors.values())
        # Cut into rows: the dtype that each distinct tensor gets, and all its names.
        self.cut: dict[Hashable, tuple[torch.dtype, list[TensorInfo]]] = {}
        self._in_rows: list[TensorInfo] = []
        if split == "rows":
            inside = {part for info in whole if info.kind != "dense" for part in info.parts}
            self._in_rows = [t for t in whole if t.kind == "dense" and t.parts[0] not in inside]
            whole = [t for t in whole if t.kind != "dense" or t.parts[0] in inside]
        is_divided = world_size > 1 and split != "replicate"
        # A record that would upset the balance is divided between its views.
        largest = selected.manifest.nbytes / world_size / 8 if is_divided else math.inf
        self._blocks = Blocks(selected, whole, largest)
        for info in self._in_rows:
            [part] = info.parts
            dtype = self._blocks.dtype_of(info, part)
            self.cut.setdefault((_identity(part), dtype), (dtype, []))[1].append(info)
        self.is_same_for_all = not is_divided  # but for their rows
        self._by_rank = [whole] * world_size
        if is_divided:
            bundles = bundles_of(selected.manifest.records, whole, self._block_of)
            hands = (_in_runs if split == "ordered" else _balanced)(bundles, world_size)
            self._by_rank = [members_of(hand, whole) for hand in hands]

    def _block_of(self, part: Dense, view: View) -> Block:
        """A tensor that is stored in pieces gets memory of its own, whatever shares its records."""
        return self._blocks.of(view) if part is view else Block(view.record, *span_of(view))

    def whole_tensors(self, rank: int) -> Share:
        return self._blocks.mirror(self._by_rank[rank], Share())

    def names(self, rank: int) -> list[str]:
        return [info.name for info in (*self._by_rank[rank], *self._in_rows)]

    def share(self, rank: int) -> Share:
        share = self.whole_tensors(rank)
        share.tensors += self._in_rows
        for dtype, infos in self.cut.values():
            [part] = infos[0].parts
            slot = box_slot(share, part, _rows_of(part, self.world_size, rank), dtype)
            share.slots.update((info.parts[0], slot) for info in infos)
        return share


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


def _balanced(bundles: list[Bundle], world_size: int) -> list[list[Bundle]]:
    """Largest first, each to the lightest rank. Small neighbours go together, in one request."""
    longest = min(_LONGEST_RUN, sum(bundle.nbytes for bundle in bundles) / world_size / 16)
    runs = runs_of(in_file_order(bundles), longest)
    sizes = [sum(bundle.nbytes for bundle in run) for run in runs]
    hands: list[list[Bundle]] = [[] for _ in range(world_size)]
    loads = [(0, rank) for rank in range(world_size)]
    for index in sorted(range(len(runs)), key=lambda i: -sizes[i]):
        load, rank = loads[0]
        hands[rank] += runs[index]
        heapq.heapreplace(loads, (load + sizes[index], rank))
    return hands


def _in_runs(bundles: list[Bundle], world_size: int) -> list[list[Bundle]]:
    """Consecutive runs, the heaviest as light as can be."""

    def cut(capacity: int) -> list[list[Bundle]]:
        hands: list[list[Bundle]] = [[]]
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

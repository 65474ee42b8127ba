"""Cuts a checkpoint into batches that a stream can read, check and hand over one by one."""

import math
from dataclasses import replace
from typing import NamedTuple

from shardload._base.pausing import gc_paused
from shardload._planning.blocks import Blocks
from shardload._planning.bundles import Bundle, bundles_of, in_file_order, members_of, runs_of
from shardload._planning.selection import Selected, records_under
from shardload._types.manifest import TensorInfo
from shardload._types.work import Share

# Several batches fit the budget, so that reads go on while one is being handed over.
_BATCHES_PER_BUDGET = 8
# The first is smaller, since the consumer has nothing to do until it has passed.
_FIRST_BATCHES_PER_BUDGET = 32


class Batches(NamedTuple):
    shares: list[Share]
    # Records that hold too many tensors to be read at once. Each batch reads only its part.
    divided: frozenset[int]


@gc_paused()
def batches_of(selected: Selected, budget: int, *, in_order: bool) -> Batches:
    """A record has one CRC, so the tensors on it go in one batch unless they exceed the budget.

    With `in_order`, batches follow the order of `selected.tensors`, and not that of the file.
    """
    records, tensors = selected.manifest.records, list(selected.tensors.values())
    blocks, bundles = _bundle(selected, tensors)
    oversized = [b for b in bundles if b.nbytes > budget and _can_shrink(b, tensors)]
    divided = frozenset(
        index
        for index in records_under(members_of(oversized, tensors))
        if records[index].deflated_bytes is None and not records[index].is_predicted
    )
    if divided:
        blocks, bundles = _bundle(replace(selected, skipped=selected.skipped | divided), tensors)
    runs = runs_of(bundles if in_order else in_file_order(bundles), budget / _BATCHES_PER_BUDGET)
    runs = runs if in_order else _spread(runs, budget / 2)
    if runs and len(head := runs_of(runs[0], budget / _FIRST_BATCHES_PER_BUDGET)[0]) < len(runs[0]):
        runs[:1] = head, runs[0][len(head) :]
    return Batches([blocks.mirror(members_of(run, tensors), Share()) for run in runs], divided)


def _bundle(selected: Selected, tensors: list[TensorInfo]) -> tuple[Blocks, list[Bundle]]:
    blocks = Blocks(selected, tensors, math.inf)
    return blocks, bundles_of(selected.manifest.records, tensors, lambda _, view: blocks.of(view))


def _can_shrink(bundle: Bundle, tensors: list[TensorInfo]) -> bool:
    """Not so for one large tensor, under however many names."""
    return max(tensors[index].nbytes for index in bundle.members) < bundle.nbytes / 2


def _spread(runs: list[list[Bundle]], large: float) -> list[list[Bundle]]:
    """In file order, but a large one comes neither first nor straight after another.

    So the first tensor is quick, and the one that the consumer still holds is not a second giant.
    """
    order: list[list[Bundle]] = []
    waiting: list[list[Bundle]] = []
    has_room = False
    for run in runs:
        if run[0].nbytes > large:
            waiting.append(run)
        else:
            order.append(run)
            has_room = True
        if waiting and has_room:
            order.append(waiting.pop(0))
            has_room = False
    return order + waiting

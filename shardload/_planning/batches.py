"""Cuts a checkpoint into batches that a stream can read, check and hand over one by one."""

import math
from dataclasses import replace
from typing import NamedTuple

from shardload._base.pausing import gc_paused
from shardload._planning.blocks import Blocks, box_slot
from shardload._planning.bundles import (
    Bundle,
    bundles_of,
    in_file_order,
    members_of,
    rounds_of,
    runs_of,
)
from shardload._planning.selection import Selected, records_under
from shardload._types.checksum import ObjectCheck
from shardload._types.geometry import Box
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
        if not records[index].is_indivisible
    )
    if divided:
        blocks, bundles = _bundle(replace(selected, skipped=selected.skipped | divided), tensors)
    # A store's checksum vouches for each byte once, so it could not check a second pass.
    stored = _checked_by_store(selected)
    repeatable = frozenset(
        i for i in divided if records[i].has_crc or records[i].file not in stored
    )
    copied = [b for b in bundles if b.nbytes > budget and _can_copy_out(b, tensors, repeatable)]
    if copied:
        bundles = [
            cut for b in bundles for cut in (_cut(b, tensors, budget) if b in copied else [b])
        ]
    runs = runs_of(bundles if in_order else in_file_order(bundles), budget / _BATCHES_PER_BUDGET)
    runs = runs if in_order else _spread(runs, budget / 2)
    if runs and len(head := runs_of(runs[0], budget / _FIRST_BATCHES_PER_BUDGET)[0]) < len(runs[0]):
        runs[:1] = head, runs[0][len(head) :]
    apart = {info.name for info in members_of(copied, tensors)}
    return Batches([_share(blocks, members_of(run, tensors), apart) for run in runs], divided)


def unneeded(selected: Selected, unwanted: set[str]) -> set[str]:
    """Those that no check of the others needs. A store's checksum takes all of its file."""
    if not unwanted:
        return set()
    records, stored = selected.manifest.records, _checked_by_store(selected)
    files = {
        name: stored & {records[i].file for i in records_under([info]) if not records[i].has_crc}
        for name, info in selected.tensors.items()
    }
    while True:  # a tensor may lie in several files
        needed = {file for name in files.keys() - unwanted for file in files[name]}
        if not (kept := {name for name in unwanted if files[name] & needed}):
            return unwanted
        unwanted = unwanted - kept


def _checked_by_store(selected: Selected) -> set[int]:
    """The files that have a store's checksum."""
    checks = selected.manifest.object_checks
    return {file for file, check in checks.items() if isinstance(check, ObjectCheck)}


def _share(blocks: Blocks, tensors: list[TensorInfo], apart: set[str]) -> Share:
    """The tensors named in `apart` get compact memory of their own."""
    share = Share()
    for info in (info for info in tensors if info.name in apart):
        for part in (part for part in info.parts if part not in share.slots):
            dtype = blocks.dtype_of(info, part)
            share.slots[part] = box_slot(share, part, Box.whole(part.shape), dtype)
    return blocks.mirror(tensors, share)


def _can_copy_out(bundle: Bundle, tensors: list[TensorInfo], records: frozenset[int]) -> bool:
    """Views that interleave, as a fused matrix's columns do, have no runs to be divided into."""
    members = [tensors[index] for index in bundle.members]
    are_plain = all(info.kind == "dense" for info in members)
    return are_plain and _can_shrink(bundle, tensors) and records_under(members) <= records


def _cut(bundle: Bundle, tensors: list[TensorInfo], budget: int) -> list[Bundle]:
    """Each part costs a pass over the bundle's bytes, so they are as large as can overlap."""
    members = sorted(bundle.members)
    parts = (members[r] for r in rounds_of([tensors[i].nbytes for i in members], budget / 2))
    return [Bundle(bundle.place, sum(tensors[i].nbytes for i in part), part) for part in parts]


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

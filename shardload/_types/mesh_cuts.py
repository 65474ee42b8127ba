"""Which elements of a DTensor one rank holds, from its placements as plain numbers."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from shardload._types.geometry import Box, Shape, chunk_range


class Cut(NamedTuple):
    """One mesh dimension's `Shard` of a tensor dimension."""

    ranks: int
    position: int  # this rank's
    split_factor: int = 1  # above 1 for a `_StridedShard`
    # FSDP2 over tensor parallel uses `_StridedShard` to say that it cuts after the later ones.
    may_reorder: bool = True


def held_runs(size: int, cuts: Sequence[Cut]) -> list[range]:
    """The runs of indices that a rank holds along one dimension, in local order."""
    return _cut([range(size)], cuts)


def count(runs: list[range]) -> int:
    return sum(map(len, runs))


def placed_boxes(held: Sequence[list[range]]) -> list[tuple[Box, Shape]]:
    """From each dimension's runs: the boxes held, each with its origin in the local tensor."""
    placed = [
        zip(runs, itertools.accumulate(map(len, runs), initial=0), strict=False) for runs in held
    ]
    return [
        (
            Box(tuple(run.start for run, _ in corner), tuple(len(run) for run, _ in corner)),
            tuple(at for _, at in corner),
        )
        for corner in itertools.product(*placed)
    ]


def _cut(runs: list[range], cuts: Sequence[Cut]) -> list[range]:
    if not cuts:
        return runs
    (ranks, position, factor, may_reorder), *later = cuts
    if may_reorder and factor > 1 and factor == math.prod(cut.ranks for cut in later):
        return _chunk(_cut(runs, later), ranks, position)
    stripes = (_chunk(runs, factor, stripe) for stripe in range(factor))
    return _cut([run for stripe in stripes for run in _chunk(stripe, ranks, position)], later)


def _chunk(runs: list[range], parts: int, index: int) -> list[range]:
    wanted, at, found = chunk_range(count(runs), parts, index), 0, []
    for run in runs:
        if part := run[max(0, wanted.start - at) : max(0, wanted.stop - at)]:
            found.append(part)
        at += len(run)
    return found

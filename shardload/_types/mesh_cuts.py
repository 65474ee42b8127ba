"""Which elements of a DTensor one rank holds, from its spec as plain numbers.

Live DTensors and pickled ones both come here. A spec means what `full_tensor()` takes it to mean.
"""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardload._base.text import quoted
from shardload._types.geometry import Box, Shape, chunk_range

_MOST_RUNS = 1 << 16  # that strided placements may cut one rank's part into


class Placement(NamedTuple):
    kind: str  # the name of torch's class
    dim: int = 0
    split_factor: int = 1


class Spec(NamedTuple):
    shape: Shape
    mesh: Shape
    coordinate: Shape | None  # None for a rank outside the mesh
    placements: Sequence[Placement]
    shard_order: Mapping[int, Sequence[int]]  # by tensor dimension, the mesh's that cut it in turn
    # FSDP2 over tensor parallel uses `_StridedShard` to say that it cuts after later placements.
    # A `view` uses it for real stripes. The two differ where a cut is uneven.
    strides_mean_order: bool


class Cut(NamedTuple):
    """One mesh dimension's `Shard` of a tensor dimension."""

    ranks: int
    position: int  # this rank's
    split_factor: int = 1  # above 1, each of so many stripes is cut


def local_boxes(spec: Spec, local_shape: Shape) -> list[tuple[Box, Shape]]:
    """The boxes that a rank holds, each with its origin in the local tensor.

    The text of a `NotImplementedError` can follow the tensor's name.
    """
    for placement in spec.placements:
        if placement.kind not in ("Replicate", "Shard", "_StridedShard"):
            raise NotImplementedError(f"has the placement {quoted(placement.kind)}")
    if math.prod(placement.split_factor for placement in spec.placements) > _MOST_RUNS:
        raise NotImplementedError(f"is strided into over {_MOST_RUNS} runs")
    if spec.coordinate is None:
        return []
    held = list(map(held_runs, spec.shape, _cuts(spec, spec.coordinate)))
    expected = tuple(map(count, held))
    if local_shape != expected and not (0 in local_shape and 0 in expected):
        raise NotImplementedError(
            f"has a local shape of {local_shape}, where its placements give {expected}"
        )
    return placed_boxes(held)


def held_runs(size: int, cuts: Sequence[Cut]) -> list[range]:
    """The runs of indices that a rank holds along one dimension, in local order."""
    runs = [range(size)]
    for ranks, position, factor in cuts:
        stripes = [_chunk(runs, factor, stripe) for stripe in range(factor)]
        runs = []
        for run in (run for stripe in stripes for run in _chunk(stripe, ranks, position)):
            follows = runs and runs[-1].stop == run.start
            runs.append(range(runs.pop().start, run.stop) if follows else run)
    return runs if size else []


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


def _cuts(spec: Spec, coordinate: Shape) -> list[list[Cut]]:
    """For each dimension of the tensor, its cuts in the order in which they are made."""
    cuts: list[dict[int, Cut]] = [{} for _ in spec.shape]
    placed = zip(spec.placements, spec.mesh, coordinate, strict=True)
    for axis, ((kind, dim, factor), ranks, position) in enumerate(placed):
        if kind != "Replicate":
            cuts[dim][axis] = Cut(ranks, position, factor)
    for dim, axes in spec.shard_order.items():
        if sorted(axes) != sorted(cuts[dim]):
            raise NotImplementedError("has a shard order that contradicts its placements")
        cuts[dim] = {axis: cuts[dim][axis] for axis in axes}
    found = [list(own.values()) for own in cuts]
    return (_as_order(found) if spec.strides_mean_order else None) or found


def _as_order(cuts: list[list[Cut]]) -> list[list[Cut]] | None:
    """Plain cuts, if each split factor is the number of parts that some later cuts make."""
    ordered: list[list[Cut]] = [[] for _ in cuts]
    for own, order in zip(cuts, ordered, strict=True):
        for ranks, position, factor in reversed(own):
            parts = list(itertools.accumulate((c.ranks for c in order), operator.mul, initial=1))
            if factor not in parts:
                return None
            order.insert(parts.index(factor), Cut(ranks, position))
    return ordered


def _chunk(runs: list[range], parts: int, index: int) -> list[range]:
    wanted, at, found = chunk_range(count(runs), parts, index), 0, []
    for run in runs:
        if part := run[max(0, wanted.start - at) : max(0, wanted.stop - at)]:
            found.append(part)
        at += len(run)
    return found

"""Cuts ZeRO's flat partitions into the model's parameters."""

import functools
import math
import warnings
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from shardload._base.errors import CorruptCheckpointError
from shardload._base.text import listed, quoted
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.naming import plain_view
from shardload._formats.pickles.machine import Contradiction
from shardload._formats.ranks import membership
from shardload._formats.zero.states import ModelStates, OptimizerStates, flat_view
from shardload._types.geometry import Box, Region, Shape, contiguous_stride
from shardload._types.tree import Call, Piece, Tiled, View


class _Run(NamedTuple):
    """Neighbouring elements of one flat tensor."""

    flat: View
    start: int
    length: int


class _Joined:
    """Flat tensors, end to end."""

    def __init__(self, flats: Sequence[View]) -> None:
        self._flats = flats
        self._starts = list(accumulate((flat.shape[0] for flat in flats), initial=0))
        self.length = self._starts[-1]

    def runs(self, start: int, length: int) -> Iterator[_Run]:
        stop = start + length
        while start < stop:
            at = bisect_right(self._starts, start) - 1
            taken = min(stop, self._starts[at + 1]) - start
            yield _Run(self._flats[at], start - self._starts[at], taken)
            start += taken


def assemble(
    builder: ManifestBuilder, models: list[ModelStates], optimizers: list[OptimizerStates]
) -> dict[str, Any]:
    """In the order of `zero_to_fp32`: buffers, frozen parameters, trained ones, and aliases."""
    model, is_stage_3 = models[0], optimizers[0].stage == 3
    count = len(model.frozen_shapes) + sum(map(len, model.groups))
    builder.allow_tensors(model.saved.name, count * len(models))
    root = {name: _as_fp32(t) for name, t in model.module.items() if name in model.buffer_names}
    for name, shape in model.frozen_shapes.items():
        root[name] = (_frozen_in_stage_3 if is_stage_3 else _frozen_whole)(models, name, shape)
    root |= (_trained_in_stage_3 if is_stage_3 else _trained_by_group)(model, optimizers)
    root |= {alias: root[source] for alias, source in model.aliases.items() if source in root}
    if left := [name for name, t in model.module.items() if name not in root and plain_view(t)]:
        note = (
            f"{model.saved.name}: as in zero_to_fp32, {listed(left, 3)} are left out, because "
            "DeepSpeed lists them neither as trained, nor as frozen, nor as buffers."
        )
        if not is_stage_3:
            note += " That file holds them under 'module.', in the training dtype."
        builder.unchecked.append(note)
        warnings.warn(note, UserWarning, stacklevel=2)
    return root


def _as_fp32(node: Any) -> Any:
    view = plain_view(node)
    if view is None or not view.dtype.is_floating_point or view.dtype == torch.float32:
        return view or node
    pieces = () if 0 in view.shape else (Piece(Box.whole(view.shape), view),)
    return Tiled(torch.float32, view.shape, pieces)


def _trained_by_group(model: ModelStates, optimizers: list[OptimizerStates]) -> dict[str, Tiled]:
    """Stages 1 and 2: a group's parameters lie end to end, and each rank holds one run of that."""
    if len(model.groups) != len(optimizers[0].partitions):
        raise _misfit(model, optimizers, "they have different numbers of parameter groups")
    found, unit = {}, 2 * len(optimizers)  # a group is padded to a multiple of this
    for at, shapes in enumerate(model.groups):
        flats = [each.partitions[at] for each in optimizers]
        joined, owners = _Joined(flats), dict(zip(flats, optimizers, strict=True))
        paddings = optimizers[0].paddings[at] if optimizers[0].paddings else [0] * len(shapes)
        sizes = [math.prod(shape) for shape in shapes.values()]
        needed = sum(sizes) + sum(paddings)
        if (
            len(paddings) != len(shapes)
            or -(-needed // unit) != -(-joined.length // unit)
            or needed - sum(paddings[-1:]) > joined.length
        ):
            cause = f"group {at} has {needed} elements, but its partitions have {joined.length}"
            raise _misfit(model, optimizers, cause)
        start = 0
        for (name, shape), size, padding in zip(shapes.items(), sizes, paddings, strict=True):
            runs = list(joined.runs(start, size))
            for run in runs:
                _require_listed(owners[run.flat], at, name, run, model)
            found[name] = _tiled(shape, flats[0].dtype, runs)
            start += size + padding
    return found


def _require_listed(
    optimizer: OptimizerStates, group: int, name: str, run: _Run, model: ModelStates
) -> None:
    """Each rank also wrote down which part of each parameter it holds."""
    fragments = optimizer.fragments[group] if optimizer.fragments else {}
    if fragments and fragments.get(name) != (run.start, run.length):
        cause = f"it holds another part of {quoted(name)} than {quoted(model.saved.file)} implies"
        raise membership.foreign(optimizer.saved.name, cause)


def _trained_in_stage_3(model: ModelStates, optimizers: list[OptimizerStates]) -> dict[str, Tiled]:
    """Each rank holds an equal part of every parameter, the last ones padded."""
    ranks = [_Joined(each.partitions) for each in optimizers]
    files = [each.saved for each in optimizers]
    membership.require_same(files, [rank.length for rank in ranks], "its number of elements")
    shapes = {name: shape for group in model.groups for name, shape in group.items()}
    needed = sum(-(-math.prod(shape) // len(ranks)) for shape in shapes.values())
    if needed != ranks[0].length:
        cause = f"the parameters need {needed} elements on a rank, which has {ranks[0].length}"
        raise _misfit(model, optimizers, cause)
    found, start = {}, 0
    for name, shape in shapes.items():
        found[name] = _tiled(shape, optimizers[0].partitions[0].dtype, _parts(ranks, start, shape))
        start += -(-math.prod(shape) // len(ranks))
    return found


def _frozen_whole(models: list[ModelStates], name: str, shape: Shape) -> Any:
    node = models[0].frozen[name]
    if type(node) is not Call and (type(node) is not View or node.shape != shape):
        raise Contradiction("a frozen parameter is not what it describes")
    return node


def _frozen_in_stage_3(models: list[ModelStates], name: str, shape: Shape) -> Tiled:
    flats = [flat_view(model.frozen[name]) for model in models]
    for model, flat in zip(models, flats, strict=True):
        if flat.shape[0] != -(-math.prod(shape) // len(models)):
            cause = f"its part of {quoted(name)} is not that of a world of {len(models)}"
            raise membership.foreign(model.saved.name, cause)
    return _tiled(shape, flats[0].dtype, _parts([_Joined([flat]) for flat in flats], 0, shape))


def _parts(ranks: list[_Joined], start: int, shape: Shape) -> Iterator[_Run]:
    left = math.prod(shape)
    each = -(-left // len(ranks))
    for rank in ranks:
        yield from rank.runs(start, min(each, left))
        left -= min(each, left)


def _tiled(shape: Shape, dtype: torch.dtype, runs: Iterable[_Run]) -> Tiled:
    """The tensor whose elements, in order, are those of `runs`."""
    pieces, done, stride = [], 0, contiguous_stride(shape)
    for flat, start, length in runs:
        if flat.dtype != dtype:
            raise Contradiction("the ranks' partitions have different dtypes")
        for box, first in _boxes(shape, done, done + length):
            view = View(flat.record, dtype, flat.offset + start + first - done, box.shape, stride)
            pieces.append(Piece(box, view))
        done += length
    return Tiled(dtype, shape, tuple(pieces))


@functools.lru_cache(maxsize=1 << 14)  # layers repeat their shapes, and so their cuts
def _boxes(shape: Shape, start: int, stop: int) -> list[tuple[Box, int]]:
    """A run may start and end in mid-row. Each box comes with the position of its first element."""
    whole = Region(0, shape, contiguous_stride(shape))
    return sorted((box, whole.part(box).offset) for box in whole.boxes_within(start, stop))


def _misfit(
    model: ModelStates, optimizers: list[OptimizerStates], cause: str
) -> CorruptCheckpointError:
    files = listed([each.saved.file for each in optimizers], 3)
    return CorruptCheckpointError(
        f"{model.saved.name} does not describe the weights in {files}: {cause}. "
        "Check that the files are all from one save."
    )

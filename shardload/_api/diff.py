"""`diff`: where two checkpoints differ."""

import warnings
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import torch

from shardload._api.options import StorageOptions, Uri, options_for_values
from shardload._base.config import Config
from shardload._diff import block_diff, pairing
from shardload._diff.block_diff import Part, Side, ValueDiff
from shardload._diff.extras import attributes_of, extras_of, paired
from shardload._distributed.channel import Channel
from shardload._planning.selection import Globs, Selection, can_cast
from shardload._read import bare_values
from shardload._read.checkpoint import Checkpoint, run
from shardload._types.manifest import TensorInfo


@dataclass(frozen=True)
class TensorDiff:
    """How one tensor differs. Each pair is (in a, in b), and None where the two agree.

    Attributes:
        name: Its name, after the prefixes.
        shape: Its shapes.
        dtype: Its dtypes.
        structure: Its kinds, if it is more than dense elements and that differs.
        values: How its elements differ, if they can be compared.
    """

    name: str
    shape: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    dtype: tuple[torch.dtype | None, torch.dtype | None] | None = None
    structure: tuple[str, str] | None = None
    values: ValueDiff | None = None


@dataclass(frozen=True)
class DiffResult:
    """What `diff` returns.

    Attributes:
        a: The file or folder that the first argument stood for.
        b: The same, for the second.
        equal: Whether the two hold the same tensors. Other values have no say.
        same: How many tensors are equal.
        only_in_a: The tensors that `b` lacks.
        only_in_b: The tensors that `a` lacks.
        different: The tensors that differ.
        extra_different: The values besides tensors that differ, or that one of the two lacks.
        extra_not_compared: Those of one checkpoint, if the other holds nothing but tensors.
        renamed: Which of "a" and "b" the prefixes were applied to.
        part_of: For each, what it is one part of, or None.
        checksums: For each, its `Report.checksum`, or None if no elements had to be read.
    """

    a: str
    b: str
    equal: bool
    same: int
    only_in_a: list[str] = field(repr=False)
    only_in_b: list[str] = field(repr=False)
    different: list[TensorDiff] = field(repr=False)
    extra_different: list[str] = field(repr=False)
    extra_not_compared: list[str] = field(repr=False)
    renamed: list[str] = field(repr=False)
    part_of: tuple[str | None, str | None] = field(repr=False)
    checksums: tuple[str | None, str | None] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """What `shardload diff --json` prints."""
        return {"format_version": 1, **_as_json(self)}


def diff(
    a: Uri,
    b: Uri,
    *,
    storage_options: StorageOptions = None,
    include: Globs = None,
    exclude: Globs = None,
    strip_prefix: str = "",
    add_prefix: str = "",
    config: Config | None = None,
) -> DiffResult:
    """Compare two checkpoints of any formats by name, bit for bit, in bounded memory.

    To compare a checkpoint with its export, pass the filters and the prefix that made the export.
    No code of theirs runs, and this process acts alone even if it has a process group.

    Args:
        a: A path, a URI or a seekable binary file.
        b: The other one.
        storage_options: Settings for fsspec, for both.
        include: Globs of the saved names to compare, tensors or not. By default all.
        exclude: Globs of the saved names to leave out.
        strip_prefix: Taken off the front of names in `a`, in `b` or in both, whichever matches the
            most tensors. If in one, the filters mean that one's names, and the other follows.
        add_prefix: Put in front of the same names, after that.
        config: Tuning and limits.
    """
    selection = Selection.of(include, exclude, strip_prefix, add_prefix, None)
    first, second = (
        options_for_values(uri, storage_options=storage_options, config=config) for uri in (a, b)
    )

    def compare(left: Checkpoint) -> tuple[DiffResult, list[str | None]]:
        right = left.open_another(second)
        notes = [bare_values.note_on_a_part(side) for side in (left, right)]
        return _compare(Side(left), Side(right), selection), notes

    result, notes = run(first, Channel(), compare)
    for note in filter(None, notes):
        warnings.warn(note, stacklevel=2)
    return result


def _compare(left: Side, right: Side, selection: Selection) -> DiffResult:
    extras = [extras_of(side.manifest) for side in (left, right)]
    ours, theirs = pairing.choose(
        pairing.SavedNames(left.manifest.uri, left.manifest.tensors, extras[0]),
        pairing.SavedNames(right.manifest.uri, right.manifest.tensors, extras[1]),
        selection,
    )
    in_a, in_b = _tensors(left, ours), _tensors(right, theirs)
    uris = left.manifest.uri, right.manifest.uri
    bare_values.require_values(" and ".join(uris), [*in_a.values(), *in_b.values()], "compare")

    different = _different(left, in_a, right, in_b)
    only_a, only_b = [n for n in in_a if n not in in_b], [n for n in in_b if n not in in_a]
    unequal = [
        name
        for name in ours.extras | theirs.extras
        if (name in ours.extras) != (name in theirs.extras)
        or paired(extras[0][ours.extras[name]], extras[1][theirs.extras[name]]) is None
    ]
    # An export holds nothing but tensors, and is still the same checkpoint.
    unequal, not_compared = (unequal, []) if all(extras) else ([], unequal)
    attributes = _attributes(left, ours) | _attributes(right, theirs)
    return DiffResult(
        *uris,
        equal=not (only_a or only_b or different or attributes.intersection(unequal)),
        same=len(in_a) - len(only_a) - len(different),
        only_in_a=only_a,
        only_in_b=only_b,
        different=different,
        extra_different=unequal,
        extra_not_compared=not_compared,
        renamed=["a"] * ours.is_renamed + ["b"] * theirs.is_renamed,
        part_of=(left.manifest.part_of, right.manifest.part_of),
        checksums=(left.checksum, right.checksum),
    )


def _attributes(side: Side, chosen: pairing.Chosen) -> set[str]:
    """The compared values that were set on a tensor, such as its scale, and so belong to it."""
    saved = {name for info in side.manifest.tensors.values() for name in attributes_of(info)}
    return {name for name, saved_name in chosen.extras.items() if saved_name in saved}


def _tensors(side: Side, chosen: pairing.Chosen) -> dict[str, TensorInfo]:
    saved = side.checkpoint.select(set(chosen.tensors.values())).tensors
    return {name: saved[saved_name] for name, saved_name in chosen.tensors.items()}


def _different(
    a: Side, in_a: dict[str, TensorInfo], b: Side, in_b: dict[str, TensorInfo]
) -> list[TensorDiff]:
    changes, parts_a, parts_b = [], {}, {}
    for name in filter(in_b.__contains__, in_a):
        x, y = in_a[name], in_b[name]
        shape = (x.shape, y.shape) if x.shape != y.shape else None
        dtype = (x.dtype, y.dtype) if x.dtype != y.dtype else None
        pairs = _paired_parts(x, y)
        is_explained = x.kind == y.kind and (shape or dtype)
        structure = (x.kind, y.kind) if pairs is None and not is_explained else None
        changes.append(TensorDiff(name, shape, dtype, structure))
        if pairs and not shape:
            parts_a[name], parts_b[name] = [p for p, _ in pairs], [p for _, p in pairs]
    for_each = block_diff.compare(a, parts_a, b, parts_b)
    for at, change in enumerate(changes):
        if (values := for_each.get(change.name)) and (values.differing or change.dtype):
            changes[at] = replace(change, values=values)
    return [change for change in changes if change != TensorDiff(change.name)]


def _paired_parts(a: TensorInfo, b: TensorInfo) -> list[tuple[Part, Part]] | None:
    """The parts whose elements can be compared. None if the two are of different structures."""
    if all(len(info.parts) == 1 and bare_values.dense_value(info) for info in (a, b)):
        x, y = (bare_values.bare("", info.parts[0]).node.dtype for info in (a, b))
        if x != y and not (can_cast(x) and can_cast(y)):
            return []
        # The narrower, so that a cast copy can be told from other weights.
        dtype = x if x.itemsize < y.itemsize else y
        return [(Part(a.name, 0, dtype), Part(b.name, 0, dtype))]
    if (pairs := paired(a.node, b.node)) is None:
        return None
    in_a, in_b = ({part: at for at, part in enumerate(info.parts)} for info in (a, b))
    dtypes = (bare_values.bare("", x).node.dtype for x, _ in pairs)
    return [
        (Part(a.name, in_a[x], dtype), Part(b.name, in_b[y], dtype))
        for (x, y), dtype in zip(pairs, dtypes, strict=True)
    ]


def _as_json(value: Any) -> Any:
    if is_dataclass(value):
        found = {each.name: _as_json(getattr(value, each.name)) for each in fields(value)}
        is_sparse = isinstance(value, TensorDiff)
        return {key: item for key, item in found.items() if item is not None or not is_sparse}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    return bare_values.dtype_name(value) if isinstance(value, torch.dtype) else value

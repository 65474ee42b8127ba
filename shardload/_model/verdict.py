"""Decides, from a rehearsal, whether the checkpoint fits the model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardload._base.errors import MismatchError
from shardload._base.text import listed, nearest, printable, quoted
from shardload._model.dry_run import Copy
from shardload._model.names import canonical
from shardload._types.manifest import Record, TensorInfo
from shardload._types.tree import pieces_of

_UNTOUCHED = "The model is unchanged."


def nothing_matched(uri: str, own: Sequence[str], saved: Sequence[str]) -> MismatchError:
    if list(saved) == [""]:
        return MismatchError(
            f"{uri} holds one object, such as a tensor or a pickled module, not a state dict. "
            "Open it with shardload.load."
        )
    hint = f"The model has {quoted(own[0])}" if own else "The model has no tensors"
    closest = listed(nearest(own[0] if own else "", saved)) or "none"
    return MismatchError(
        f"{uri}: no saved name matches the model. {hint}; the nearest saved names are {closest}. "
        "Use key=, strip_prefix= or add_prefix=."
    )


def require_no_errors(uri: str, errors: Sequence[str]) -> None:
    if errors:
        shown = " ".join(printable(" ".join(error.split())[:400]) for error in errors[:4])
        more = f" ({len(errors) - 4} more.)" if len(errors) > 4 else ""
        raise MismatchError(
            f"{uri} does not fit the model: {shown}{more} {_UNTOUCHED} Build it as it was saved, "
            "or leave those tensors out with exclude= and strict=False."
        )


def require_same_names(
    uri: str, missing: Sequence[str], unexpected: Sequence[str], saved: Sequence[str]
) -> None:
    problems = []
    if missing:
        closest = listed(nearest(missing[0], unexpected or saved))
        problems.append(f"it lacks {listed(missing)} (the nearest saved names are {closest})")
    if unexpected:
        problems.append(f"the model has no place for {listed(unexpected)}")
    if problems:
        raise MismatchError(
            f"{uri} does not fit the model: {'; '.join(problems)}. {_UNTOUCHED} "
            "Pass strict=False to load the rest."
        )


def require_all_real(uri: str, tensors: Mapping[str, Any], copied: set[int]) -> None:
    left = [
        canonical(name)
        for name, tensor in tensors.items()
        if isinstance(tensor, torch.Tensor) and tensor.is_meta and id(tensor) not in copied
    ]
    if left:
        raise MismatchError(
            f"{uri} has no values for {listed(left)}, which would stay uninitialised on 'meta'. "
            "Make those on a real device, and give them values, before loading."
        )


def one_copy_each(uri: str, copies: Sequence[Copy], records: Sequence[Record]) -> list[Copy]:
    """A tied parameter is named twice. If the saved values provably differ, one would be lost."""
    last: dict[int, Copy] = {}
    for copy in copies:
        if isinstance(copy.source, torch.Tensor) and copy.source.is_meta:
            raise MismatchError(
                f"{uri}: {quoted(copy.name)} was saved from 'meta', so it has no values. "
                "Leave it out with exclude= and strict=False."
            )
        other = last.get(id(copy.destination))
        if other and _differ(other.source, copy.source, records):
            raise MismatchError(
                f"{uri} has different values for {quoted(other.name)} and {quoted(copy.name)}, "
                "which the model ties. Untie them, or leave one out with exclude=."
            )
        last[id(copy.destination)] = copy
    return list(last.values())


def _differ(left: object, right: object, records: Sequence[Record]) -> bool:
    if not (isinstance(left, TensorInfo) and isinstance(right, TensorInfo)):
        return False
    ours, theirs = ([piece.view for piece in pieces_of(info.parts[0])] for info in (left, right))
    return any(
        (a.dtype, a.region, a.bits) == (b.dtype, b.region, b.bits)
        and a.offset == 0
        and a.region.is_contiguous
        and {records[a.record].nbytes, records[b.record].nbytes}
        == {a.region.reach * a.dtype.itemsize}
        and records[a.record].crc != records[b.record].crc
        for a, b in zip(ours, theirs, strict=False)
    )

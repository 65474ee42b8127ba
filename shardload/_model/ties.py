"""Two saved values that are bound for the same memory must be equal, or one would be lost."""

import math
from collections.abc import Sequence

import torch
from zlib_ng import zlib_ng

from shardload._base.errors import MismatchError
from shardload._base.text import quoted
from shardload._types.manifest import Record, TensorInfo
from shardload._types.tree import View, pieces_of


def saved_equal(left: TensorInfo, right: TensorInfo, records: Sequence[Record]) -> bool | None:
    """Of two dense tensors, before they are read. None if only their values can tell."""
    ours, theirs = (pieces_of(info.parts[0]) for info in (left, right))
    if [piece.box for piece in ours] != [piece.box for piece in theirs]:
        return None
    found = {_views_equal(a.view, b.view, records) for a, b in zip(ours, theirs, strict=True)}
    return False if False in found else None if None in found else True


def crc_of(tensor: torch.Tensor) -> int:
    """Of a dense tensor's values, whatever its strides and device."""
    values = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
    return zlib_ng.crc32(values.as_strided((len(values),), (1,)).view(torch.uint8).numpy().data)


def contradiction(uri: str, name: str, other: str | None, remedy: str) -> MismatchError:
    partner = quoted(other) if other else "another tensor in the same memory"
    return MismatchError(
        f"{uri} has different values for {quoted(name)} and {partner}, which the model ties. "
        f"Untie them, or leave one out {remedy}."
    )


def _views_equal(left: View, right: View, records: Sequence[Record]) -> bool | None:
    if left.scaling != right.scaling:
        return None
    if (left.dtype, left.region, left.bits) != (right.dtype, right.region, right.bits):
        return None
    if left.record == right.record:
        return True
    crcs = [_own_crc(view, records[view.record]) for view in (left, right)]
    return None if None in crcs else crcs[0] == crcs[1]


def _own_crc(view: View, record: Record) -> int | None:
    """The record's CRC, if it is known and covers just the view's values."""
    is_whole = math.prod(view.shape) == view.region.reach == record.nbytes / view.dtype.itemsize
    return record.crc if is_whole else None

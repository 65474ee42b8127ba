"""Which byte order a file is in, and how wide the units are that must be reversed."""

import sys
import warnings
from collections.abc import Iterable

import torch
from torch.serialization import LoadEndianness, get_default_load_endianness

from shardload._base.errors import UnsupportedFormatError
from shardload._base.text import quoted
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._types.tree import View


def of_unmarked_zip(requested: str | None) -> str:
    if requested:
        return requested
    default = get_default_load_endianness()
    if default is None and sys.byteorder == "big":
        warnings.warn(
            "This checkpoint has no byteorder mark, so it is read as little-endian although this "
            "machine is big-endian. Pass byteorder=, or call "
            "torch.serialization.set_default_load_endianness, to say otherwise.",
            UserWarning,
            stacklevel=2,
        )
    if default == LoadEndianness.NATIVE:
        return sys.byteorder
    return "big" if default == LoadEndianness.BIG else "little"


def unit_width(dtype: torch.dtype) -> int:
    return dtype.itemsize // 2 if dtype.is_complex else dtype.itemsize


def mark_swaps(builder: ManifestBuilder, name: str, byteorder: str, views: Iterable[View]) -> None:
    """Set the swap width of the records under `views`, by the views' dtypes.

    Torch goes by the storage's dtype, which is uint8 for uint16/32/64 and complex32.
    """
    if byteorder == sys.byteorder:
        return
    widths: dict[int, int] = {}
    for view in views:
        width = unit_width(view.dtype)
        if 0 not in view.shape and widths.setdefault(view.record, width) != width:
            raise UnsupportedFormatError(
                f"{name} is {byteorder}-endian, and its record "
                f"{quoted(builder.records[view.record].name)} is shared by dtypes of different "
                "widths, so no one byteswap is right. Clone those tensors before saving."
            )
    for index, width in widths.items():
        builder.records[index] = builder.records[index]._replace(swap_width=width)

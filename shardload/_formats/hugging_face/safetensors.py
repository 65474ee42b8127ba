"""safetensors: a length, a JSON header, then little-endian tensors back to back."""

import math
from typing import Any

import torch

from shardload._base.errors import UnsupportedFormatError, damaged
from shardload._base.pausing import gc_paused
from shardload._base.text import quoted
from shardload._formats import byte_order, json_text
from shardload._formats.cached_file import CachedFile
from shardload._formats.hugging_face import header_crcs
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.pickles.tensors import is_shape
from shardload._types.geometry import contiguous_stride
from shardload._types.manifest import Record
from shardload._types.tree import View

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


def matches(head: bytes) -> bool:
    return head[4:8] == bytes(4) and head[8:9] == b"{" and head[:4] != bytes(4)


def header_of(builder: ManifestBuilder, cached: CachedFile, start: int = 0) -> bytes:
    header_bytes = int.from_bytes(cached.read(start, start + 8), "little")
    builder.allow_bytes(cached.name, "its header", header_bytes, "max_directory_bytes")
    return cached.read(start + 8, start + 8 + header_bytes)


def read(builder: ManifestBuilder, cached: CachedFile) -> dict[str, View]:
    return read_embedded(builder, cached, 0)[0]


def read_embedded(
    builder: ManifestBuilder, cached: CachedFile, offset: int
) -> tuple[dict[str, View], Any]:
    """The tensors from `offset` to the end of the file, and their `__metadata__`."""
    text = header_of(builder, cached, offset)
    return _parse(builder, cached, text, offset + 8 + len(text))


@gc_paused()
def _parse(
    builder: ManifestBuilder, cached: CachedFile, text: bytes, base: int
) -> tuple[dict[str, View], Any]:
    name = cached.name
    header = json_text.parse_object(name, "its header", text)
    metadata = header.pop("__metadata__", None)
    builder.allow_tensors(name, len(builder.records) + len(header))
    found = header_crcs.read(name, text, metadata, [*header]) if builder.reading.checksum else None
    crcs = found.tensors if found else {}
    if found and found.save:
        builder.saves[cached.file.path] = found.save
    described = [_describe(name, key, entry) for key, entry in header.items()]
    views, at = {}, 0
    for start, stop, key, dtype, shape in sorted(described, key=lambda row: row[:3]):
        if start != at:
            raise damaged(name, f"tensor {quoted(key)} does not start where the one before ends")
        views[key] = View(len(builder.records), dtype, 0, shape, contiguous_stride(shape))
        place = cached.index, key, base + start, stop - start
        builder.records.append(Record(*place, crcs.get(key), is_crc_in_metadata=key in crcs))
        at = stop
    if base + at != cached.size:
        how = "it is truncated" if base + at > cached.size else "it has bytes left over"
        raise damaged(name, f"{how}: its tensors end at byte {base + at} of {cached.size}")
    byte_order.mark_swaps(builder, name, "little", views.values())
    return views, metadata


def _describe(name: str, key: str, entry: Any) -> tuple[int, int, str, torch.dtype, Any]:
    try:
        code, shape, (start, stop) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        if not (type(code) is str and is_shape(shape) and is_shape((start,)) and is_shape((stop,))):
            raise ValueError
    except (TypeError, ValueError, KeyError):
        raise damaged(name, f"the description of tensor {quoted(key)} is malformed") from None
    if code not in DTYPES:
        raise UnsupportedFormatError(
            f"{name}: tensor {quoted(key)} has dtype {quoted(code)}, which torch lacks. "
            "Convert it with the tool that wrote it."
        )
    if code == "F4":  # the file counts values; torch counts pairs
        if math.prod(shape) != 2 * (stop - start):
            raise damaged(name, f"tensor {quoted(key)} has {stop - start} bytes for shape {shape}")
        if shape[-1] % 2:
            raise UnsupportedFormatError(
                f"{name}: tensor {quoted(key)} is F4 of shape {shape}, but torch holds F4 values "
                "in pairs along the last dimension. Save it with an even last dimension."
            )
        shape = (*shape[:-1], shape[-1] // 2)
    if math.prod(shape) * DTYPES[code].itemsize != stop - start:
        raise damaged(name, f"tensor {quoted(key)} has {stop - start} bytes for shape {shape}")
    return start, stop, key, DTYPES[code], shape

"""Lays tensors out as safetensors shards with a Hugging Face index, for writing."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from shardload._formats.hugging_face import header_crcs
from shardload._formats.hugging_face.header_crcs import PAGE
from shardload._formats.hugging_face.safetensors import DTYPES
from shardload._types.file_layout import Extent, FileLayout
from shardload._types.geometry import Shape

LONE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARD = re.compile(r"model(\.safetensors|-[0-9a-f]{8})?-[0-9]+-of-[0-9]+\.safetensors")
_CODES = {dtype: code for code, dtype in DTYPES.items()}
_LARGEST_HEADER = 99_000_000  # the library refuses one of over 100 MB
_NOT_UTF8 = re.compile("[\ud800-\udfff]")


class ShardEntry(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def can_hold(slot: ShardEntry) -> bool:
    is_lone_pair = slot.dtype == torch.float4_e2m1fn_x2 and not slot.shape
    return slot.dtype in _CODES and not is_lone_pair


def refusal(slot: ShardEntry) -> str | None:
    """What of it the format cannot hold."""
    if not can_hold(slot):
        return str(slot.dtype).removeprefix("torch.")
    is_text = slot.name != "__metadata__" and not _NOT_UTF8.search(slot.name)
    return None if is_text and fit_one_header([slot]) else "a name that it cannot read"


def fit_one_header(slots: Iterable[ShardEntry]) -> bool:
    return sum(map(_header_bytes, slots)) <= _LARGEST_HEADER


def _header_bytes(slot: ShardEntry) -> int:
    """At most. A number has up to 20 digits."""
    return len(json.dumps(slot.name)) + 110 + 21 * len(slot.shape)


def shards_of(slots: Iterable[ShardEntry], most_bytes: int) -> dict[str, list[ShardEntry]]:
    """By file name, each file's tensors in the order of their data. None is split."""
    shards: list[list[ShardEntry]] = []
    room = header_room = 0
    for slot in slots:
        described = _header_bytes(slot)
        if slot.nbytes > max(room, 0) or described > header_room:
            shards.append([])
            room, header_room = most_bytes, _LARGEST_HEADER
        shards[-1].append(slot)
        room, header_room = room - slot.nbytes, header_room - described
    # The format has no padding, so only the widest elements first keeps each tensor aligned.
    return {
        f"model-{at:05}-of-{len(shards):05}.safetensors": sorted(
            shard, key=lambda slot: -slot.dtype.itemsize
        )
        for at, shard in enumerate(shards, 1)
    }


def with_id(name: str, save: str) -> str:
    """A name that only this save has, for a shard or the lone file. It ends as a shard's does."""
    numbers = "-00001-of-00001.safetensors" if name == LONE_FILE else name.removeprefix("model")
    return f"model-{save[:8]}{numbers}"


def aligned(slots: Iterable[ShardEntry]) -> list[ShardEntry]:
    """Tensors of whole pages first, so that each of them starts on one. Then the widest."""
    return sorted(slots, key=lambda s: (1, -s.dtype.itemsize) if s.nbytes % PAGE else (0, 0))


def _described(slots: Iterable[ShardEntry]) -> dict[str, Any]:
    described, at = {}, 0
    for slot in slots:
        code, shape = _CODES[slot.dtype], slot.shape
        if code == "F4":  # the file counts values; torch counts pairs
            shape = (*shape[:-1], 2 * shape[-1])
        offsets = [at, at := at + slot.nbytes]
        described[slot.name] = {"dtype": code, "shape": shape, "data_offsets": offsets}
    return described


def header(slots: Iterable[ShardEntry]) -> bytes:
    """For a reader that looks at no data. Its tensors' CRCs are blank."""
    return header_crcs.header(_described(slots), None).data


def layout(name: str, slots: Sequence[ShardEntry], save: str | None = None) -> FileLayout:
    """`save` marks the shards that belong together."""
    head = header_crcs.header(_described(slots), save)
    at, records = len(head.data), []
    for slot in slots:
        records.append(Extent(slot.name, at, slot.nbytes))
        at += slot.nbytes
    return FileLayout(name, records, [head], header_crcs.spell)


def index(slots: Sequence[ShardEntry], shards: dict[str, list[ShardEntry]]) -> bytes:
    """In the order of `slots`, which a load then keeps."""
    files = {slot.name: file for file, shard in shards.items() for slot in shard}
    metadata = {"total_size": sum(slot.nbytes for slot in slots)}
    weight_map = {slot.name: files[slot.name] for slot in slots}
    return json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2).encode()

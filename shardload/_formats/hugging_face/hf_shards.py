"""Lays tensors out as safetensors shards with a Hugging Face index, for writing."""

import json
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

import torch

from shardload._formats.hugging_face.safetensors import DTYPES
from shardload._types.geometry import Shape

INDEX = "model.safetensors.index.json"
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


def can_name(slot: ShardEntry) -> bool:
    is_text = slot.name != "__metadata__" and not _NOT_UTF8.search(slot.name)
    return is_text and _header_bytes(slot) <= _LARGEST_HEADER


def _header_bytes(slot: ShardEntry) -> int:
    """At most. A number has up to 20 digits."""
    return len(json.dumps(slot.name)) + 100 + 21 * len(slot.shape)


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


def header(slots: Iterable[ShardEntry]) -> bytes:
    described: dict[str, object] = {"__metadata__": {"format": "pt"}}
    at = 0
    for slot in slots:
        code, shape = _CODES[slot.dtype], slot.shape
        if code == "F4":  # the file counts values; torch counts pairs
            shape = (*shape[:-1], 2 * shape[-1])
        offsets = [at, at := at + slot.nbytes]
        described[slot.name] = {"dtype": code, "shape": shape, "data_offsets": offsets}
    text = json.dumps(described, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def index(shards: dict[str, list[ShardEntry]]) -> bytes:
    total = sum(slot.nbytes for slots in shards.values() for slot in slots)
    weight_map = {slot.name: file for file, slots in shards.items() for slot in slots}
    return json.dumps(
        {"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2
    ).encode()

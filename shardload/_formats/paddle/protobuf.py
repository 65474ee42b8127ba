"""Protobuf's wire format, as far as Paddle's descriptors need it. Bad input raises ValueError."""

from collections import defaultdict
from typing import Any

_FIXED_BYTES = {1: 8, 5: 4}


def fields(message: bytes) -> dict[int, list[Any]]:
    """Each field's values by number: an int for a varint, otherwise bytes."""
    found: dict[int, list[Any]] = defaultdict(list)
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        number, kind = divmod(tag, 8)
        if kind == 0:
            value, at = _varint(message, at)
            found[number].append(value)
            continue
        if kind == 2:
            size, at = _varint(message, at)
        elif (size := _FIXED_BYTES.get(kind, -1)) < 0:
            raise ValueError(f"unknown wire type {kind}")
        if at + size > len(message):
            raise ValueError("a field runs past the end")
        found[number].append(message[at : at + size])
        at += size
    return found


def messages(parent: dict[int, list[Any]], number: int) -> list[dict[int, list[Any]]]:
    if not all(isinstance(value, bytes) for value in parent[number]):
        raise ValueError(f"field {number} is not a message")
    return [fields(value) for value in parent[number]]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("a number runs past the end")

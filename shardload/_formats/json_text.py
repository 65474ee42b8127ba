"""JSON inside or beside a checkpoint."""

import json
from typing import Any

from shardload._base.errors import damaged
from shardload._base.text import quoted


def parse_object(name: str, what: str, text: bytes) -> dict[str, Any]:
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise damaged(name, f"{what} is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise damaged(name, f"{what} is not a JSON object")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"it has the key {quoted(key)} twice")
        found[key] = value
    return found

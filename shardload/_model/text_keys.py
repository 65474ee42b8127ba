"""`dcp.save` turns the keys of every dict into text, and keeps no note of which were integers."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

from shardload._base.text import listed
from shardload._types.manifest import Manifest

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_OF_MULTI_STEP_LR = {"milestones", "gamma", "base_lrs", "last_epoch"}


def restore_or_warn(manifest: Manifest, values: dict[Any, Any]) -> None:
    """Restores, in place, the keys that are known to be integers. Warns of others that may be."""
    if manifest.format == "dcp" and (doubtful := list(_walk(values, "", set()))):
        warnings.warn(
            f"{manifest.uri}: the keys of {listed(doubtful, 3)} are numbers as text, which is how "
            "dcp.save stores integer keys. If they were integers, convert them with int().",
            stacklevel=2,
        )


def _walk(value: Any, name: str, seen: set[int]) -> Iterator[str]:
    if type(value) not in (dict, list) or id(value) in seen:  # others were pickled whole
        return
    seen.add(id(value))
    if type(value) is dict and value.keys() >= _OF_MULTI_STEP_LR and _numbered(value["milestones"]):
        value["milestones"] = Counter({int(k): n for k, n in value["milestones"].items()})
    if _numbered(value):
        yield name
    for key, member in value.items() if type(value) is dict else enumerate(value):
        yield from _walk(member, f"{name}.{key}".removeprefix("."), seen)


def _numbered(value: Any) -> bool:
    is_filled = type(value) is dict and len(value) > 0
    return is_filled and all(type(key) is str and _INTEGER.fullmatch(key) for key in value)

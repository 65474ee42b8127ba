"""Every tuning setting and limit, and the YAML files that hold them."""

import math
import os
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import yaml

from shardload._base.text import nearest, parse_size, printable, quoted

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_AUTOMATIC = {"chunk_bytes", "concurrency", "cache_bytes"}
_FRACTIONAL = {"timeout_s", "stall_s", "world_timeout_s", "worker_timeout_s", "worker_cpus"}
_LEAST = {
    "chunk_bytes": 16,  # the widest element
    "staging_bytes": KIB,
    "gap_bytes": 0,
    "retries": 0,
    "worker_restarts": 0,
    "worker_cpus": 0,
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """Tuning and limits. Sizes are bytes, or text such as "16MiB". See docs/configuration.md."""

    # None picks by store: the best values for a disk and a bucket differ several times over.
    chunk_bytes: int | None = None
    concurrency: int | None = None
    # Spans a zip header at 4096-byte alignment, so that neighbouring records share a request.
    gap_bytes: int = 8 * KIB
    # One 2 MiB buffer for each of 64 connections.
    staging_bytes: int = 128 * MIB
    # How far a stream reads ahead: two waves of requests for 64 connections.
    stream_bytes: int = 512 * MIB
    transport: Literal["auto", "fsspec"] = "auto"

    # A node's disk cache, which is off without a folder. No limit means most of the free space.
    cache_dir: str | os.PathLike[str] | None = None
    cache_bytes: int | None = None

    # With the backoff, ten retries outlast about ten seconds of throttling.
    retries: int = 10
    timeout_s: float = 20.0
    # Just above TCP's shortest retransmission timeout, so that one lost packet is not a stall.
    stall_s: float = 0.3

    # Workers mostly wait for the store and then hold tensors; whole CPUs would starve other tasks.
    worker_cpus: float = 0.25
    worker_restarts: int = 3
    world_timeout_s: float = 30.0
    # Long enough for a new actor to install a runtime environment.
    worker_timeout_s: float = 600.0

    # A million tensors take about 70 MiB of directory and 110 MiB of pickle.
    max_directory_bytes: int = 256 * MIB
    max_pickle_bytes: int = 256 * MIB
    max_tensors: int = 2_000_000
    # A state dict nests 3 deep; a pickled module, 3 for each level of submodules.
    max_nesting: int = 128
    max_inflated_bytes: int = 256 * GIB

    def __post_init__(self) -> None:
        for field in fields(self):
            try:
                value = _checked(field.name, getattr(self, field.name))
            except ValueError as error:
                raise ValueError(f"{field.name}: {error}") from None
            object.__setattr__(self, field.name, value)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "Config":
        """Read a YAML file of settings. Settings that it leaves out keep their defaults."""
        text = Path(path).read_bytes()
        try:
            return cls(**_settings(text))
        except (yaml.YAMLError, ValueError) as error:
            cause = printable(" ".join(str(error).split()))
            if "\N{NO-BREAK SPACE}".encode() in text:  # invisible, and common in pasted text
                cause = f"it has a no-break space; type a plain one ({cause})"
            raise ValueError(f"{path}: {cause}") from None


def config_of(given: object, keyword: str = "config") -> Config:
    """What a caller has passed, or the defaults."""
    if given is not None and not isinstance(given, Config):
        raise TypeError(f"{keyword} must be a shardload.Config; read a file with Config.from_file")
    return given or Config()


def _checked(name: str, value: Any) -> Any:
    if name == "transport":
        if value not in ("auto", "fsspec"):
            raise ValueError(f"{quoted(value)} is neither 'auto' nor 'fsspec'")
        return value
    if name == "cache_dir":
        return _folder(value)
    if name in _AUTOMATIC and value in (None, "auto", "null", "~", ""):
        return None
    kind = float if name in _FRACTIONAL else int
    wanted = "a number" if kind is float else "a whole number"
    if isinstance(value, str) and name.endswith("_bytes"):
        value = parse_size(value)
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number) or kind(number) != number:
        raise ValueError(f"{quoted(value)} is not {wanted}")
    if name in _LEAST and number < _LEAST[name]:
        raise ValueError(f"must be at least {_LEAST[name]}, not {value}")
    if name not in _LEAST and number <= 0:
        raise ValueError(f"must be above 0, not {value}")
    return kind(number)


def _folder(value: Any) -> str | None:
    if value in (None, ""):
        return None
    if not isinstance(value, str | os.PathLike) or "://" in (path := os.fsdecode(value)):
        raise ValueError("must be the path of a local folder")
    # Absolute, because workers run in other directories. Each expands "~" to its own home.
    return path if path.startswith("~") else os.path.abspath(path)


def _settings(text: bytes) -> dict[str, Any]:
    # Nodes, not values: safe_load hides a repeated key, and reads 010 as 8 and 1:30 as 90.
    root = yaml.compose(text, yaml.SafeLoader)
    if root is None or root.tag.endswith(":null"):
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("expected lines of the form 'setting: value', with a space after ':'")
    known = [field.name for field in fields(Config)]
    settings: dict[str, Any] = {}
    for key, value in root.value:
        line = f"line {key.start_mark.line + 1}"
        if key.value not in known:
            closest = nearest(str(key.value).lower(), known)[0]
            raise ValueError(
                f"{line}: unknown setting {quoted(key.value)}; did you mean '{closest}'?"
            )
        if key.value in settings:
            raise ValueError(f"{line}: '{key.value}' is set twice; keep one")
        if not isinstance(value, yaml.ScalarNode):
            raise ValueError(f"{line}: '{key.value}' takes a single value")
        is_off = key.value == "cache_dir" and value.tag.endswith(":null")
        settings[key.value] = None if is_off else value.value
    return settings

"""Turns the keywords that the public functions share into LoadOptions."""

import operator
import os
from collections.abc import Iterable, Mapping
from typing import IO, Any, Literal

import torch

from shardload._base.config import Config, config_of
from shardload._formats.manifest_builder import ParseOptions
from shardload._memory.cache import TensorCache
from shardload._planning.selection import Globs, Selection
from shardload._read.options import LoadOptions
from shardload._read.progress import ProgressOption
from shardload._storage import origin
from shardload._storage.location import Location

Uri = str | os.PathLike[str] | IO[bytes]
StorageOptions = Mapping[str, Any] | None
ByteOrder = Literal["little", "big"] | None
Checksum = bool | Literal["required"]
World = int | Iterable[Any]


def load_options(
    uri: Any,
    *,
    storage_options: StorageOptions,
    byteorder: ByteOrder,
    weights_only: bool,
    config: Config | None,
    include: Globs = None,
    exclude: Globs = None,
    strip_prefix: str = "",
    add_prefix: str = "",
    dtype: torch.dtype | None = None,
    dequantize: bool = False,
    checksum: Checksum = True,
    cache: TensorCache | None = None,
    progress: ProgressOption = False,
    encoding: str = "utf-8",
    errors: str = "strict",
    filename: str | None = None,
) -> LoadOptions:
    if byteorder not in (None, "little", "big"):
        raise ValueError(f"byteorder must be 'little', 'big' or None, not {byteorder!r}")
    config = config_of(config)
    if isinstance(checksum, str) and checksum != "required":
        raise ValueError(f"checksum must be True, False or 'required', not {checksum!r}")
    required = checksum == "required"
    location = Location.of(uri, storage_options)
    return LoadOptions(
        origin.followed(location.child(filename) if filename else location, storage_options),
        # Only False opts in: None means the safe default, as it does in torch.
        ParseOptions(
            weights_only is None or bool(weights_only),
            encoding,
            byteorder,
            bool(checksum),
            errors,
            thorough=required,
            required=required,
        ),
        Selection.of(include, exclude, strip_prefix, add_prefix, dtype, dequantize),
        config,
        cache,
        progress,
    )


def options_for_values(uri: Any, **keywords: Any) -> LoadOptions:
    # Only bare values are built, so no code runs, whatever classes the checkpoint names.
    return load_options(uri, byteorder=None, weights_only=False, progress=None, **keywords)


def checked_world(world: Any) -> int | list[Any]:
    checked = list(world) if isinstance(world, Iterable) else operator.index(world)
    if (
        isinstance(world, bool | str)
        or (len(checked) if isinstance(checked, list) else checked) < 1
    ):
        raise ValueError(f"world must be 1 or more workers, or a list of actors, not {world!r}")
    return checked

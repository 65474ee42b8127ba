"""The layout of a step's file. It is a stored format: docs/resuming.md describes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardload._base.config import Config
from shardload._base.errors import MismatchError, UnsupportedFormatError
from shardload._base.text import quoted
from shardload._distributed.channel import Channel
from shardload._formats.manifest_builder import ParseOptions
from shardload._model.locating import STEP_HEADER, STEP_MODEL
from shardload._planning.selection import Selection
from shardload._read.checkpoint import run
from shardload._read.options import LoadOptions
from shardload._storage.location import Location
from shardload._types.manifest import Manifest
from shardload._types.tree import mapping_of

VERSION = 1
HEADER, MODEL = STEP_HEADER, STEP_MODEL
STEP, OPTIMIZERS, STATE, RANKS, RANDOM = "step", "optimizers", "state", "ranks", "random"


@dataclass(frozen=True)
class Header:
    step: int
    id: str  # of the job that saved it; each restore begins another
    world_size: int
    # By their ids, the earlier jobs of its run, each with the step at which the next took over.
    ancestors: Mapping[str, int] = field(default_factory=dict)
    extra: Mapping[str, str] = field(default_factory=dict)  # a host's own notes

    def entries(self) -> dict[str, Any]:
        """The first entries of the file's dict."""
        header = {"version": VERSION, "id": self.id, "world_size": self.world_size}
        header |= {"ancestors": dict(self.ancestors), "extra": dict(self.extra)}
        return {HEADER: header, STEP: self.step}


def header_of(manifest: Manifest) -> Header:
    """Raises unless the file is a step that this version can restore."""
    root = mapping_of(manifest.root) or {}
    header = mapping_of(root.get(HEADER)) or {}
    if "version" not in header:
        raise MismatchError(
            f"{manifest.uri} was not written by a CheckpointManager. Load it with load_into, and "
            "give the manager a folder of its own."
        )
    if header["version"] != VERSION:
        raise UnsupportedFormatError(
            f"{manifest.uri} is a step of format version {quoted(header['version'])}, and this "
            f"shardload reads version {VERSION}. Upgrade shardload."
        )
    ancestors, extra = mapping_of(header.get("ancestors")), mapping_of(header.get("extra", {}))
    values = root.get(STEP), header.get("id"), header.get("world_size"), root.get(OPTIMIZERS)
    if (
        ancestors is None
        or extra is None
        or [*map(type, values)] != [int, str, int, list]
        or any((type(key), type(step)) != (str, int) for key, step in ancestors.items())
        or any(mapping_of(root.get(key)) is None for key in (MODEL, STATE, RANKS))
    ):
        raise not_as_written(manifest.uri)
    return Header(root[STEP], header["id"], header["world_size"], ancestors, extra)


def not_as_written(uri: str) -> UnsupportedFormatError:
    return UnsupportedFormatError(
        f"{uri} lacks some of what a CheckpointManager writes, so another program has changed it. "
        "Load it with load_into."
    )


def read_header(location: Location, config: Config | None = None) -> Header:
    """In this process alone. It reads no tensor data, and runs no code."""
    reading = ParseOptions(weights_only=False)
    options = LoadOptions(location, reading, Selection(), config or Config(), progress=False)
    return run(options, Channel(), lambda opened: header_of(opened.manifest), head_start=None)

"""Which checkpoint a folder stands for."""

import re
from collections.abc import Callable, Iterator
from typing import Any

from shardload._base.config import KIB
from shardload._base.errors import UnsupportedFormatError, damaged
from shardload._base.text import quoted
from shardload._formats import listing, shard_files, single_file
from shardload._formats.cached_file import CachedFile
from shardload._formats.dcp import folder as dcp
from shardload._formats.dcp import hugging_face, metadata
from shardload._formats.discovery import trainer_state
from shardload._formats.listing import LATEST, METADATA, SUFFIXES, WELL_KNOWN, Listing
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.ranks import files as rank_files
from shardload._formats.zero import folder as zero

# Reads a checkpoint that is many files with no index.
FileSet = Callable[[ManifestBuilder, Listing], Any]

# With a variant, transformers writes "model.safetensors.index.fp16.json".
INDEX = re.compile(r"[^.].*\.index(\.[^.]+)?\.json")
_MOST_SUBFOLDERS = 16
_SHARD = re.compile(r"[0-9]-of-(?!0*1\.)[0-9]")


def claims(builder: ManifestBuilder, folder: Listing) -> Iterator[tuple[str, FileSet | None]]:
    """What the folder may stand for, the best claim first. None stands for the file of that name.

    A claim is passed over only if it turns out to hold no weights.
    """
    for name in WELL_KNOWN:
        if name in folder.files and (name != METADATA or _is_dcp(builder, folder)):
            yield name, None
    for pattern, matches, read in (
        ("__*.metadata", dcp.RANK_METADATA.fullmatch, dcp.read_of_each_rank),
        ("shard-*.safetensors", hugging_face.SHARD.fullmatch, hugging_face.read),
        ("zero_pp_rank_*", zero.RANK_FILE.fullmatch, zero.read),
    ):
        if any(map(matches, folder.files)):
            yield pattern, read
    found = candidates(folder)
    weights = [name for name in found if not trainer_state.is_named(name)]
    if len(weights) == 1 and weights[0] not in WELL_KNOWN and not lone_shards(folder):
        yield weights[0], found[weights[0]]
    if has_latest(builder, folder):
        yield LATEST, None
    elif not weights and len(found) == 1:
        yield from found.items()


def candidates(folder: Listing) -> dict[str, FileSet | None]:
    """The indexes or, without any, the files and the sets of ranks' files, going by their names."""
    if indexes := list(filter(INDEX.fullmatch, folder.files)):
        return dict.fromkeys(indexes)
    names = checkpoint_files(folder)
    found: dict[str, FileSet | None] = {}
    for family in rank_files.families(names):
        found[family.pattern] = family.read
        names = [name for name in names if family.rank_of(name) is None]
    return found | dict.fromkeys(names)


def checkpoint_files(folder: Listing) -> list[str]:
    return [name for name in folder.files if name.endswith(SUFFIXES) and name[0] != "."]


def lone_shards(folder: Listing) -> list[str]:
    """Hugging Face shards that have no index."""
    found = candidates(folder).items()
    return [name for name, read in found if read is None and _SHARD.search(name)]


def has_dcp_data(folder: Listing) -> bool:
    return any(name.endswith(".distcp") for name in folder.files)


def subfolders(folder: Listing) -> list[str]:
    return [name for name in folder.folders if name[0] != "."]


def has_checkpoints_below(builder: ManifestBuilder, folder: Listing, depth: int = 2) -> bool:
    """Going by names alone. With too many subfolders to look into, it is assumed."""
    if len(names := subfolders(folder)) > _MOST_SUBFOLDERS:
        return True
    below = (listing.of(builder, builder.inside(folder.path, name)) for name in names)
    return any(
        has_checkpoint(each) or (depth > 1 and has_checkpoints_below(builder, each, depth - 1))
        for each in below
        if each
    )


def has_checkpoint(folder: Listing) -> bool:
    """Going by names alone, and finished or not."""
    return has_dcp_data(folder) or not all(map(trainer_state.is_named, candidates(folder)))


def _is_dcp(builder: ManifestBuilder, folder: Listing) -> bool:
    """Other programs write a `.metadata` too. Beside DCP's data, it is DCP's however damaged."""
    if has_dcp_data(folder):
        return True
    return metadata.matches(builder.peek(builder.inside(folder.path, METADATA)).head())


def has_latest(builder: ManifestBuilder, folder: Listing) -> bool:
    """Not so where a checkpoint, or a link to one, is called `latest`."""
    if LATEST not in folder.files:
        return False
    head = builder.peek(builder.inside(folder.path, LATEST)).head()
    return not (single_file.matches(head) or metadata.matches(head) or head.startswith(b"{"))


def name_in(latest: CachedFile) -> str:
    """That of a step's folder, which DeepSpeed wrote into `latest`."""
    text = latest.read(0, min(latest.size, KIB)).decode("utf-8-sig", "replace").strip()
    if not text or not text.isprintable() or "\N{REPLACEMENT CHARACTER}" in text or len(text) > 255:
        raise damaged(latest.name, "it should hold a folder's name, as one line of UTF-8")
    return shard_files.relative_path(latest.name, text)


def named_by(builder: ManifestBuilder, latest: CachedFile) -> Listing:
    step = name_in(latest)
    if (found := listing.of(builder, builder.beside(latest, step))) is None:
        raise UnsupportedFormatError(
            f"{latest.name} names the folder {quoted(step)}, which is not beside it. "
            "Copy that folder too, or pass another step's folder."
        )
    return found

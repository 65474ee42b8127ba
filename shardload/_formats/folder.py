"""Which checkpoint a folder stands for."""

import re
from collections.abc import Callable
from typing import Any

from shardload._base.config import KIB
from shardload._base.errors import UnsupportedFormatError, damaged
from shardload._base.text import listed, quoted
from shardload._formats import listing, shard_files
from shardload._formats.cached_file import CachedFile
from shardload._formats.dcp import folder as dcp
from shardload._formats.dcp import hugging_face
from shardload._formats.listing import LATEST, SUFFIXES, WELL_KNOWN, Listing
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.ranks import files as rank_files
from shardload._formats.zero import folder as zero

# Reads a checkpoint that is many files with no index.
FileSet = Callable[[ManifestBuilder, Listing], Any]

# With a variant, transformers writes "model.safetensors.index.fp16.json".
INDEX = re.compile(r"[^.].*\.index(\.[^.]+)?\.json")
# What trainers save beside the weights.
_BESIDE_WEIGHTS = re.compile(
    r"(optim(izer)?|scheduler|scaler|rng_state|training_args|extra_state)([_.-].*)?"
)


def candidates(folder: Listing) -> dict[str, FileSet | None]:
    """The checkpoints that have the best claim, by name. None stands for the file of that name."""
    for name in WELL_KNOWN:
        if name in folder.files:
            return {name: None}
    for pattern, matches, read in (
        ("__*.metadata", dcp.RANK_METADATA.fullmatch, dcp.read_of_each_rank),
        ("shard-*.safetensors", hugging_face.SHARD.fullmatch, hugging_face.read),
        ("zero_pp_rank_*", zero.RANK_FILE.fullmatch, zero.read),
    ):
        if any(map(matches, folder.files)):
            return {pattern: read}
    if indexes := list(filter(INDEX.fullmatch, folder.files)):
        return dict.fromkeys(indexes)
    names = [name for name in folder.files if name.endswith(SUFFIXES) and name[0] != "."]
    found: dict[str, FileSet | None] = {}
    for family in rank_files.families(names):
        found[family.pattern] = family.read
        names = [name for name in names if family.rank_of(name) is None]
    found |= dict.fromkeys(names)
    weights = {name: read for name, read in found.items() if not _BESIDE_WEIGHTS.fullmatch(name)}
    if len(weights) != 1 and LATEST in folder.files:
        return {LATEST: None}
    return weights or found


def choose(folder: Listing) -> tuple[str, FileSet | None]:
    found = candidates(folder)
    shards = [name for name, read in found.items() if read is None and "-of-" in name]
    if len(found) == 1 and not shards:
        return next(iter(found.items()))
    if any(name.endswith(".distcp") for name in folder.files):
        problem = "Distributed Checkpoint shards but no .metadata, so the save did not finish"
        advice = "Use an earlier checkpoint"
    elif shards:
        problem, advice = f"shards ({listed(shards)}) but no index", "Copy the whole folder"
    elif found:
        problem = f"several checkpoints: {listed(found)}"
        advice = "Name one in the URI or, for a Ray Train checkpoint, with filename="
    elif folders := [name for name in folder.folders if name[0] != "."]:
        problem = f"no checkpoint of its own, but with the folders {listed(folders)}"
        numbered = [name for name in folders if name[-1].isdigit()]
        advice = "Pass the one that holds the checkpoint"
        if numbered:
            advice += f"; the last by number is {quoted(numbered[-1])}"
    else:
        problem = f"no checkpoint; it holds {listed(folder.files) or 'no files'}"
        advice = "Pass the path of the checkpoint itself"
    raise UnsupportedFormatError(f"{folder.name} is a folder with {problem}. {advice}.")


def named_by(builder: ManifestBuilder, latest: CachedFile) -> Listing:
    """The step's folder whose name DeepSpeed wrote into `latest`."""
    text = latest.read(0, min(latest.size, KIB)).decode("utf-8-sig", "replace").strip()
    if not text or not text.isprintable() or "\N{REPLACEMENT CHARACTER}" in text or len(text) > 255:
        raise damaged(latest.name, "it should hold a folder's name, as one line of UTF-8")
    step = shard_files.relative_path(latest.name, text)
    if (found := listing.of(builder, builder.beside(latest, step))) is None:
        raise UnsupportedFormatError(
            f"{latest.name} names the folder {quoted(text)}, which is not beside it. "
            "Copy that folder too, or pass another step's folder."
        )
    return found

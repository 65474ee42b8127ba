"""Says what a file is a part of, when it is only one of a checkpoint's files."""

import re
from collections.abc import Iterable
from typing import Any

from shardload._base.errors import UnsupportedFormatError
from shardload._base.text import quoted
from shardload._formats.dcp import folder as dcp
from shardload._formats.dcp import hugging_face
from shardload._formats.listing import WELL_KNOWN
from shardload._formats.ranks import files as rank_files
from shardload._formats.ranks import sharded_tensors
from shardload._formats.tiling import tiles
from shardload._formats.zero import folder as zero
from shardload._types.tree import Global, nodes_in

_BY_NAME = (
    (dcp.DATA_FILE, "a Distributed Checkpoint"),
    (dcp.RANK_METADATA, "a Distributed Checkpoint"),
    (hugging_face.SHARD, "a Distributed Checkpoint in Hugging Face form"),
    (zero.RANK_FILE, "a DeepSpeed ZeRO checkpoint"),
    (zero.MODEL_FILE, "a DeepSpeed checkpoint"),
    (zero.LAYER_FILE, "a DeepSpeed checkpoint"),
    (re.compile(r".*[-_.]\d+-of-(?!0*1\.)\d+\..*"), "a sharded Hugging Face checkpoint"),
)


def describe(name: str, root: Any = None, used: Iterable[Global] = ()) -> str | None:
    """A phrase to follow "is", from the file's own name, its tree and the classes that it uses."""
    if zero.MODEL_FILE.fullmatch(name) and zero.is_whole_model(root):
        return None
    for pattern, whole in _BY_NAME:
        if pattern.fullmatch(name):
            return f"one file of {whole}. Pass its folder to read the whole"
    is_sharded = any(map(sharded_tensors.is_sharded_class, used)) and not _is_whole(name, root)
    family = rank_files.family_of(name)
    if family and family.world == 1:
        return None
    if family and (is_sharded or family.world):
        return (
            f"rank {family.rank_of(name)}'s file of a checkpoint with a file for each rank. Pass "
            "its folder, or its name with * for the rank, to read the whole"
        )
    if is_sharded:
        return (
            "one rank's part of sharded tensors. To read the whole, pass a folder with every "
            "rank's file, named like model_rank_0.pt"
        )
    return None


def _is_whole(name: str, root: Any) -> bool:
    """Whether it has all of each sharded tensor, as the only rank's file does."""
    nodes = filter(sharded_tensors.is_sharded, nodes_in(root))
    try:
        parts = [sharded_tensors.local_pieces(name, "", node) for node in nodes]
    except UnsupportedFormatError:
        return False
    return all(tiles(part.shape, [piece.box for piece in part.pieces]) for part in parts)


def among_models(name: str, names: Iterable[str]) -> str | None:
    """Accelerate saves a second model beside `model.safetensors` as `model_1.safetensors`."""
    stem, _, suffix = name.rpartition(".")
    if name in WELL_KNOWN and (second := f"{stem}_1.{suffix}") in names:
        return (
            f"the first of several models in its folder. Pass {quoted(name)}, {quoted(second)} "
            "and any others one at a time"
        )
    return None

"""A local folder for a tokenizer, a processor or a config."""

import os
from dataclasses import replace

from shardload._base.config import MIB
from shardload._distributed.channel import Channel
from shardload._export import model_files
from shardload._formats.cached_file import in_parallel
from shardload._formats.discovery.folder import INDEX
from shardload._hosts.transformers import folder
from shardload._read.options import LoadOptions
from shardload._snapshot import snapshots
from shardload._snapshot.headers import holds_tensors
from shardload._storage.source import Source

_MOST_SUBFOLDERS = 16
_LARGEST = 256 * MIB  # the largest tokenizers take under 40 MiB


def path_for(asked: LoadOptions) -> str:
    """A tokenizer goes back to its files when it is saved, so a copy must outlive the call."""
    location, file = folder.split(asked.location, asked.config, Channel())
    named = [file] if file and file.endswith(".json") and not INDEX.fullmatch(file) else []
    if location.scheme == "file":
        return os.path.join(location.uri, *named)
    with Source(location, asked.config) as source:
        names = [*_names(source), *named]
    copy = snapshots.take(replace(asked, location=location), _is_too_large, names=names)
    return os.path.join(copy.path, *named)


def _names(source: Source) -> list[str]:
    """A processor keeps its further templates and tokenizers in subfolders."""
    top = folder.names_in(source, "")
    if not top or len(top) > folder.MOST_FURTHER_FILES + sum(map(folder.is_main_weights, top)):
        return [*model_files.NAMES, *(name for name in top if name.endswith(".py"))]
    below = [n for n in top if n.endswith("/") and not n.startswith("checkpoint-")]
    below = below if len(below) <= _MOST_SUBFOLDERS else []
    listings = in_parallel(source, lambda name: folder.names_in(source, name), below)
    names = top + [n for each in listings if len(each) <= folder.MOST_FURTHER_FILES for n in each]
    return [
        name
        for name in names
        if not (name.endswith("/") or folder.may_be_weights(name))
        if name.endswith(".safetensors") or not holds_tensors(name)
    ]


def _is_too_large(name: str, size: int) -> bool:
    return size > _LARGEST

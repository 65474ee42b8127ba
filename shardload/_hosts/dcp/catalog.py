"""Any checkpoint as `dcp.load` sees one: flat names, each of a tensor or of another value."""

import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)

from shardload._base.errors import (
    CorruptCheckpointError,
    IncompleteLoadError,
    MismatchError,
    SourceChangedError,
)
from shardload._base.pausing import gc_paused
from shardload._base.text import quoted
from shardload._distributed.channel import Channel
from shardload._formats import listing, small_files
from shardload._formats.dcp import metadata as dcp_metadata
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._read.checkpoint import run
from shardload._read.options import LoadOptions
from shardload._rebuild.builder import Builder
from shardload._rebuild.resolver import Resolver
from shardload._storage.cache.source import CachingSource
from shardload._types.geometry import Shape
from shardload._types.manifest import File, Manifest, Path, TensorInfo
from shardload._types.tree import Call, mapping_of

# Fields of `.metadata` that say where things are. The others go to the planner as they were saved.
_DESCRIBED_ANEW = ("state_dict_metadata", "storage_data", "storage_meta")
_TENSOR_KINDS = ("dense", "subclass", "sparse", "quantized", "meta")
_NO_METADATA = (FileNotFoundError, NotADirectoryError, PermissionError)


@dataclass(frozen=True)
class Catalog:
    metadata: Metadata
    paths: dict[str, Path]  # where each name is in the manifest's tree
    files: tuple[File, ...]  # those that it was made from
    tensors: dict[str, Any] | None = None  # if it was made from a manifest

    def require_unchanged(self, manifest: Manifest) -> None:
        now = {(file.name, file.size, file.version) for file in manifest.files}
        for file in self.files:
            if (file.name, file.size, file.version) not in now:
                raise SourceChangedError(
                    f"{file.name} was replaced after the load had been planned. Load it again."
                )
        # Only the second reading of a header is held against the store's checksum.
        if self.tensors is not None and self.tensors != _summary(manifest):
            raise IncompleteLoadError(
                f"{manifest.uri}: two readings of its header differ, so one was damaged on the "
                "way. Load it again."
            )

    def node(self, manifest: Manifest, name: str) -> Any:
        if name not in self.paths:
            raise MismatchError(f"{manifest.uri} lacks {quoted(name)}, which the planner asks for.")
        node = manifest.root
        for key in self.paths[name]:
            node = (_mapping(node) or node)[key]
        return node

    def renamed(self, uri: str, strip_prefix: str, add_prefix: str) -> "Catalog":
        if not (strip_prefix or add_prefix):
            return self
        saved_as: dict[str, str] = {}
        for old in self.paths:
            new = add_prefix + old.removeprefix(strip_prefix)
            if saved_as.setdefault(new, old) != old:
                raise MismatchError(
                    f"{uri}: strip_prefix={quoted(strip_prefix)} gives {quoted(saved_as[new])} and "
                    f"{quoted(old)} one name. Load it without."
                )
        described = self.metadata.state_dict_metadata
        metadata = replace(
            self.metadata,
            state_dict_metadata={new: described[old] for new, old in saved_as.items()},
            planner_data={new: (new,) for new in saved_as},
        )
        return replace(
            self, metadata=metadata, paths={n: self.paths[o] for n, o in saved_as.items()}
        )


def read_catalog(options: LoadOptions) -> Catalog:
    """Without a word to other ranks: programs call `read_metadata` on one rank alone."""
    options = replace(options, reading=replace(options.reading, names_only=True))
    # After damage, the manifest's reader tries again, and tells the store's from the file's.
    with (
        suppress(*_NO_METADATA, CorruptCheckpointError),
        CachingSource(options.location, options.config) as source,
    ):
        if found := _of_metadata_file(ManifestBuilder(source, options.reading)):
            return found
    return run(options, Channel(), lambda opened: _of_manifest(opened.manifest), head_start=None)


def _of_metadata_file(builder: ManifestBuilder) -> Catalog | None:
    """One object, where a manifest would have every rank open every rank's file."""
    location = builder.source.location
    if location.handle is not None or listing.looks_like_a_file(path := location.path):
        return None
    cached = builder.peek(builder.inside(path, ".metadata"))
    if not dcp_metadata.matches(cached.head()):
        return None
    dcp_metadata.fetch(builder, cached)
    small_files.confirm_all(builder)
    entries, fields = dcp_metadata.parse_with_fields(builder, cached)
    described = {
        entry.name: _tensor(entry.whole.dtype, entry.whole.shape) if entry.whole else _value()
        for entry in entries
    }
    build = Builder(Resolver(cached.name, builder.reading.weights_only), {}, [], "cpu").build
    metadata = Metadata(described, storage_meta=_storage_meta(location.name))
    vars(metadata).update(build({k: v for k, v in fields.items() if k not in _DESCRIBED_ANEW}))
    return Catalog(metadata, {entry.name: entry.path for entry in entries}, (cached.file,))


@gc_paused()
def _of_manifest(manifest: Manifest) -> Catalog:
    if _mapping(manifest.root) is None:
        raise MismatchError(
            f"{manifest.uri} holds no dict, so dcp.load has no names to find. Use shardload.load."
        )
    tensors = {id(t.node): t for t in manifest.tensors.values() if t.kind in _TENSOR_KINDS}
    metadata = Metadata({}, planner_data={}, storage_meta=_storage_meta(manifest.uri))
    paths: dict[str, Path] = {}
    for path, labels, node in _leaves(manifest.root, tensors, (), (), frozenset()):
        if (name := ".".join(map(str, labels))) in paths:
            raise MismatchError(
                f"{manifest.uri} holds two values that dcp.load would both call {quoted(name)}. "
                "Use shardload.load."
            )
        info = tensors.get(id(node))
        described = _tensor(info.dtype, info.shape) if info and info.dtype else _value()
        metadata.state_dict_metadata[name], metadata.planner_data[name] = described, labels
        paths[name] = path
    return Catalog(metadata, paths, manifest.files, _summary(manifest))


def _summary(manifest: Manifest) -> dict[str, Any]:
    return {name: (info.shape, info.dtype) for name, info in manifest.tensors.items()}


def _leaves(
    node: Any, tensors: dict[int, TensorInfo], path: Path, labels: Path, above: frozenset[int]
) -> Iterator[tuple[Path, Path, Any]]:
    """As torch flattens a state dict: every mapping, and each list with a mapping or a tensor."""
    members: list[tuple[Any, Any, Any]]
    if id(node) in above:  # a cycle, whose values all have a name already
        return
    if (mapping := _mapping(node)) is not None:
        members = [(key, str(key), child) for key, child in mapping.items()]
    elif type(node) is list and _is_flattened(node, tensors, set()):
        members = [(index, index, child) for index, child in enumerate(node)]
    else:
        yield path, labels, node
        return
    above |= {id(node)}
    for key, label, child in members:
        yield from _leaves(child, tensors, (*path, key), (*labels, label), above)


def _is_flattened(node: Any, tensors: dict[int, TensorInfo], seen: set[int]) -> bool:
    if type(node) is not list:
        return id(node) in tensors or _mapping(node) is not None
    if id(node) in seen:
        return False
    seen.add(id(node))
    return any(_is_flattened(child, tensors, seen) for child in node)


def _mapping(node: Any) -> dict[Any, Any] | None:
    if type(node) is Call and node.items is None:
        if node.path == "collections.Counter" and node.args:  # such as a scheduler's milestones
            node = node.args[0]
        elif node.path == "collections.OrderedDict" and not node.args:
            return {}
    items = mapping_of(node)
    return None if items is None or any(type(key) is Call for key in items) else items


def _tensor(dtype: torch.dtype, shape: Shape) -> TensorStorageMetadata:
    """One chunk, however it was saved. The engine finds the pieces, and plans stay small."""
    whole = ChunkStorageMetadata(torch.Size([0] * len(shape)), torch.Size(shape))
    return TensorStorageMetadata(TensorProperties(dtype), torch.Size(shape), [whole])


def _value() -> TensorStorageMetadata | BytesStorageMetadata:
    return BytesStorageMetadata()


def _storage_meta(name: str) -> StorageMeta:
    return StorageMeta(checkpoint_id=name, load_id=str(uuid.uuid4()))

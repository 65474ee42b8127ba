"""Named tensors as one safetensors file, or as a folder of shards with an index."""

import secrets
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shardload._base.errors import LimitError, MismatchError
from shardload._base.text import listed
from shardload._distributed.channel import Channel
from shardload._formats.hugging_face import hf_shards
from shardload._formats.hugging_face.hf_shards import INDEX, LONE_FILE, SHARD, ShardEntry
from shardload._formats.listing import METADATA
from shardload._storage.sink import Sink
from shardload._types.file_layout import FileLayout, Gap, Key
from shardload._types.upload import Staged
from shardload._write.catalog import Catalog
from shardload._write.contents import Arriving, Contents
from shardload._write.folder_commit import FolderCommit, named_by_index
from shardload._write.shares import Share, share_of

_FIRST_SAVE = "0" * 16
_USE_TORCH = "or save a torch file, which holds anything"


def shares_of(uri: str, tensors: object) -> dict[Key, Share]:
    """The format has no ties and no views, so each name gets its own elements."""
    if not isinstance(tensors, Mapping):
        raise MismatchError(
            f"{uri}: safetensors holds a dict of tensors, not a {type(tensors).__name__}. "
            f"Pass one, such as a state_dict(), {_USE_TORCH}."
        )
    refused = {
        str(name): type(value).__name__ if isinstance(name, str) else "a name that is not text"
        for name, value in tensors.items()
        if not (isinstance(name, str) and isinstance(value, torch.Tensor))
    }
    _refuse(uri, refused)
    # An Enum's member is text too, but all ranks must be able to unpickle a name.
    return {str.__str__(name): share_of(uri, name, tensor) for name, tensor in tensors.items()}


def _refuse(uri: str, reasons: Mapping[str, str]) -> None:
    if reasons:
        raise MismatchError(
            f"{uri}: safetensors cannot hold {listed(reasons)} "
            f"({', '.join(dict.fromkeys(reasons.values()))}). Pass a flat dict of tensors without "
            f"them, {_USE_TORCH}."
        )


class TensorFile(Contents):
    def __init__(
        self, uri: str, shares: dict[Key, Share], arriving: Arriving | None = None
    ) -> None:
        super().__init__(shares, arriving)
        self._uri = uri
        if sys.byteorder == "big" and not arriving:
            raise MismatchError(
                f"{uri}: safetensors is little-endian, and this machine is not. "
                "Save a torch file, and export that."
            )
        entries = _entries(shares)
        _refuse(uri, {e.name: why for e in entries if (why := hf_shards.refusal(e))})

    def lay_out(self, catalog: Catalog, channel: Channel) -> list[FileLayout]:
        entries = _entries(catalog.records)
        if not hf_shards.fit_one_header(entries):
            raise LimitError(
                f"{self._uri}: the names of {len(entries)} tensors do not fit in one safetensors "
                "header. Save them as shards, with format='safetensors' and max_shard_size."
            )
        return [hf_shards.layout("", hf_shards.aligned(entries))]


class TensorFolder(TensorFile):
    """Rank 0's arguments count, but for `shares`. `small_files` are committed with the shards."""

    def __init__(
        self,
        uri: str,
        shares: dict[Key, Share],
        most_bytes: int,
        *,
        overwrite: bool = False,
        small_files: Mapping[str, bytes] | None = None,
        arriving: Arriving | None = None,
    ) -> None:
        super().__init__(uri, shares, arriving)
        self._most_bytes, self._overwrite = most_bytes, overwrite
        self._small_files = dict(small_files or {})
        self._present: set[str] = set()

    def shards(self, entries: list[ShardEntry]) -> dict[str, list[ShardEntry]]:
        """By file name, each file's tensors in the order of their data."""
        shards = hf_shards.shards_of(entries, self._most_bytes)
        return {name: hf_shards.aligned(shard) for name, shard in shards.items()}

    def lay_out(self, catalog: Catalog, channel: Channel) -> list[FileLayout]:
        if not catalog.records:
            raise MismatchError(f"{self._uri}: there are no tensors to save. Pass at least one.")
        return channel.from_leader(lambda: self._files(_entries(catalog.records)))

    def _files(self, entries: list[ShardEntry]) -> list[FileLayout]:
        small = [small_file(name, data) for name, data in self._small_files.items()]
        # Only a save that replaces another needs a mark of its own. The rest are reproducible.
        save = secrets.token_hex(8) if self._overwrite else _FIRST_SAVE
        shards = self.shards(entries)
        if self._has_shards():
            shards = {hf_shards.with_id(name, save): shard for name, shard in shards.items()}
        files = [hf_shards.layout(name, shard, save) for name, shard in shards.items()]
        return [*files, *small, small_file(INDEX, hf_shards.index(entries, shards))]

    def _has_shards(self) -> bool:
        """Then the usual names are, or once were, another save's."""
        return INDEX in self._present or any(map(SHARD.fullmatch, self._present))

    def look_at(self, sink: Sink) -> None:
        self._present = set(sink.names())
        self._check_weights(sink, self._present)

    def _check_weights(self, sink: Sink, present: set[str]) -> None:
        if METADATA in present and any(name.endswith(".distcp") for name in present):
            raise FileExistsError(
                f"{self._uri} holds a DCP checkpoint, which a load would take in place of the new "
                "one. Give a new folder."
            )
        heads, shards = present & {LONE_FILE, INDEX}, set(filter(SHARD.fullmatch, present))
        if not self._overwrite and (heads or shards):
            raise FileExistsError(
                f"{self._uri} already holds {listed(sorted(heads | shards), 3)}. "
                "Pass overwrite=True, or give a new folder."
            )
        named = named_by_index(sink) & present if INDEX in present else set()
        if left := (shards ^ named) - heads:
            warnings.warn(
                f"{self._uri} also holds {listed(sorted(left), 3)}, which this save neither uses "
                "nor removes. Move them away, since some loaders read every file in a folder.",
                stacklevel=1,
            )

    def may_replace(self, name: str) -> bool:
        if name == INDEX:
            # If one has appeared since, whoever replaces it may remove shards of the usual names.
            return self._has_shards()
        first, slash, _ = name.partition("/")
        return not SHARD.fullmatch(name) and bool(self._present & {first + slash, LONE_FILE, INDEX})

    def commit(self, sink: Sink, files: Sequence[Staged]) -> None:
        FolderCommit(sink, files, self._overwrite).run()


def _entries(records: Mapping[Key, Any]) -> list[ShardEntry]:
    return [ShardEntry(str(name), r.dtype, r.shape) for name, r in records.items()]


def small_file(name: str, data: bytes) -> FileLayout:
    return FileLayout(name, [], [Gap(0, data)])

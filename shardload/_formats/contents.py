"""From a path to the tree of the checkpoint that it stands for."""

from typing import Any, NamedTuple

from shardload._base.errors import (
    CorruptCheckpointError,
    UnsafeCheckpointError,
    UnsupportedFormatError,
)
from shardload._formats import folder, hf_index, listing, part_of, single_file
from shardload._formats.cached_file import CachedFile
from shardload._formats.dcp import folder as dcp
from shardload._formats.dcp import metadata
from shardload._formats.listing import LATEST, Listing
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.ranks import files as rank_files


class Contents(NamedTuple):
    name: str  # of the file or folder, as it may be shown
    format: str
    root: Any
    part_of: str | None = None


def of_named_file(builder: ManifestBuilder, cached: CachedFile) -> Contents:
    """A file that the caller named, which may be only a part of a checkpoint."""
    base = builder.source.store.split(cached.file.path)[1]
    whole = part_of.describe(base)
    if dcp.DATA_FILE.fullmatch(base):  # its first item would pass for all of it
        raise UnsupportedFormatError(f"{cached.name} is {whole}.")
    try:
        contents = of_file(builder, cached)
    except (UnsafeCheckpointError, CorruptCheckpointError) as error:
        is_expected = type(error) is UnsafeCheckpointError or dcp.RANK_METADATA.fullmatch(base)
        if whole is None or not is_expected:
            raise
        raise type(error)(f"{cached.name} is {whole}. On its own: {error}") from None
    return contents._replace(part_of=part_of.describe(base, builder.globals))


def of_file(builder: ManifestBuilder, cached: CachedFile) -> Contents:
    head = cached.head()
    if single_file.matches(head):
        root = single_file.read(builder, cached)
    elif metadata.matches(head):
        root = dcp.read(builder, cached)
    # Past a byte order mark, blank lines, and the zero bytes of UTF-16.
    elif head.lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n").startswith(b"{"):
        root = hf_index.read(builder, cached)
    elif builder.source.store.split(cached.file.path)[1] == LATEST:
        return of_folder(builder, folder.named_by(builder, cached), follow=False)
    else:
        root = single_file.read(builder, cached)  # says what it is instead
    return Contents(cached.name, builder.format, root)


def of_folder(builder: ManifestBuilder, found: Listing, *, follow: bool = True) -> Contents:
    name, read_set = folder.choose(found)
    if read_set:
        root = read_set(builder, found)
        return Contents(found.name, builder.format, root)
    path = builder.inside(found.path, name)
    if name != LATEST:
        return of_file(builder, builder.open(path))
    if not follow:
        raise UnsupportedFormatError(
            f"{found.name} is named by a 'latest' file, but holds only another. "
            "Pass a step's folder."
        )
    # Not pinned: training may move `latest` on while this step is read.
    return of_file(builder, builder.peek(path))


def of_rank_pattern(builder: ManifestBuilder, path: str) -> Contents | None:
    """The files that a path like "optim_world_size_8_rank_*.pt" stands for, if it is one."""
    store = builder.source.store
    parent, pattern = store.split(path)
    if (family := rank_files.family_for(pattern)) is None:
        return None
    found = listing.of(builder, parent) or Listing(parent, store.name(parent), [], [], False)
    if found.is_complete:
        if all(family.rank_of(name) is None for name in found.files):
            return None
    elif not builder.exists(store.join(parent, family.name_of(0))):
        return None
    root = family.read(builder, found)
    return Contents(store.name(path), builder.format, root)

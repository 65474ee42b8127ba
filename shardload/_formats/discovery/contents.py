"""From a path to the tree of the checkpoint that it stands for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from shardload._base.errors import (
    CorruptCheckpointError,
    UnsafeCheckpointError,
    UnsupportedFormatError,
)
from shardload._formats import listing, single_file
from shardload._formats.cached_file import CachedFile
from shardload._formats.dcp import folder as dcp
from shardload._formats.dcp import metadata
from shardload._formats.discovery import folder, folder_errors, part_of, trainer_state
from shardload._formats.discovery.folder import FileSet
from shardload._formats.hugging_face import hf_index
from shardload._formats.listing import LATEST, METADATA, WELL_KNOWN, Listing
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.pickles.tensors import parsing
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
        return of_file(builder, cached)
    except (UnsafeCheckpointError, CorruptCheckpointError) as error:
        is_expected = type(error) is UnsafeCheckpointError or dcp.RANK_METADATA.fullmatch(base)
        if whole is None or not is_expected:
            raise
        raise type(error)(f"{cached.name} is {whole}. On its own: {error}") from None


def of_file(builder: ManifestBuilder, cached: CachedFile) -> Contents:
    with parsing(cached.name, "it"):
        return _of_file(builder, cached)


def _of_set(builder: ManifestBuilder, found: Listing, read_set: FileSet) -> Contents:
    with parsing(found.name, "what it holds"):
        root = read_set(builder, found)
    return Contents(found.name, builder.format, root)


def _of_file(builder: ManifestBuilder, cached: CachedFile) -> Contents:
    head, base = cached.head(), builder.source.store.split(cached.file.path)[1]
    whole = None
    if single_file.matches(head):
        root = single_file.read(builder, cached)
        whole = part_of.describe(base, root, builder.globals)
    elif metadata.matches(head):
        root = dcp.read(builder, cached)
        whole = part_of.describe(base)
    # Past a byte order mark, blank lines, and the zero bytes of UTF-16.
    elif head.lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n").startswith(b"{"):
        root = hf_index.read(builder, cached)
    elif base == LATEST:
        return of_folder(builder, folder.named_by(builder, cached), follow=False)
    else:
        root = single_file.read(builder, cached)  # says what it is instead
    return Contents(cached.name, builder.format, root, whole)


def of_folder(builder: ManifestBuilder, found: Listing, *, follow: bool = True) -> Contents:
    """The folder's weights, or an error that lists the candidates."""
    passed: dict[str, str] = {}
    if contents := weights_in(builder, found, passed, follow=follow):
        return contents
    raise folder_errors.no_choice(builder, found, passed, weights_in)


def weights_in(
    builder: ManifestBuilder, found: Listing, passed: dict[str, str], *, follow: bool = True
) -> Contents | None:
    """Adds each file that was tried and passed over to `passed`, with what it holds."""
    for name, read_set in folder.claims(builder, found):
        if name == LATEST and not follow:
            raise UnsupportedFormatError(
                f"{found.name} is named by a 'latest' file, but holds only another. "
                "Pass a step's folder."
            )
        try:
            contents = _of_claim(builder, found, name, read_set)
        except _PassedOver as holding:
            passed[name] = str(holding)
        except UnsupportedFormatError as error:
            raise folder_errors.with_the_others(error, found, name) from None
        else:
            whole = contents.part_of or part_of.among_models(name, found.files)
            return contents._replace(part_of=whole)
    return None


class _PassedOver(Exception):
    """A file is not what its folder stands for."""


def _of_claim(
    builder: ManifestBuilder, found: Listing, name: str, read_set: FileSet | None
) -> Contents:
    def read() -> Contents:
        if read_set:
            return _of_set(builder, found, read_set)
        return of_file(builder, builder.open(builder.inside(found.path, name)))

    if name == LATEST:  # not pinned: training may move it on while this step is read
        return of_file(builder, builder.peek(builder.inside(found.path, name)))
    # The whole folder is then one checkpoint, so the caller has named it, whatever it holds.
    if name == METADATA or (read_set and name not in folder.candidates(found)):
        return read()
    try:
        with _tentatively(builder):
            contents = read()
            _require_weights(builder, found, name, contents)
            return contents
    except UnsafeCheckpointError:
        # Nobody should be told to trust a file that is not the weights anyway.
        with _tentatively(builder), builder.without_allowlist():
            _require_weights(builder, found, name, read())
            raise


def _require_weights(
    builder: ManifestBuilder, found: Listing, name: str, contents: Contents
) -> None:
    if contents.part_of:
        raise _PassedOver("is only one part of a checkpoint whose other files are missing")
    own_name = builder.source.store.split(found.path.rstrip("/"))[1]
    if trainer_state.is_named(name) and trainer_state.is_named(own_name):
        return  # "optimizer/optimizer.pt" is what the caller asked for
    holding = trainer_state.holding(contents.root)
    if holding == "no weights":
        raise _PassedOver("holds no weights")
    is_state_dict, is_named = holding == "a state dict", trainer_state.is_named(name)
    if name in WELL_KNOWN or (is_state_dict and not is_named):
        return
    if not is_state_dict and is_named:
        raise _PassedOver("holds no weights")
    if folder.has_dcp_data(found) or folder.has_checkpoints_below(builder, found):
        raise _PassedOver("may not be the weights")


@contextmanager
def _tentatively(builder: ManifestBuilder) -> Iterator[None]:
    """A file that is passed over leaves no trace in the manifest."""
    scalars = builder.format, builder.byteorder, builder.ends_at
    used, unchecked = set(builder.globals), list(builder.unchecked)
    try:
        with builder.undone_on_error():
            yield
    except Exception:
        builder.format, builder.byteorder, builder.ends_at = scalars
        builder.globals, builder.unchecked = used, unchecked
        raise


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
    return _of_set(builder, found, family.read)._replace(name=store.name(path))

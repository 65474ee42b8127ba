"""Whether a set of ranks' files is complete, and all from one save."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from shardload._base.errors import CorruptCheckpointError
from shardload._base.text import listed, quoted
from shardload._formats import single_file
from shardload._formats.listing import Listing
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.torch import torch_zip


class Saved(NamedTuple):
    """What one rank saved."""

    file: str  # without its folder
    name: str  # with it, as it may be shown
    root: Any
    is_checked: bool = False  # its description passed a checksum


def missing(folder: str, names: Sequence[str], more: int = 0) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{folder} is incomplete: it lacks {listed(names)}{f' and {more} more' * bool(more)}. "
        "Copy every rank's files into it, from every node, or use an earlier checkpoint."
    )


def foreign(name: str, cause: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(
        f"{name} does not belong with the files beside it: {cause}. Restore the file that was "
        "saved with them, or remove it if it is left from an earlier save."
    )


def require_ranks(
    builder: ManifestBuilder, folder: Listing, world: int, name_of: Callable[[int], str]
) -> list[str]:
    """The names of the files of ranks 0 to `world`, which must all exist."""
    builder.allow_tensors(folder.name, world)
    present = set(folder.files)

    def exists(name: str) -> bool:
        if folder.is_complete:
            return name in present
        return builder.exists(builder.inside(folder.path, name))

    absent = (name for name in map(name_of, range(world)) if not exists(name))
    if first := list(islice(absent, 8 if folder.is_complete else 1)):
        raise missing(folder.name, first, sum(1 for _ in absent) if folder.is_complete else 0)
    return list(map(name_of, range(world)))


def odd_one_out(values: Sequence[Hashable]) -> tuple[int, int] | None:
    """The positions of a value that differs from most, and of one of those. Ties go to rank 0."""
    [(usual, count)] = Counter(values).most_common(1)
    if count == len(values):
        return None
    return next(at for at, value in enumerate(values) if value != usual), values.index(usual)


def require_same(ranks: Sequence[Saved], values: Sequence[Hashable], what: str) -> None:
    if found := odd_one_out(values):
        odd, usual = found
        cause = f"{what} is not that of {quoted(ranks[usual].file)}"
        if type(values[odd]) is type(values[usual]) is int:
            cause = f"{what} is {values[odd]}, but {values[usual]} in {quoted(ranks[usual].file)}"
        raise foreign(ranks[odd].name, cause)


def read_each(builder: ManifestBuilder, folder: Listing, names: Sequence[str]) -> list[Saved]:
    """Parse whole `torch.save` files, of which the caller will keep a part."""
    cached_files = builder.open_all([builder.inside(folder.path, name) for name in names])
    single_file.prefetch(builder, cached_files)
    stems = {name.rpartition(".")[0]: name for name in names}
    ranks = []
    for name, cached in zip(names, cached_files, strict=True):
        first = len(builder.records)
        with builder.without_allowlist():
            root = single_file.read(builder, cached)
        for record in builder.records[first : first + 1]:
            if (saved_as := stems.get(torch_zip.saved_name(record), name)) != name:
                raise foreign(cached.name, f"it was saved as {quoted(saved_as)}")
        builder.set_aside(name, root)
        ranks.append(Saved(name, cached.name, root, torch_zip.is_checked(builder, first)))
    return ranks

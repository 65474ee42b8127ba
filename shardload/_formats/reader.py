"""From a location to a Manifest: finds the format, and hands the file to its reader."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from shardload._base.config import Config
from shardload._base.text import printable
from shardload._formats import listing, object_checks, small_files
from shardload._formats.discovery import contents, whole_folder
from shardload._formats.discovery.contents import Contents
from shardload._formats.manifest_builder import ManifestBuilder, ParseOptions
from shardload._formats.naming import name_tensors
from shardload._storage import origin
from shardload._storage.source import Source
from shardload._storage.store import require_version
from shardload._types.manifest import Manifest, StoreTraits, TensorInfo
from shardload._types.tree import pieces_of


def read_manifest(source: Source, reading: ParseOptions) -> Manifest:
    """One reading. An error about the content may as well come from a bit flipped on the way."""
    builder, store = ManifestBuilder(source, reading), source.store
    try:
        found = _find(builder, source.location.path)
        tensors = name_tensors(found.name, found.root, builder.config)
        if builder.reading.folder == "all":
            tensors |= _tensors_set_aside(builder, _records_of(tensors.values()))
        elif builder.aside:
            _drop_unused_records(builder, tensors.values())
        checks = object_checks.find(builder)
    except Exception:
        _refuse_stand_ins(builder)
        _confirm(builder)  # its errors also explain bytes that make no sense
        raise
    confirmed = _confirm(builder)
    builder.unchecked += (
        s for path, s in builder.unless_confirmed.items() if path not in confirmed
    )
    disputed = builder.disputed
    return Manifest(
        uri=found.name,
        format=found.format,
        byteorder=builder.byteorder,
        tensors=tensors,
        files=tuple(builder.files),
        records=tuple(builder.records),
        root=found.root,
        globals=frozenset(builder.globals),
        store=StoreTraits(
            store.is_local,
            store.buffers_reads,
            store.is_encrypted,
            source.latency_s,
            source.has_cache,
        ),
        ends_at=builder.ends_at or builder.files[0].size,
        unchecked=tuple(dict.fromkeys(builder.unchecked)),
        part_of=found.part_of,
        all_is_allowed=builder.all_is_allowed,
        object_checks=checks,
        may_be_deep=builder.config.max_nesting > Config.max_nesting,
        disputed={
            name: disputed[part]
            for name, info in (tensors.items() if disputed else ())
            for part in info.parts
            if part in disputed
        },
    )


def _refuse_stand_ins(builder: ManifestBuilder) -> None:
    for cached in builder.seen() if builder.source.store.is_local else ():
        origin.refuse_stand_in(cached.file.path or cached.name)


def _confirm(builder: ManifestBuilder) -> set[str]:
    for file in builder.files:
        require_version(file, builder.source.location.versions)
        builder.source.confirm(file)
    return small_files.confirm_all(builder)


def _find(builder: ManifestBuilder, path: str) -> Contents:
    try:
        cached = builder.open(path)
    except (FileNotFoundError, PermissionError) as error:
        # Without the right to list, a store denies what does not exist, such as a folder's path.
        if matched := contents.of_rank_pattern(builder, path):
            return matched
        is_file = listing.looks_like_a_file(builder.source.store.split(path)[1])
        if isinstance(error, PermissionError) and is_file:
            raise
        if (folder := listing.of(builder, path)) is None:
            raise
    else:
        return contents.of_named_file(builder, cached)
    if builder.reading.folder == "all":
        return whole_folder.read(builder, folder)
    found = contents.of_folder(builder, folder)
    if builder.reading.folder == "main, naming the rest":
        whole_folder.note_what_is_left(builder, folder)
    return found


def _records_of(tensors: Iterable[TensorInfo]) -> set[int]:
    return {p.view.record for info in tensors for part in info.parts for p in pieces_of(part)}


def _tensors_set_aside(
    builder: ManifestBuilder, used: set[int]
) -> Iterator[tuple[str, TensorInfo]]:
    seen: Counter[str] = Counter()
    for label, root in builder.aside:
        seen[label] += 1  # two folders may each have a file of one name
        prefix = f"{label}#{seen[label]}" if seen[label] > 1 else label
        for name, info in name_tensors(printable(label), root, builder.config).items():
            if not _records_of([info]) <= used:
                yield f"{prefix}:{name}", replace(info, name=f"{prefix}:{name}")


def _drop_unused_records(builder: ManifestBuilder, tensors: Iterable[TensorInfo]) -> None:
    """Renumbers the tensors' views in place. The trees that were set aside are then useless."""
    views = {piece.view for info in tensors for part in info.parts for piece in pieces_of(part)}
    numbers = {old: new for new, old in enumerate(sorted({view.record for view in views}))}
    for view in views:
        view.record = numbers[view.record]
    builder.records = [builder.records[old] for old in numbers]
    builder.aside.clear()

"""Every checkpoint file in a folder as one manifest, for `verify`."""

from collections.abc import Container
from itertools import islice

from shardload._base.errors import UnsupportedFormatError
from shardload._base.text import listed, quoted
from shardload._formats import diagnose
from shardload._formats.discovery import contents, folder
from shardload._formats.discovery.contents import Contents
from shardload._formats.listing import LATEST, Listing
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.ranks import files as rank_files


def read(builder: ManifestBuilder, found: Listing) -> Contents:
    """Returns the checkpoint that a load would take, and sets the others aside in `builder`."""
    main = _main_checkpoint(builder, found)
    # A load would not read the others, so the classes that they name do not matter.
    with builder.without_allowlist():
        _add_others(builder, found)
        followed = _add_latest_step(builder, found) if folder.has_latest(builder, found) else ()
    _note_skipped(builder, found, followed)
    if main is None and not builder.aside:
        return contents.of_folder(builder, found)  # says why
    return main or Contents(found.name, builder.format, {})


def note_what_is_left(builder: ManifestBuilder, found: Listing) -> None:
    """For a check of the main checkpoint alone."""
    _note_skipped(builder, found, (LATEST,))


def _add_latest_step(builder: ManifestBuilder, found: Listing) -> tuple[str, ...]:
    """Returns the names in `found` that this accounts for."""
    try:
        step = folder.named_by(builder, builder.peek(builder.inside(found.path, LATEST)))
    except UnsupportedFormatError:  # the step's folder is often deleted once it is converted
        return ()
    name = builder.source.store.split(step.path)[1]
    is_read = any(builder.is_open(builder.inside(step.path, file)) for file in step.files)
    if not is_read and (other := _main_checkpoint(builder, step)):
        builder.set_aside(name, other.root)
    _add_others(builder, step)
    _note_skipped(builder, step, ())
    return LATEST, name


def _main_checkpoint(builder: ManifestBuilder, found: Listing) -> Contents | None:
    """None if a load would refuse the folder, although each file in it can be checked."""
    is_unfinished = folder.has_dcp_data(found) or bool(folder.lone_shards(found))
    passed: dict[str, str] = {}
    try:
        with builder.undone_on_error():
            main = contents.weights_in(builder, found, passed)
    except UnsupportedFormatError as error:
        # Only a set of files can be taken apart.
        if is_unfinished or not _is_a_set(builder, found, passed):
            raise
        builder.unchecked.append(f"The files were checked one by one, not as a whole: {error}")
        return None
    if main is None and is_unfinished:
        return contents.of_folder(builder, found)  # says why
    if main is None:
        builder.unchecked += (f"In {found.name}, {quoted(n)} {why}." for n, why in passed.items())
    return main


def _is_a_set(builder: ManifestBuilder, found: Listing, passed: Container[str]) -> bool:
    for name, read_set in folder.claims(builder, found):
        if name == LATEST:
            step = folder.named_by(builder, builder.peek(builder.inside(found.path, LATEST)))
            return any(read for _, read in islice(folder.claims(builder, step), 1))
        if name not in passed:
            return read_set is not None
    return False


def _add_others(builder: ManifestBuilder, found: Listing) -> None:
    names = folder.checkpoint_files(found)
    if LATEST in found.files and not folder.has_latest(builder, found):
        names.append(LATEST)
    for family in rank_files.families(names):
        if family.world:
            family.names_in(builder, found)  # raises if one is missing
    for name in (*filter(folder.INDEX.fullmatch, found.files), *names):
        if builder.is_open(path := builder.inside(found.path, name)):
            continue
        try:
            with builder.undone_on_error():
                builder.set_aside(name, contents.of_file(builder, builder.open(path)).root)
        except UnsupportedFormatError as error:
            if diagnose.should_be_a_checkpoint(name, builder.peek(path).head()):
                raise
            builder.unchecked.append(f"Skipped: {error}")
            builder.skipped.add(path)


def _note_skipped(builder: ManifestBuilder, found: Listing, followed: tuple[str, ...]) -> None:
    if not found.is_complete:
        builder.unchecked.append(f"{found.name} cannot be listed, so it may hold other files.")
        return
    paths = {name: builder.inside(found.path, name) for name in found.files if name not in followed}
    skipped = [n for n, p in paths.items() if not builder.is_open(p) and p not in builder.skipped]
    skipped += (f"{name}/" for name in found.folders if name not in followed)
    if skipped:
        builder.unchecked.append(f"Skipped in {found.name}: {listed(skipped, 100)}.")

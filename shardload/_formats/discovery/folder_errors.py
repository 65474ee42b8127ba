"""Says why a folder stands for no checkpoint, and what could be passed instead."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from shardload._base.errors import ShardloadError, UnsupportedFormatError
from shardload._base.text import listed, quoted
from shardload._formats import listing
from shardload._formats.discovery import folder, trainer_state
from shardload._formats.listing import LATEST, Listing
from shardload._formats.manifest_builder import ManifestBuilder

# Reads a folder's weights, or returns None.
Opener = Callable[[ManifestBuilder, Listing, dict[str, str]], Any]

_NAME_ONE = "Name one in the URI or, for a Ray Train checkpoint, with filename="
_TEMPORARY = re.compile(r"(?i)(^|[._-])(te?mp|partial|incomplete)([._-]|$)")
_MOST_STEPS_TRIED = 3
_MOST_PARTS = 8


def no_choice(
    builder: ManifestBuilder, found: Listing, passed: dict[str, str], opener: Opener
) -> UnsupportedFormatError:
    files, folders = _files(found, passed), folder.subfolders(found)
    if LATEST in found.files:  # it names no step, or it would have been followed
        files.append(LATEST)
    weights = [name for name in files if not trainer_state.is_named(name)]
    also = f", and the folders {listed(folders)}" * bool(folders)
    if folder.has_dcp_data(found):
        problem = "Distributed Checkpoint shards but no .metadata, so the save did not finish"
        advice = "Use an earlier checkpoint"
        advice += f", or name one of {listed(weights)}" * bool(weights)
    elif shards := folder.lone_shards(found):
        problem, advice = f"shards ({listed(shards)}) but no index", "Copy the whole folder"
    elif weights:
        count = "several checkpoints" if len(weights) > 1 else "no weights under a usual name"
        problem, advice = f"{count}: {listed(weights)}{also}", _NAME_ONE
    elif folders:
        problem = f"no checkpoint of its own, but with the folders {listed(folders)}"
        advice = f"Pass the one that holds the checkpoint{_last_step(builder, found, opener)}"
    else:
        problem = f"no checkpoint; it holds {listed(found.files) or 'no files'}"
        advice = "Pass the path of the checkpoint itself"
    reasons = "".join(f" {quoted(n)} {why}; to load it, name it." for n, why in passed.items())
    return UnsupportedFormatError(f"{found.name} is a folder with {problem}. {advice}.{reasons}")


def with_the_others(
    error: UnsupportedFormatError, found: Listing, name: str
) -> UnsupportedFormatError:
    """`error` is about the file or the set `name`, which had the best claim."""
    indexes = [other for other in _files(found, {}) if folder.INDEX.fullmatch(other)]
    rest = replace(found, files=[other for other in found.files if other not in indexes])
    others = [
        other
        for other in (*indexes, *folder.candidates(rest), *folder.subfolders(found))
        if other != name and not trainer_state.is_named(other)
    ]
    is_one_of_several = name in found.files or name in folder.candidates(found)
    if not others or not is_one_of_several or name == LATEST:
        return error
    return UnsupportedFormatError(f"{error} {found.name} also holds {listed(others)}.")


def _files(found: Listing, passed: dict[str, str]) -> list[str]:
    rest = replace(found, files=[name for name in found.files if name not in passed])
    return [name for name in folder.candidates(rest) if name not in passed]


def _last_step(builder: ManifestBuilder, run: Listing, opener: Opener) -> str:
    """A clause that recommends a step, if one of the last few is seen to be finished."""
    names = [n for n in _parts(run) if re.search("[0-9]", n) and not _TEMPORARY.search(n)]
    kinds = set(map(_without_numbers, names))
    # Beside "optimizer_0", numbers count a step's models.
    is_a_step = len(_parts(run)) < len(folder.subfolders(run))
    if len(kinds) != 1 or (is_a_step and len(names) > 1):
        return ""
    for at in reversed(range(len(names))[-_MOST_STEPS_TRIED:]):
        # Nothing that is read here is built or loaded.
        reading = replace(builder.reading, weights_only=False, predict=True, names_only=True)
        trial = ManifestBuilder(builder.source, replace(reading, folder="main"))
        try:
            step = _below(trial, run, names[at])
            before = _below(trial, run, names[at - 1]) if at else step
            # Trainers write the weights first, so those may be whole in a step that is not.
            is_finished = not _kinds(step) < _kinds(before) and _opens(trial, step, opener)
        except (ShardloadError, OSError):
            is_finished = False
        if is_finished and is_a_step:
            return f"; the weights are in {quoted(names[at])}"
        if is_finished and at == len(names) - 1:
            return f"; the last by number is {quoted(names[at])}"
        if is_finished:
            return f"; the last that is complete is {quoted(names[at])}"
    return ""


def _opens(builder: ManifestBuilder, step: Listing, opener: Opener) -> bool:
    """Whether its weights can be read or, if they are in subfolders, every one of those."""
    if opener(builder, step, {}):
        return True
    if folder.has_dcp_data(step) or folder.lone_shards(step):
        return False
    if len(names := folder.subfolders(step)) > _MOST_PARTS:
        return False
    parts = {name: _below(builder, step, name) for name in names}
    parts = {name: part for name, part in parts.items() if folder.has_checkpoint(part)}
    has_weights = not all(map(trainer_state.is_named, parts))
    return has_weights and all(opener(builder, part, {}) for part in parts.values())


def _parts(found: Listing) -> list[str]:
    return [name for name in folder.subfolders(found) if not trainer_state.is_named(name)]


def _below(builder: ManifestBuilder, found: Listing, name: str) -> Listing:
    path = builder.inside(found.path, name)
    return listing.of(builder, path) or Listing(path, name, [], [], True)


def _kinds(step: Listing) -> set[str]:
    return set(map(_without_numbers, (*step.files, *step.folders)))


def _without_numbers(name: str) -> str:
    return re.sub(r"[0-9]+", "0", name)

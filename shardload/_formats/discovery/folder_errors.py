"""Says why a folder stands for no checkpoint, and what could be passed instead."""

import contextlib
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
_USE_LATEST = " If this is a run's folder, shardload.latest gives its newest complete step."
_MAY_LEAD_TO_STEPS = re.compile(r"[0-9]|checkpoint|lightning_logs|last\.ckpt")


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
        advice = f"Pass the one that holds the checkpoint{_weights_below(builder, found, opener)}"
    else:
        problem = f"no checkpoint; it holds {listed(found.files) or 'no files'}"
        advice = "Pass the path of the checkpoint itself"
    reasons = "".join(f" {quoted(n)} {why}; to load it, name it." for n, why in passed.items())
    is_unfinished = folder.has_dcp_data(found) or folder.lone_shards(found)
    if not is_unfinished and any(map(_MAY_LEAD_TO_STEPS.search, (*found.files, *folders))):
        reasons += _USE_LATEST
    return UnsupportedFormatError(f"{found.name} is a folder with {problem}. {advice}.{reasons}")


def points_to_latest(error: Exception) -> bool:
    """Whether it says only that a folder, which may be a run's, stands for no one checkpoint."""
    return isinstance(error, UnsupportedFormatError) and _USE_LATEST in str(error)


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


def _weights_below(builder: ManifestBuilder, step: Listing, opener: Opener) -> str:
    """A clause that names the one subfolder with weights, beside such as "optimizer_0"."""
    names = [name for name in folder.subfolders(step) if not trainer_state.is_named(name)]
    if len(names) != 1 or names == folder.subfolders(step):
        return ""
    # Nothing that is read here is built or loaded.
    reading = replace(builder.reading, weights_only=False, predict=True, names_only=True)
    trial = ManifestBuilder(builder.source, replace(reading, folder="main"))
    with contextlib.suppress(ShardloadError, OSError):
        below = listing.of(trial, trial.inside(step.path, names[0]))
        if below and opener(trial, below, {}):
            return f"; the weights are in {quoted(names[0])}"
    return ""

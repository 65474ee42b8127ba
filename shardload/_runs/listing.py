"""The steps in a run's folder, oldest first."""

import contextlib
import logging
import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

from shardload._base.errors import (
    CorruptCheckpointError,
    UnsafeCheckpointError,
    UnsupportedFormatError,
)
from shardload._base.text import listed, quoted
from shardload._formats.discovery import folder as discovery
from shardload._formats.listing import LATEST, Listing
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._runs import descriptions, lightning, ray_train, step_names
from shardload._runs.end_marks import TRAINING_ARGS
from shardload._runs.step import Step
from shardload._runs.step_names import LIGHTNING_EPOCH, LIGHTNING_LAST, LIGHTNING_STEP, StepName
from shardload._storage.source import Source

log = logging.getLogger("shardload")

_DEEPEST = 3  # lightning_logs/version_0/checkpoints
_QUERY = re.compile(r"\?\w+=")  # as in pyarrow's URIs, which Ray Train takes
_MISTAKES = (
    (r"/[a-z][a-z0-9]+:/", "Pass a URI as a string, with '://': pathlib drops one of the slashes."),
    (r"\*", "Pass the folder that holds the run's steps, and no pattern."),
)


def names_in(source: Source) -> list[str]:
    """Those of subfolders end in "/". Empty if the run's folder does not exist."""
    path, name = source.location.path, source.location.name
    if source.location.scheme != "file" and _QUERY.search(path):
        raise UnsupportedFormatError(
            f"{name.partition('?')[0]} cannot be listed with a query in its URI. Pass a path or a "
            "bucket's URI, and the store's settings as storage_options."
        )
    if names := _names_in(source, path):
        return names
    for pattern, advice in _MISTAKES:
        if re.search(pattern, path) and not source.location.is_parsed_by_fsspec:
            raise FileNotFoundError(f"{name} does not exist. {advice}")
    source.require_bucket(path)
    try:
        source.stat(path, 1)
    except (FileNotFoundError, PermissionError):  # the right to a folder need not cover its name
        return []
    raise UnsupportedFormatError(f"{name} is a file. Pass the folder that holds the run's steps.")


def own_steps(names: Iterable[str]) -> list[Step]:
    """Those that are named as a `CheckpointManager` names them."""
    numbers = {name: step_names.own_number(name) for name in names}
    steps = [Step.of(name, number) for name, number in numbers.items() if number is not None]
    return sorted(steps, key=lambda step: (step.number, step.name))


def steps_among(source: Source, names: list[str]) -> list[Step]:
    """Those of any trainer: among the folder's `names`, or else in its one subfolder of steps."""
    runs = _runs_in(source, "", names)
    if len(runs) > 1:
        raise UnsupportedFormatError(
            f"{source.location.name} holds several runs: {listed(runs)}. Pass one of them."
        )
    return next(iter(runs.values()), [])


def _names_in(source: Source, path: str) -> list[str]:
    try:
        names = source.names_in(path)
    except FileNotFoundError:
        return []
    if names is None:
        raise source.cannot_list(path)
    return sorted(names)


def _runs_in(source: Source, below: str, names: list[str]) -> dict[str, list[Step]]:
    top, join = source.location.path, source.store.join
    path = join(top, below[:-1]) if below else top
    if steps := _in_order(source, path, names):
        return {below[:-1]: _placed(below, steps)}
    runs: dict[str, list[Step]] = {}
    for name in filter(step_names.may_hold_steps, names) if below.count("/") < _DEEPEST else ():
        runs |= _runs_in(source, below + name, _names_in(source, join(top, below + name[:-1])))
    prefixed = {name: found for name in names if (found := step_names.parse_prefixed(name))}
    if prefixed and not runs:
        return {below[:-1]: _placed(below, _by_name(source, path, prefixed))}
    return runs


def _placed(below: str, steps: list[Step]) -> list[Step]:
    placed: dict[str, Step] = {}
    earlier: tuple[str, ...] = ()
    for step in steps:
        tied = tuple(placed[other.name] for other in step.tied_with)
        placed[step.name] = replace(step, name=below + step.name, earlier=earlier, tied_with=tied)
        if step.is_folder and not step.fault:
            earlier = below + step.name, *earlier[:1]
    return list(placed.values())


def _in_order(source: Source, path: str, names: list[str]) -> list[Step]:
    parsed = {name: found for name in names if (found := step_names.parse(name))}
    if ray_train.SNAPSHOT in names:
        try:
            return ray_train.in_order(ray_train.reported(source, path), names)
        except CorruptCheckpointError as error:  # on a disk, Ray writes it in place
            if not parsed:
                raise
            log.warning("The steps are judged by their own files alone: %s", error)
    elif ray_train.MARKER in names and step_names.RAY_TRAIN in _families(parsed):
        return ray_train.in_order([], names)
    if TRAINING_ARGS in names:  # Trainer's final model, which may be a `global_stepN`
        parsed = {n: found for n, found in parsed.items() if found.family != step_names.DEEPSPEED}
        return _by_name(source, path, parsed)
    steps = _by_name(source, path, parsed)
    return _up_to_latest(source, path, names, steps) if LATEST in names else steps


def _families(parsed: dict[str, StepName]) -> dict[str, str]:
    """One name of each."""
    return {found.family: name.rstrip("/") for name, found in parsed.items()}


def _by_name(source: Source, path: str, parsed: dict[str, StepName]) -> list[Step]:
    families = _families(parsed)
    if families.keys() & {LIGHTNING_STEP, LIGHTNING_EPOCH}:
        families.pop(LIGHTNING_LAST, None)
    if len(families) > 1:
        raise UnsupportedFormatError(
            f"{source.store.name(path)} holds steps that are named in different ways, such as "
            f"{listed(families.values())}, so nothing says which is the newest. Give each run a "
            "folder of its own."
        )
    by_epoch = LIGHTNING_EPOCH in families
    ordered: list[tuple[tuple[object, ...], Step]] = []
    unnumbered = []
    for name, found in parsed.items():
        step = Step.of(name, found.number)
        if found.family == LIGHTNING_LAST:
            key, own = "epoch" if by_epoch else "global_step", source.store.join(path, step.name)
            try:
                step = replace(step, number=lightning.count_in(source, own, step, key))
            except descriptions.FAULTS as error:
                unnumbered.append(replace(step, fault=str(error)))
                continue
        if found.is_temporary:
            step = replace(step, fault="it still has its temporary name")
        ordered.append((_order(step, found, by_epoch), step))
    steps: list[Step] = []
    for _, same in groupby(sorted(ordered, key=lambda pair: pair[0]), lambda pair: pair[0]):
        tied = [step for _, step in same]
        steps += (replace(step, tied_with=tuple(tied[:at])) for at, step in enumerate(tied))
    return steps + unnumbered


def _order(step: Step, found: StepName, by_epoch: bool) -> tuple[object, ...]:
    is_last = found.family == LIGHTNING_LAST
    if by_epoch:  # `last.ckpt` may be from later in its epoch
        return step.number, is_last, found.version
    if is_last or found.family == LIGHTNING_STEP:
        # Those of one step hold the same, and only `last.ckpt` will be written over.
        return step.number, found.version, not is_last, step.name
    return *found.order, found.is_temporary


def _up_to_latest(source: Source, path: str, names: list[str], steps: list[Step]) -> list[Step]:
    """DeepSpeed writes a step's name into `latest` once every rank has saved its files."""

    def read(builder: ManifestBuilder) -> str | None:
        if discovery.has_latest(builder, Listing.of_names(path, "", names)):
            return discovery.name_in(builder.peek(builder.inside(path, LATEST)))
        return None

    named = None
    unusable = *descriptions.FAULTS, UnsafeCheckpointError  # other tools write a whole path there
    with contextlib.suppress(*unusable if steps else ()):  # their own files will tell
        named = descriptions.read(source, read)
    if named is None or (steps and f"{named}/" not in names):
        return steps
    at = next((at for at, step in enumerate(steps) if step.name == named), len(steps))
    step = steps[at] if at < len(steps) else Step.of(f"{named}/", None)
    fault = f"the file 'latest', which is written last, still names {quoted(named)}"
    newer = (replace(other, fault=fault) for other in steps[at + 1 :])
    return [*steps[:at], replace(step, is_recorded=True, tied_with=()), *newer]

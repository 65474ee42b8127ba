"""`shardload inspect` on a run's folder: its steps and their state, as data and as text."""

import contextlib
from typing import Any, NamedTuple

import shardload
from shardload._api.options import StorageOptions, options_for_values
from shardload._base.config import Config
from shardload._base.errors import (
    CorruptCheckpointError,
    LimitError,
    ShardloadError,
    UnsafeCheckpointError,
    UnsupportedFormatError,
)
from shardload._base.text import printable
from shardload._formats.discovery import folder_errors
from shardload._read.options import LoadOptions
from shardload._runs import listing, newest
from shardload._runs.step import Step
from shardload._storage.source import Source
from shardload._types.manifest import Manifest

_MOST_CHECKED = 10  # each costs requests
_REFUSALS = UnsupportedFormatError, UnsafeCheckpointError, LimitError


class Run(NamedTuple):
    described: dict[str, Any]  # empty if the folder has no steps
    error: Exception | None = None  # what `shardload.latest` raises


def inspect(
    uri: str, *, everything: bool, storage_options: StorageOptions, config: Config
) -> tuple[Manifest | None, Run]:
    """A folder may stand for a checkpoint, hold steps, or both."""
    access: dict[str, Any] = {"storage_options": storage_options, "config": config}
    try:
        manifest = shardload.inspect(uri, weights_only=False, **access)
    except UnsupportedFormatError as error:
        if not folder_errors.points_to_latest(error):
            raise
        if not (run := _run(options_for_values(uri, **access), everything)).described:
            raise
        return None, run
    options, run = options_for_values(uri, **access), Run({})
    if all(file.name != options.location.name for file in manifest.files):
        with contextlib.suppress(ShardloadError, OSError):  # it need not even be listable
            run = _run(options, everything)
            run.described.pop("uri", None)
    return manifest, run


def _run(options: LoadOptions, everything: bool) -> Run:
    name = options.location.name
    outcomes: dict[str, str | Exception | None] = {}

    def fault_of(step: Step) -> str | None:
        if step.name not in outcomes:
            try:
                outcomes[step.name] = newest.why_incomplete(source, step)
            except _REFUSALS as error:
                outcomes[step.name] = error
        if isinstance(outcome := outcomes[step.name], Exception):
            raise outcome
        return outcome

    with Source(options.location, options.config) as source:
        if not (steps := listing.steps_among(source, listing.names_in(source))):
            return Run({})
        for step in steps if everything else steps[-_MOST_CHECKED:]:
            with contextlib.suppress(*_REFUSALS):
                fault_of(step)
        latest = failure = None
        try:
            latest = newest.among(name, steps, fault_of).name
        except (CorruptCheckpointError, *_REFUSALS) as error:
            failure = error
    rows = [_row(step, outcomes) for step in steps]
    return Run({"uri": name, "latest": latest, "steps": rows}, failure)


def _row(step: Step, outcomes: dict[str, str | Exception | None]) -> dict[str, Any]:
    outcome = outcomes.get(step.name)
    if outcome is None:
        state = "complete" if step.name in outcomes else "unchecked"
    else:
        state = "unknown" if isinstance(outcome, Exception) else "incomplete"
    number = None if step.number < 0 else step.number
    return {"name": step.name, "number": number, "state": state, "reason": outcome and str(outcome)}


def show(described: dict[str, Any]) -> None:
    steps = described["steps"]
    checked = [step for step in steps if step["state"] != "unchecked"]
    if "uri" in described:
        print(printable(described["uri"]))
    print(f"{len(steps)} step{'s' * (len(steps) > 1)}, oldest first")
    if len(checked) < len(steps):
        print(f"  ... {len(steps) - len(checked)} older (--all checks them)")
    names = [printable(step["name"]) for step in checked]
    for name, step in zip(names, checked, strict=True):
        note = ", the latest" * (step["name"] == described["latest"])
        note += f": {printable(step['reason'])}" if step["reason"] else ""
        print(f"  {name:{max(map(len, names))}}  {step['state']}{note}")

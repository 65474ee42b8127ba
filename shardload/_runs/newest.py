"""The newest complete step of a run."""

import logging
from collections.abc import Callable

from shardload._base.errors import (
    COPY_IT_AGAIN,
    CorruptCheckpointError,
    SourceChangedError,
    UnsupportedFormatError,
)
from shardload._base.text import listed, printable, quoted
from shardload._runs import completeness, listing, unnamed_steps
from shardload._runs.step import Step
from shardload._storage.source import Source

log = logging.getLogger("shardload")


def find(source: Source) -> Step | None:
    """None if the folder has no steps."""
    name, names = source.location.name, listing.names_in(source)
    if not (steps := listing.steps_among(source, names)):
        unnamed_steps.require_none(source, names)
        return None

    def fault_of(step: Step) -> str | None:
        if fault := why_incomplete(source, step):
            log.warning("%s: passed over %s: %s", name, quoted(step.name), fault)
        return fault

    try:
        return among(name, steps, fault_of)
    except CorruptCheckpointError:
        # A running job that keeps one step may have replaced it since the listing.
        if (now := listing.steps_among(source, listing.names_in(source))) in (steps, []):
            raise
    return among(name, now, fault_of)


def among(name: str, steps: list[Step], fault_of: Callable[[Step], str | None]) -> Step:
    """`steps` are those of the folder `name`, and not none."""
    faults = []
    for step in reversed(steps):
        if fault := fault_of(step):
            faults.append(f"{quoted(step.name)}: {fault.rstrip('.')}.")
        elif tied := [other.name for other in step.tied_with if not fault_of(other)]:
            raise UnsupportedFormatError(
                f"{name}: {listed([*tied, step.name])} have the same number, so nothing says "
                "which is the newest. Move the others out of the folder, or load one by its name."
            )
        else:
            return step
    raise CorruptCheckpointError(
        f"{name} holds {len(steps)} step{'s' * (len(steps) > 1)}, but none that is complete. "
        f"{' '.join(faults[:3])} To start the run anew, remove them or use another folder."
    )


def why_incomplete(source: Source, step: Step) -> str | None:
    try:
        fault = completeness.why_incomplete(source, step)
    except SourceChangedError:
        return "it is being written or removed"
    return fault and printable(fault.partition(f" {COPY_IT_AGAIN}")[0])

"""Takes the newest of a run's checkpoints that is not damaged."""

import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

from shardload._base.errors import CorruptCheckpointError

C = TypeVar("C")
T = TypeVar("T")


def first_sound(candidates: Sequence[C], attempt: Callable[[C], T], *, where: str) -> T:
    """The result of the first attempt that finds no damage. `candidates` are newest first.

    An attempt must raise alike on all ranks, and overwrite all that an earlier one wrote. Any
    other error says nothing about the checkpoint, so an older one would hide it and lose work.
    """
    causes = []
    for candidate in candidates:
        try:
            return attempt(candidate)
        except CorruptCheckpointError as error:
            causes.append(str(error))
        if len(causes) < len(candidates):
            warnings.warn(
                f"Passing over a damaged checkpoint, for the one before it. {causes[-1]}",
                stacklevel=3,
            )
    raise CorruptCheckpointError(
        f"{where} has no sound checkpoint: {len(causes)} of {len(causes)} are damaged. Nothing was "
        "removed. Put a sound one there, or give a new folder to start again. The model may be "
        f"partly overwritten. The oldest: {causes[-1]}"
    )

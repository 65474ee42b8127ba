"""Takes the newest of a run's checkpoints that is not damaged."""

import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

from shardload._base.errors import COPY_IT_AGAIN, CorruptCheckpointError

C = TypeVar("C")
T = TypeVar("T")


def first_sound(
    candidates: Sequence[C], attempt: Callable[[C], T], *, where: str, stacklevel: int = 3
) -> T:
    """The result of the first attempt that finds no damage. `candidates` are newest first.

    An attempt must raise alike on all ranks, and overwrite all that an earlier one wrote. Any
    other error says nothing about the checkpoint, so an older one would hide it and lose work.
    """
    causes = []
    for candidate in candidates:
        try:
            return attempt(candidate)
        except CorruptCheckpointError as error:
            causes.append(str(error).partition(f" {COPY_IT_AGAIN}")[0])
        if len(causes) < len(candidates):
            warnings.warn(
                f"Passing over a damaged checkpoint, for the one before it. {causes[-1]}",
                stacklevel=stacklevel,
            )
    raise CorruptCheckpointError(
        f"{where} has no sound checkpoint among its {len(causes)}. {causes[-1]} Nothing was "
        "removed, and the model may be partly overwritten. Put a sound checkpoint there, or give "
        "a new folder to start again."
    )

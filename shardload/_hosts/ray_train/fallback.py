"""Loads the newest sound one of a run's checkpoints."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from shardload._base.errors import CorruptCheckpointError, UnsupportedFormatError
from shardload._distributed.channel import Channel
from shardload._hosts.ray_train.run_storage import RunStorage
from shardload._runs.fallback import first_sound

T = TypeVar("T")


def load_newest(
    channel: Channel, storage: RunStorage, names: Sequence[str], load: Callable[[str], T]
) -> tuple[int, T]:
    """Which of `names`, newest first, was loaded, and the result. Those before it are damaged."""

    def attempt(at: int) -> tuple[int, T]:
        try:
            return at, load(names[at])
        except FileNotFoundError as error:  # it was whole once, or Ray would not list it
            raise CorruptCheckpointError(str(error)) from error
        except UnsupportedFormatError as error:
            if why := channel.from_leader(lambda: storage.why_incomplete(names[at])):
                uri = storage.location.child(names[at]).name
                raise CorruptCheckpointError(f"{uri} is incomplete: {why}") from error
            raise

    with channel.sharing_errors():  # a warning may be an error on some ranks
        return first_sound(range(len(names)), attempt, where=storage.location.name)

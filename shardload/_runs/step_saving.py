"""Saves one step in the background, as one file, wherever the caller puts it."""

import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from shardload._base.config import Config
from shardload._base.errors import MismatchError
from shardload._distributed.channel import Channel
from shardload._distributed.process_groups import channel_for
from shardload._read.report import Report
from shardload._runs import step_names
from shardload._runs.capture import capture
from shardload._runs.lineage import Lineage
from shardload._runs.step_file import Header
from shardload._runs.training_state import TrainingState
from shardload._storage.location import Location
from shardload._storage.sink import Sink
from shardload._types.upload import Staged
from shardload._write import saving
from shardload._write.torch_file import TorchFile

# Rank 0 runs it in the background, while the save counts as running on all ranks.
Hook = Callable[[Header], None]


@dataclass(frozen=True)
class PendingStep:
    """A save that all ranks have begun. It ends alike on all, whatever their callers do."""

    header: Header
    _uri: str
    _future: Future[Report]

    @property
    def is_done(self) -> bool:
        return self._future.done()

    def wait(self) -> None:
        """Until the file is whole. Raises if the save failed."""
        if (error := self._future.exception()) is None:
            return
        if isinstance(error, FileExistsError):  # its advice is to overwrite
            error = FileExistsError(
                f"{self._uri} exists already, and a step is never overwritten. Another job may be "
                "saving to this folder: stop one of them, or give each a folder of its own."
            )
        error.add_note(f"This ended the background save of step {self.header.step}.")
        raise error

    def wait_after(self, error: BaseException) -> bool:
        """Whether the file is whole. A failure becomes a note, since `error` came first."""
        try:
            self.wait()
        except Exception as failure:
            error.add_note(f"The save of step {self.header.step} failed too: {failure}")
            return False
        return True


def _checked_step(step: Any) -> int:
    if isinstance(step, bool) or not hasattr(step, "__index__"):
        raise TypeError(f"a step is a whole number, not {type(step).__name__}")
    if step_names.own_number(step_names.own_name(number := operator.index(step))) is None:
        raise ValueError(f"a step is a number from 0 on, of at most 18 digits, not {number}")
    return number


def next_step(step: Any, last: int | None, where: str, channel: Channel) -> int | None:
    """`step`, if it may follow the `last` that the run in `where` restored or saved.

    None on all ranks if it is that one, as when a save follows a loop that has just saved.
    """
    if (first := channel.broadcast(number := _checked_step(step))) != number:
        raise MismatchError(
            f"{where}: rank 0 saves step {first}, but rank {channel.rank} step {number}. All ranks "
            "save one step together."
        )
    if number == last:
        warnings.warn(
            f"{where} has step {number} already, so this call saves nothing. If the run has "
            "changed since, save it under a higher number.",
            stacklevel=1,
        )
        return None
    if last is not None and number < last:
        raise ValueError(
            f"{where}: this run is at step {last}, so it cannot save step {number}. Go on "
            "after the step that restore() returns, or give a new folder to start again."
        )
    return number


def save_step(
    held: TrainingState,
    location: Location,
    step: int,
    *,
    group: Any = None,
    config: Config | None = None,
    lineage: Lineage | None = None,
    extra: Mapping[str, str] | None = None,
    before_upload: Hook | None = None,
    after_commit: Hook | None = None,
) -> PendingStep:
    """Every rank calls it. It returns once each has a copy of its state, or raises on all.

    `step` is from `next_step`. `lineage` and `extra` are rank 0's.
    """
    uri, device = location.name, held.device or "auto"
    channel = channel_for(group, device)

    def prepare() -> tuple[Header, dict[str, Any]]:
        run = lineage or Lineage()
        own = Header(step, run.id, channel.size, run.ancestors, extra or {})
        header = _agreed(uri, own, channel)
        return header, capture(uri, held, channel)

    header, state = channel.together(prepare)

    def job() -> saving.Job:
        obj = {**header.entries(), **state}
        contents = _StepFile(uri, obj, header, before_upload, after_commit)
        return saving.Job(location, config or Config(), False, contents)

    return PendingStep(header, uri, saving.save_in_background(job, group, device))


def _agreed(uri: str, own: Header, channel: Channel) -> Header:
    first_uri, header = channel.broadcast((uri, own))
    if first_uri != uri:
        raise MismatchError(
            f"rank 0 saves to {first_uri}, but rank {channel.rank} to {uri}. All ranks save one "
            "step together."
        )
    return header


class _StepFile(TorchFile):
    if_ranks_differ = (
        "A restore gives those to all ranks. If they are shards, make them DTensors. To keep each "
        "rank's, pass their object in rank_state=."
    )

    def __init__(
        self, uri: str, obj: object, header: Header, before: Hook | None, after: Hook | None
    ) -> None:
        super().__init__(uri, obj, is_alone=header.world_size == 1)
        self._header, self._before, self._after = header, before, after

    def look_at(self, sink: Sink) -> None:
        if self._before:
            self._before(self._header)

    def commit(self, sink: Sink, files: Sequence[Staged]) -> None:
        super().commit(sink, files)
        if self._after:
            self._after(self._header)

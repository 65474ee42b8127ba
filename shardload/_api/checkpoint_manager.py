"""`CheckpointManager`: saves a training run's steps, and resumes it from the newest sound one."""

import os
import warnings
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

import torch

from shardload._api.load_into import Optimizers
from shardload._api.options import StorageOptions
from shardload._base.config import Config, config_of
from shardload._base.errors import CorruptCheckpointError, MismatchError, SourceChangedError
from shardload._distributed.channel import Channel
from shardload._distributed.process_groups import channel_for
from shardload._runs.fallback import first_sound
from shardload._runs.lineage import Lineage
from shardload._runs.run_folder import RunFolder
from shardload._runs.step_file import Header
from shardload._runs.step_restoring import restore_step
from shardload._runs.step_saving import PendingStep, next_step, save_step
from shardload._runs.training_state import TrainingState
from shardload._storage.location import Location


class CheckpointManager:
    """Saves a run's steps in the background, and resumes it exactly from the newest sound one.

    Each step is one `torch.save` file, `step-N.pt`, which also has each rank's random states. Every
    rank of the group makes a manager, and calls `restore` and `save`. Leaving its `with` block
    waits for the last save, and raises if that failed.

    Args:
        folder: The run's folder: a path or a URI, the same on all ranks.
        model: A module, wrapped or sharded or not.
        optimizer: The optimizer, or a list of them.
        keep: How many of this run's newest steps stay in the folder. None keeps all.
        state: By name, objects with `state_dict` and `load_state_dict` that are alike on all
            ranks, such as a scheduler. They may hold DTensors.
        rank_state: The same for objects that each rank has for itself, such as its data loader.
            Both also take a `torch.Generator`.
        group: The process group whose ranks train together. None is the default group, if any.
            With False this process acts alone.
        storage_options: Credentials and settings of the store, as fsspec takes them.
        config: Tuning and limits.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: torch.nn.Module,
        *,
        optimizer: Optimizers = None,
        keep: int | None = None,
        state: Mapping[str, Any] | None = None,
        rank_state: Mapping[str, Any] | None = None,
        group: Any = None,
        storage_options: StorageOptions = None,
        config: Config | None = None,
    ) -> None:
        if not isinstance(folder, str | os.PathLike) and not hasattr(folder, "storage_options"):
            raise TypeError("CheckpointManager takes a folder's path or URI first, then the model")
        if keep is not None and (type(keep) is not int or keep < 1):
            raise ValueError(f"keep must be 1 or more, or None to keep all steps, not {keep!r}")
        self._group, self._config = group, config_of(config)
        self._held = TrainingState(model, optimizer, state, rank_state)
        self._folder = RunFolder(Location.of(folder, storage_options), self._config, keep)
        self._last: int | None = None  # -1 in a new run; None until the folder has been looked at
        self._pending: PendingStep | None = None

    def __repr__(self) -> str:
        return f"CheckpointManager({self._folder.location.name!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # No collective: the other ranks may be anywhere.
        self._wait(error)

    def restore(self) -> int | None:
        """Put the newest sound step back into the model and all else. Every rank calls it.

        A damaged step is passed over with a warning. If all are damaged, that is an error, and so
        is any other failure. On another world size, no rank's own state is restored.

        Returns:
            The step that was restored, or None if the run is new.
        """
        channel, folder = self._channel(), self._folder
        channel.together(self._wait)
        self._last, folder.lineage = None, Lineage()
        if not (numbers := self._look(channel)):
            self._last = -1
            return None
        for tries_left in range(self._config.retries, -1, -1):
            try:
                header = self._restore_newest(channel, numbers)
                break
            except (FileNotFoundError, SourceChangedError):
                # A job that is still running removes a step once it has saved a newer one.
                newest, numbers = numbers[0], self._look(channel)
                if not tries_left or max(numbers, default=-1) <= newest:
                    raise
        folder.damaged.pop(header.step, None)
        self._last, folder.lineage = header.step, Lineage(header)
        return header.step

    def save(self, step: int) -> None:
        """Copy the state as it is now, and write it in the background. Every rank calls it.

        It first waits for the save before, and raises on all ranks if that failed.

        Args:
            step: Its number, which must be above the last that was restored or saved. That one
                itself is not saved again, with a warning.
        """
        channel, folder = self._channel(), self._folder
        if (number := channel.together(lambda: self._next(step, channel))) is None:
            return
        if self._last is None:
            if found := self._look(channel):
                raise FileExistsError(
                    f"{folder.location.name} already has step {found[0]}, and this run has "
                    "restored none. Call restore() first, or give a new folder to start again."
                )
            self._last = -1
        self._pending = save_step(
            self._held,
            folder.file_of(number),
            number,
            group=self._group,
            config=self._config,
            lineage=folder.lineage,
            before_upload=folder.before_upload,
            after_commit=folder.after_commit,
        )

    def steps(self) -> list[int]:
        """The folder's complete steps, oldest first. Any rank may call it alone.

        It first waits for the last save, and raises if that failed. It reads no tensor data, so it
        knows of a failed checksum only if `restore` has met it.
        """
        self._wait()
        return self._folder.complete_steps()

    def _channel(self) -> Channel:
        return channel_for(self._group, self._held.device or "auto")

    def _look(self, channel: Channel) -> list[int]:
        def require_same_folder() -> None:
            if (first := channel.broadcast(own := self._folder.location.name)) != own:
                raise MismatchError(
                    f"rank 0's folder is {first}, but rank {channel.rank}'s is {own}. All ranks "
                    "share one; for a run of each rank's own, pass group=False."
                )

        channel.together(require_same_folder)
        return channel.from_leader(self._folder.candidates)

    def _restore_newest(self, channel: Channel, numbers: list[int]) -> Header:
        folder = self._folder

        def attempt(number: int) -> Header:
            version = channel.from_leader(lambda: folder.version(number))
            location, group = folder.file_of(number), self._group
            try:
                return restore_step(
                    self._held, location, group=group, config=self._config, step=number
                )
            except CorruptCheckpointError:
                folder.damaged[number] = version
                raise

        with channel.sharing_errors():  # a warning may be an error on some ranks
            return first_sound(numbers, attempt, where=folder.location.name, stacklevel=4)

    def _next(self, step: int, channel: Channel) -> int | None:
        self._wait()
        return next_step(step, self._last, self._folder.location.name, channel)

    def _wait(self, error: BaseException | None = None) -> None:
        if (pending := self._pending) is None:
            return
        try:
            if error is None:
                pending.wait()
            if error is None or pending.wait_after(error):
                self._last = pending.header.step
        finally:
            if pending.is_done:  # not after Ctrl-C
                self._pending = None
        while self._folder.warnings:
            warnings.warn(self._folder.warnings.pop(0), stacklevel=3)

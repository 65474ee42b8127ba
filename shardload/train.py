"""Ray Train: start from one ordinary checkpoint, save the run's steps, and resume from them."""

import inspect
import os
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, Self

import ray.train
import torch

from shardload._api.load_into import Optimizers, load_into
from shardload._api.load_shard import load_shard
from shardload._api.options import StorageOptions
from shardload._base.config import Config
from shardload._base.errors import WorldError
from shardload._distributed.process_groups import channel_for
from shardload._hosts.ray_train import reports
from shardload._hosts.ray_train.fallback import load_newest
from shardload._hosts.ray_train.run_storage import RunStorage
from shardload._hosts.ray_train.steps import Steps
from shardload._model.changes import Changes
from shardload._model.layout import accelerator_of
from shardload._model.restoration import Restored
from shardload._ray import internals
from shardload._read.shard import Shard
from shardload._runs.training_state import TrainingState
from shardload._storage.location import Location

__all__ = ["CheckpointManager", "LoadCallback", "get_shard", "restore"]

# These describe the first file. The run's own checkpoints are laid out as its loop saves them.
_FOR_URI_ONLY = {
    *("storage_options", "include", "exclude", "strip_prefix", "add_prefix", "byteorder"),
    *("key", "optimizer_key", "optimizer_uri", "strict", "dequantize"),
}

_installed: "LoadCallback | None" = None


class LoadCallback(internals.train_worker_callback()):  # type: ignore[misc]
    """For `RunConfig(callbacks=[...])`. Tells the workers what a new run starts from.

    Args:
        uri: The checkpoint to start from, until the run has reported one of its own.
        filename: The file to load in a reported checkpoint that holds several.
        **options: Keywords of `load_into` and `load_shard`. Those that describe a file, such as
            `key` and `storage_options`, apply to `uri` alone.
    """

    def __init__(
        self, uri: str | os.PathLike[str], *, filename: str | None = None, **options: Any
    ) -> None:
        known = {*_keywords(load_into), *_keywords(load_shard)} - {"optimizer", "group"}
        if unknown := sorted(options.keys() - known):
            raise TypeError(f"LoadCallback got the unexpected keyword {unknown[0]!r}")
        # Workers run in another directory, so a relative path is resolved now.
        location = Location.of(uri, options.pop("storage_options", None))
        places = [location]
        if options.get("optimizer_uri") is not None:
            options["optimizer_uri"] = Location.of(options["optimizer_uri"])
            places.append(options["optimizer_uri"])
        if any(place.handle is not None for place in places):
            raise ValueError("workers cannot read an open file; pass its path or URI")
        self._location, self._filename, self._options = location, filename, options

    def __repr__(self) -> str:
        return f"LoadCallback({self._location.name!r})"

    def after_init_train_context(self) -> None:
        # Nothing is read here: Ray Train would not apply FailureConfig to an error in a hook.
        global _installed
        _installed = self

    def _options_for(self, keywords: set[str]) -> dict[str, Any]:
        return {name: value for name, value in self._options.items() if name in keywords}


class CheckpointManager:
    """`shardload.CheckpointManager` for a Ray Train worker. Its folder is the run's storage.

    Each finished save is reported to Ray Train, whose `CheckpointConfig` decides which stay. Every
    worker makes a manager, and calls `restore` and `save`. Leaving its `with` block waits until the
    last save is whole and Ray Train has it.

    Args:
        model: A module, wrapped or sharded or not.
        optimizer: The optimizer, or a list of them.
        state: By name, objects with `state_dict` and `load_state_dict` that are alike on all
            workers, such as a scheduler. They may hold DTensors.
        rank_state: The same for objects that each worker has for itself, such as its data loader.
        storage_options: Settings of the store, as fsspec takes them, over those of the run's
            filesystem.
        config: Tuning and limits.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        optimizer: Optimizers = None,
        state: Mapping[str, Any] | None = None,
        rank_state: Mapping[str, Any] | None = None,
        storage_options: StorageOptions = None,
        config: Config | None = None,
    ) -> None:
        held = TrainingState(model, optimizer, state, rank_state)
        if not internals.is_train_worker():
            raise WorldError(
                "shardload.train.CheckpointManager works only in a Ray Train worker. Elsewhere, "
                "and with num_workers=0, use shardload.CheckpointManager(folder, model)."
            )
        reports.require_group()
        self._steps = Steps(held, RunStorage(storage_options, config))

    def __repr__(self) -> str:
        return f"CheckpointManager({self._steps.storage.location.name!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._steps.wait(error)

    def restore(self) -> int | None:
        """Put the run's newest sound step back into the model and all else. Every worker calls it.

        A damaged step is passed over with a warning, and taken off Ray Train's list. If all are
        damaged, that is an error. A new run gets the weights of its `LoadCallback`, if it has one,
        and that checkpoint's optimizer only if `optimizer_key` or `optimizer_uri` names it.

        Returns:
            The step that was restored, or None if the run is new.
        """
        if (step := self._steps.restore()) is None and (callback := _installed):
            held, options = self._steps.held, callback._options_for(_keywords(load_into))
            if any(options.get(name) is not None for name in ("optimizer_key", "optimizer_uri")):
                options["optimizer"] = held.optimizers or None
            options.setdefault("config", self._steps.storage.config)
            load_into(held.model, callback._location, **options)
        return step

    def save(self, step: int, *, metrics: Mapping[str, Any] | None = None) -> None:
        """Copy the state as it is now, and write it in the background. Every worker calls it.

        It first waits for the save before. It counts as one `ray.train.report`, and a failed save
        as a failure of the workers.

        Args:
            step: Its number, which must be above the last that was restored or saved. That one
                itself is not saved or reported again, with a warning.
            metrics: What Ray Train keeps with the checkpoint and scores it by; rank 0's count.
                They are copied as JSON, with tensors and arrays as numbers and lists. A score
                that is not finite is left out, and so ranks as the worst.
        """
        self._steps.save(step, metrics)

    def steps(self) -> list[int]:
        """The run's complete steps, oldest first. Any worker may call it alone.

        It first waits for the last save. It reads no tensor data, so it knows of a failed checksum
        only if `restore` has met it.
        """
        self._steps.wait()
        return self._steps.storage.complete_steps()


def restore(
    model: torch.nn.Module | Mapping[str, Any],
    *,
    optimizer: Optimizers = None,
    fallback: bool = False,
    **options: Any,
) -> Restored:
    """`load_into`, from the run's latest checkpoint or else from the callback's URI.

    Args:
        model: A module, wrapped or sharded or not, or a dict of tensors or DTensors.
        optimizer: The optimizer to resume, or a list of them.
        fallback: If the latest is incomplete or damaged, warn, take it off Ray Train's list and
            load the one before. If all are, that is an error. With `strict=False` it loads
            atomically, so that nothing of a damaged one stays in the model.
        **options: Keywords of `load_into`. They override the callback's, and apply every time.
    """
    with Changes(has_optimizer=optimizer is not None).stated_on_error():
        location, filename, defaults = _source(load_into)
    defaults["filename"] = filename
    if optimizer is None:
        defaults.pop("optimizer_uri", None)
    options = {**defaults, **options, "optimizer": optimizer}
    if not fallback or ray.train.get_checkpoint() is None:
        return load_into(model, location, **options)
    if not options.get("strict", True):
        options["atomic"] = True

    def load(name: str) -> Restored:
        return load_into(model, reports.checkpoint_of(name), **options)

    device = accelerator_of(model) or options.get("device", "auto")
    channel = channel_for(options.get("group"), device)
    names = channel.from_leader(reports.newest_first)
    storage = RunStorage(options.get("storage_options"), options.get("config"))
    at, restored = load_newest(channel, storage, names, load)
    reports.withdraw(channel, names[:at], names[at])
    return restored


def get_shard(**options: Any) -> Shard:
    """`load_shard`, from the run's latest checkpoint or else from the callback's URI.

    Args:
        **options: Keywords of `load_shard`. They override the callback's, and apply every time.
    """
    location, filename, defaults = _source(load_shard)
    return load_shard(location.child(filename) if filename else location, **{**defaults, **options})


def _keywords(function: Callable[..., Any]) -> set[str]:
    parameters = inspect.signature(function).parameters.values()
    return {parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY}


def _source(function: Callable[..., Any]) -> tuple[Any, str | None, dict[str, Any]]:
    """Where to load from, which file there, and with which keywords."""
    if (callback := _installed) is None:
        raise WorldError(
            "restore and get_shard work only in a Ray Train worker whose run has "
            "RunConfig(callbacks=[LoadCallback(uri)]). Elsewhere, call shardload.load_into."
        )
    reports.require_group()
    location, filename, keywords = callback._location, None, _keywords(function)
    if (latest := ray.train.get_checkpoint()) is not None:
        location, filename = Location.of(latest), callback._filename
        keywords -= _FOR_URI_ONLY
    return location, filename, callback._options_for(keywords)

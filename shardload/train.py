"""Ray Train: start from one ordinary checkpoint, and after a failure from the run's latest."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

import ray.train
import torch

from shardload._api.load_into import Optimizers, load_into
from shardload._api.load_shard import load_shard
from shardload._base.errors import WorldError
from shardload._model.changes import Changes
from shardload._model.restoration import Restored
from shardload._ray import internals
from shardload._read.shard import Shard
from shardload._storage.location import Location

__all__ = ["LoadCallback", "get_shard", "restore"]

# These describe the first file. The run's own checkpoints are laid out as its loop saves them.
_FOR_URI_ONLY = {
    *("storage_options", "include", "exclude", "strip_prefix", "add_prefix", "byteorder"),
    *("key", "optimizer_key", "optimizer_uri", "strict", "dequantize"),
}

_installed: "LoadCallback | None" = None


class LoadCallback(internals.train_worker_callback()):  # type: ignore[misc]
    """For `RunConfig(callbacks=[...])`. Tells `restore` and `get_shard` what to load.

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


def restore(
    model: torch.nn.Module | Mapping[str, Any],
    *,
    optimizer: Optimizers = None,
    **options: Any,
) -> Restored:
    """`load_into`, from the run's latest checkpoint or else from the callback's URI.

    Args:
        model: A module, wrapped or sharded or not, or a dict of tensors or DTensors.
        optimizer: The optimizer to resume, or a list of them.
        **options: Keywords of `load_into`. They override the callback's, and apply every time.
    """
    with Changes(has_optimizer=optimizer is not None).stated_on_error():
        location, filename, defaults = _source(load_into)
    defaults["filename"] = filename
    if optimizer is None:
        defaults.pop("optimizer_uri", None)
    return load_into(model, location, optimizer=optimizer, **{**defaults, **options})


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
    if ray.train.get_context().get_world_size() > 1 and not torch.distributed.is_initialized():
        raise WorldError("the workers have no process group to share a load; use TorchTrainer.")
    location, filename, keywords = callback._location, None, _keywords(function)
    if (latest := ray.train.get_checkpoint()) is not None:
        location, filename = Location.of(latest), callback._filename
        keywords -= _FOR_URI_ONLY
    options = {name: value for name, value in callback._options.items() if name in keywords}
    return location, filename, options

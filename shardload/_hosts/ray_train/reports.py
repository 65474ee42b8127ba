"""Ray Train's list of a run's checkpoints, as a worker reads it, adds to it and corrects it.

A checkpoint's name is its path within the run's folder.
"""

import json
import logging
import math
import posixpath
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import ray.train
import torch
from ray.train import Checkpoint

from shardload._base.errors import WorldError
from shardload._distributed.channel import Channel
from shardload._ray import internals

log = logging.getLogger("shardload")


def require_group() -> None:
    if ray.train.get_context().get_world_size() > 1 and not torch.distributed.is_initialized():
        raise WorldError("the workers have no process group to share a load; use TorchTrainer.")


def checkpoint_of(name: str) -> Checkpoint:
    filesystem, folder = internals.train_storage()
    return Checkpoint(posixpath.join(folder, name), filesystem)


def _name_of(path: str) -> str:
    return posixpath.relpath(path, internals.train_storage()[1])


def registered(timeout_s: float | None = None) -> list[str]:
    """The checkpoints' names, once Ray has every report so far and has applied `num_to_keep`."""
    mode = ray.train.CheckpointConsistencyMode.COMMITTED  # it does not wait for validations
    found = ray.train.get_all_reported_checkpoints(mode, timeout_s)
    return [_name_of(each.checkpoint.path) for each in found]


def newest_first() -> list[str]:
    registered()
    order = internals.train_report_order()
    return [_name_of(path) for path in sorted(order, key=order.__getitem__, reverse=True)]


def metrics_text(metrics: Mapping[str, Any] | None) -> str:
    """JSON, as Ray stores them. What it cannot store would end the run from its controller."""

    def plain(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise TypeError(f"one is a {type(value).__name__}")
        return value.tolist()

    if metrics is not None and not isinstance(metrics, Mapping):
        raise TypeError(f"metrics= takes a dict, not {type(metrics).__name__}")
    try:
        text = json.dumps(dict(metrics or {}), default=plain)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"metrics= takes numbers, text, arrays, plain tensors, and lists and dicts of them: "
            f"{error}."
        ) from None
    for holder, key in _scores_in(json.loads(text), name := internals.train_score_attribute()):
        if not isinstance(holder[key], int | float | None):
            raise TypeError(
                f"Ray Train scores this run's checkpoints by the metric {name!r}, so that must be "
                "one number. For a tensor, pass its .item() or .mean()."
            )
    return text


def _scores_in(
    metrics: dict[str, Any], name: str | None, prefix: str = ""
) -> Iterator[tuple[dict[str, Any], str]]:
    """Where the metric of that name is. For Ray, "a/b" is also "b" within "a"."""
    for key, value in list(metrics.items()):
        if isinstance(value, dict):
            yield from _scores_in(value, name, f"{prefix}{key}/")
        elif prefix + key == name:
            yield metrics, key


def _reportable(text: str) -> dict[str, Any]:
    """Without a score that is no finite number. Ray ranks a missing one as the worst.

    It stores NaN and infinity as null. After a restart, that fails every report of the run.
    """
    metrics = json.loads(text)
    for holder, key in _scores_in(metrics, internals.train_score_attribute()):
        if not (isinstance(holder[key], int | float) and math.isfinite(holder[key])):
            del holder[key]
    return metrics


def report(name: str, metrics: str, wait: Callable[[], None] = lambda: None) -> None:
    """Every worker calls it. Ray registers the checkpoint once `wait` has returned on them all.

    The barrier is here, on the training thread, so it has the same place among the user's reports
    on every worker. Ray calls `wait` on a thread of its own, and fails the worker if it raises.
    """

    def upload(checkpoint: Checkpoint, _: str) -> Checkpoint:
        wait()
        return checkpoint

    ray.train.report(
        _reportable(metrics),
        checkpoint_of(name),
        checkpoint_dir_name=name,
        checkpoint_upload_mode=ray.train.CheckpointUploadMode.ASYNC,
        delete_local_checkpoint_after_upload=False,
        checkpoint_upload_fn=upload,
    )


def withdraw(channel: Channel, damaged: Collection[str], restored: str) -> None:
    """Or they would take sound ones' places in `num_to_keep`, and be the run's latest or best."""

    def unregister() -> None:
        try:
            internals.unregister_train_checkpoints({checkpoint_of(name).path for name in damaged})
        except ImportError as error:  # the restore itself has worked
            log.warning("Ray Train still lists the damaged checkpoints: %s", error)

    if damaged:
        channel.from_leader(unregister)
        internals.set_train_checkpoint(checkpoint_of(restored))

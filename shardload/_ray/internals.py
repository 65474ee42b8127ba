"""Every private Ray name that shardload uses.

integration/test_ray_internals.py guards them, and test_train_{manager,storage}.py those in a run.
"""

import importlib
import inspect
import sys
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray

_CLIENT = "ray.util.client.common"
_TRAIN = "ray.train.v2._internal.execution"


def _private(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise _unsupported(f"lacks {module}.{name}") from error


@contextmanager
def _private_attributes() -> Iterator[None]:
    try:
        yield
    except AttributeError as error:
        raise _unsupported(f"has changed inside ({getattr(error, 'cause', error)})") from error


def _unsupported(how: str) -> ImportError:
    return ImportError(
        f"shardload does not support Ray {ray.__version__}, which {how}. "
        "Install ray[train]==2.61.0, or upgrade shardload."
    )


def call_in(actor: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """Start `function(instance, *arguments)` in any actor, whatever its class."""
    if isinstance(actor, ray.actor.ActorHandle):
        return actor.__ray_call__.remote(function, *arguments)
    # Ray Client's handle knows only the methods of the class as it was written.
    method = _private(_CLIENT, "ClientRemoteMethod")
    return method(actor, "__ray_call__", 1, inspect.signature(lambda *_: None)).remote(
        function, *arguments
    )


def is_actor(value: object) -> bool:
    if isinstance(value, ray.actor.ActorHandle):
        return True
    return _CLIENT in sys.modules and isinstance(value, _private(_CLIENT, "ClientActorHandle"))


def weak_handle(actor: Any) -> Callable[[], Any]:
    """Gives a handle later, or None, without keeping the actor alive until then."""
    if not isinstance(actor, ray.actor.ActorHandle):
        return weakref.ref(actor)
    core = _private("ray._private.worker", "global_worker").core_worker
    handle = core.get_actor_handle(actor._actor_id)
    return lambda: handle


def actor_id(actor: Any) -> str:
    return actor._actor_id.hex()


def started_cluster_address() -> str | None:
    """Where the cluster is that `ray start` began on this machine."""
    return _private("ray._private.utils", "read_ray_address")()


def ensure_default_token() -> Path:
    """Make the token that `ray.init` would, if it would. Returns where Ray keeps it."""
    module = "ray._private.authentication.authentication_token_setup"
    _private(module, "ensure_token_if_auth_enabled")(create_token_if_missing=True)
    return _private(module, "_get_default_token_path")()


@contextmanager
def node_on_loopback() -> Iterator[None]:
    """Ray reads RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER on import, which may be long past."""
    module, name = "ray._private.ray_constants", "ENABLE_RAY_CLUSTER"
    before, constants = _private(module, name), importlib.import_module(module)
    setattr(constants, name, False)
    try:
        yield
    finally:
        setattr(constants, name, before)


def train_worker_callback() -> Any:
    """The base class whose `after_init_train_context` runs on each Ray Train worker."""
    base = _private(f"{_TRAIN}.callback", "WorkerCallback")
    enabled = _private("ray.train.v2._internal.constants", "is_v2_enabled")()
    if not enabled or not hasattr(base, "after_init_train_context"):
        raise ImportError(
            f"shardload.train needs the worker callbacks of Ray Train v2, which this Ray "
            f"({ray.__version__}) lacks. Unset RAY_TRAIN_V2_ENABLED, or install ray[train]==2.61.0."
        )
    return base


def _train_worker() -> Any:
    return _private(f"{_TRAIN}.context", "get_train_context")()


def is_train_worker() -> bool:
    """Not in Ray Train's local mode, which has no controller and no storage."""
    return _private(f"{_TRAIN}.context", "_train_context") is not None


@_private_attributes()
def train_storage() -> tuple[Any, str]:
    """The run's pyarrow filesystem, and its folder there."""
    storage = _train_worker().get_storage()
    return storage.storage_filesystem, storage.experiment_fs_path


@_private_attributes()
def require_shared_train_storage() -> None:
    """Ray's check before it uploads: that this node sees the folder that the driver made."""
    _train_worker().get_storage()._check_validation_file()


@_private_attributes()
def train_score_attribute() -> str | None:
    config = _train_worker().train_run_context.run_config.checkpoint_config
    return config.checkpoint_score_attribute


# The functions that run in the controller are nested, so they travel by value and import nothing.


@_private_attributes()
def train_report_order() -> dict[str, int]:
    """By path, when each checkpoint was reported. Ray's public list may be in order of score."""

    def order(controller: Any) -> dict[str, int]:
        indices = controller._checkpoint_manager._checkpoint_to_report_index
        return {checkpoint.path: index for checkpoint, index in indices.items()}

    return ray.get(call_in(_train_worker().controller_actor, order))


@_private_attributes()
def unregister_train_checkpoints(paths: Collection[str]) -> None:
    """Take them off the run's list, so that Ray neither counts, returns nor deletes them.

    One that is being validated stays, since Ray would fail on the result.
    """

    def unregister(controller: Any) -> None:
        manager = controller._checkpoint_manager
        # Each name is read before any is set. Half an edit would leave a list that Ray cannot load.
        indices, pending = manager._checkpoint_to_report_index, manager._pending_training_results
        results, _ = manager._checkpoint_results, manager._latest_checkpoint_result
        write = manager._write_state_to_storage
        for checkpoint in [c for c in indices if c.path in paths and c not in pending]:
            del indices[checkpoint]
        kept = [result for result in results if result.checkpoint in indices]
        manager._checkpoint_results = kept
        manager._latest_checkpoint_result = max(
            kept, key=lambda result: indices[result.checkpoint], default=None
        )
        write()

    ray.get(call_in(_train_worker().controller_actor, unregister))


def set_train_checkpoint(checkpoint: Any) -> None:
    """What `ray.train.get_checkpoint` gives on this worker, until its next report."""
    _train_worker().checkpoint = checkpoint

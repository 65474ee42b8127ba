"""Every private Ray name that shardload uses. integration/test_ray_internals.py guards them."""

import importlib
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray

_CLIENT = "ray.util.client.common"


def _private(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"shardload does not support Ray {ray.__version__}, which lacks {module}.{name}. "
            "Install ray[train]==2.61.0, or upgrade shardload."
        ) from error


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
    base = _private("ray.train.v2._internal.execution.callback", "WorkerCallback")
    enabled = _private("ray.train.v2._internal.constants", "is_v2_enabled")()
    if not enabled or not hasattr(base, "after_init_train_context"):
        raise ImportError(
            f"shardload.train needs the worker callbacks of Ray Train v2, which this Ray "
            f"({ray.__version__}) lacks. Unset RAY_TRAIN_V2_ENABLED, or install ray[train]==2.61.0."
        )
    return base

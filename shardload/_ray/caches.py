"""Keeps a `TensorCache` alive in the caller's actors for as long as the driver's is."""

import atexit
import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import ray

from shardload._memory.cache import TensorCache
from shardload._ray import internals

_EXIT_WAIT_S = 5.0

# In an actor, by lease: the caches that it holds for drivers.
_held: dict[str, TensorCache] = {}
# In a driver, by lease: the way to each actor that holds one.
_leases: dict[str, Callable[[], Any]] = {}


def keep_in(actors: Sequence[Any], cache: TensorCache) -> None:
    for actor in actors:
        lease = f"{cache._id}/{internals.actor_id(actor)}"
        _leases[lease] = internals.weak_handle(actor)
        cache._when_released(lease, partial(_end, lease))
        # Every time, since the actor may have been restarted.
        internals.call_in(actor, _hold, lease, cache)
    # A detached actor outlives the driver. Registered last, this runs before Ray's own exit.
    atexit.unregister(_end_all)
    atexit.register(_end_all)


def _end(lease: str) -> Any:
    find = _leases.pop(lease, None)
    if find is None or not ray.is_initialized() or (actor := find()) is None:
        return None
    # The actor may be gone, or belong to a Ray that has since been shut down.
    with contextlib.suppress(ray.exceptions.RayError, ValueError):
        return internals.call_in(actor, _drop, lease)
    return None


def _end_all() -> None:
    if calls := [call for lease in list(_leases) if (call := _end(lease)) is not None]:
        ray.wait(calls, num_returns=len(calls), timeout=_EXIT_WAIT_S)


def _hold(_: Any, lease: str, cache: TensorCache) -> None:
    _held[lease] = cache


def _drop(_: Any, lease: str) -> None:
    _held.pop(lease, None)

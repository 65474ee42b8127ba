"""The caller's handle on a checkpoint that lives on Ray workers."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from shardload._base.errors import WorldError
from shardload._base.text import listed, nearest, quoted
from shardload._memory.allocator import CPU
from shardload._planning.selection import Selected
from shardload._ray import worker
from shardload._read.report import Report
from shardload._read.shard import Shard
from shardload._rebuild.builder import Builder
from shardload._rebuild.resolver import Resolver
from shardload._types.manifest import TensorInfo

if TYPE_CHECKING:
    from shardload._ray.world import RayWorld

T = TypeVar("T")


class DistributedCheckpoint:
    """What `load_distributed` returns. Close it, or use it in a `with` block."""

    def __init__(
        self,
        world: RayWorld,
        selected: Selected,
        holders: range,
        resolver: Resolver,
        report: Report,
    ) -> None:
        self.report = report
        self._world, self._selected, self._holders = world, selected, holders
        self._resolver, self._name = resolver, selected.manifest.uri
        self._close = weakref.finalize(self, world.close)
        self._close.atexit = False  # Ray may have gone by then, and takes our actors with it

    def map(self, fn: Callable[[Shard], T]) -> list[T]:
        """Call a function on every worker at once. Returns the results by rank.

        Args:
            fn: Gets the worker's `Shard`. Ray pickles it, and what it returns.
        """
        world = self._open_world()
        return world.results((r, world.call(r, worker.apply, fn)) for r in range(world.size))

    def fetch(self, name: str) -> torch.Tensor:
        """One tensor, copied to this process's CPU.

        Args:
            name: Its dotted path, as `strip_prefix` and `add_prefix` left it.
        """
        tensors = self._selected.tensors
        if name not in tensors:
            raise KeyError(
                f"{self._name} has no loaded tensor {quoted(name)}; "
                f"the nearest are {listed(nearest(name, tensors))}"
            )
        return self._copy(tensors[name].node, [tensors[name]], trim=True)

    def gather(self) -> Any:
        """The object that `torch.load` gives, on this process's CPU."""
        return self._copy(self._selected.root, self._selected.tensors.values(), trim=False)

    def close(self) -> None:
        """End the actors that the load started, and drop the shards of borrowed ones."""
        self._close()

    def __enter__(self) -> DistributedCheckpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"DistributedCheckpoint({self._name!r}, {self._world.size} ranks)"

    def _open_world(self) -> RayWorld:
        if not self._close.alive:
            raise WorldError(f"{self._name} has been closed. Load it again.")
        return self._world

    def _copy(self, node: Any, tensors: Iterable[TensorInfo], *, trim: bool) -> Any:
        from shardload._ray.copies import copy_to_caller  # imports Ray

        world = self._open_world()
        slots, targets = copy_to_caller(self._name, world, self._holders, list(tensors), trim=trim)
        return Builder(self._resolver, slots, targets, CPU).build(node)

"""Gets a rank ready to read: finds or allocates its targets, and says what is still wanted."""

from collections.abc import Hashable, Mapping, Sequence

import torch

from shardload._base.pausing import gc_paused
from shardload._memory import allocator
from shardload._memory.cache import TensorCache, keys_of
from shardload._memory.destinations import Destinations
from shardload._native.arena import Arena
from shardload._native.direct_io import ALIGNMENT
from shardload._native.page_pool import PagePool
from shardload._types.manifest import Manifest
from shardload._types.work import Demand

# What torch's own allocator gives, and so what a kernel may count on.
_TENSOR_ALIGNMENT = 64


class Allocation:
    """`given` holds targets that exist already; `filled` names those with the right contents.

    New targets lie in `reserve` while it lasts, or in `pool`, where a disk fills them with no copy.
    `cache_context` is all besides the file that decides what a cached target holds.
    """

    @gc_paused()
    def __init__(
        self,
        manifest: Manifest,
        demand: Demand,
        devices: Sequence[torch.device],
        *,
        cache: TensorCache | None = None,
        cache_context: Hashable = None,
        given: Mapping[int, torch.Tensor] | None = None,
        filled: frozenset[int] = frozenset(),
        resizable: bool = False,
        reserve: Arena | None = None,
        pool: PagePool | None = None,
        is_known_to_fit: bool = False,
    ) -> None:
        known, self._cache, self._records = dict(given or {}), cache, manifest.records
        self.filled = {*filled, *(i for i, device in enumerate(devices) if device.type == "meta")}
        # How far the cached targets had been checked.
        self.statuses: set[str] = set()
        self._misses: dict[int, Hashable] = {}
        keys = {} if cache is None else keys_of(demand, devices, manifest, cache_context)
        for index, key in keys.items():
            if cache is None or index in known or index in self.filled:
                continue
            if hit := cache._get(key):
                known[index] = hit[0].detach()
                self.filled.add(index)
                self.statuses.add(hit[1])
            else:
                self._misses[index] = key
        new = [index for index in range(len(devices)) if index not in known]
        targets, places = [demand.targets[i] for i in new], [devices[i] for i in new]
        is_on_disk = manifest.store.involves_a_disk
        offsets = _page_offsets(manifest, demand) if is_on_disk and not resizable else {}
        made = allocator.allocate(
            manifest.uri,
            targets,
            places,
            resizable=resizable,
            page_offsets=[offsets.get(index, 0) for index in new],
            reserve=reserve,
            pool=pool,
            is_known_to_fit=is_known_to_fit,
        )
        known.update(zip(new, made, strict=True))
        self.targets = [known[index] for index in range(len(devices))]
        self.devices = {target.device for target in self.targets}
        self.demand = unfilled(demand, self.filled)
        self.destinations = Destinations(self.targets, self.demand.items)

    def commit(self, checksum: str) -> None:
        """Call once the load has passed validation."""
        if self._cache is None:
            return
        items = (w for w in self.demand.items if w.target in self._misses)
        no_crc = {w.target for w in items if not self._records[w.record].has_crc}
        for index, key in self._misses.items():
            status = "unavailable" if index in no_crc and checksum == "partial" else checksum
            self._cache._put(key, self.targets[index].detach(), status)


def _page_offsets(manifest: Manifest, demand: Demand) -> dict[int, int]:
    """By target, where its first bytes lie within a page of the file."""
    records = manifest.records
    starts = ((w.target, records[w.record].offset + w.start) for w in reversed(demand.items))
    return {target: at % ALIGNMENT for target, at in starts if at % _TENSOR_ALIGNMENT == 0}


def unfilled(demand: Demand, filled: set[int]) -> Demand:
    if not filled:
        return demand
    return Demand(demand.targets, [item for item in demand.items if item.target not in filled])

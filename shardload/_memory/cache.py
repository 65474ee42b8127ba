"""Keeps loaded records, so that a second load onto the same device shares them."""

import threading
import uuid
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from shardload._base.text import format_size, parse_size
from shardload._types.manifest import Manifest
from shardload._types.work import Demand

# The caches that were unpickled in this process, for as long as something else holds them.
_received: weakref.WeakValueDictionary[str, "TensorCache"] = weakref.WeakValueDictionary()


class TensorCache:
    """Holds up to `max_bytes` of tensors, and drops the least recently used first.

    Loads that hit it share memory: a change to one of their tensors shows in all of them. On the
    caller's own Ray actors it keeps tensors in each, until it is cleared or dropped here.

    Args:
        max_bytes: The most to hold in each process, as a number or as text such as "16GiB".
    """

    def __init__(self, max_bytes: int | str = "16GiB") -> None:
        self._max_bytes = parse_size(max_bytes) if isinstance(max_bytes, str) else max_bytes
        if self._max_bytes < 0:
            raise ValueError(f"max_bytes must not be negative, not {max_bytes}")
        self._id = uuid.uuid4().hex
        self._entries: OrderedDict[Hashable, tuple[torch.Tensor, str]] = OrderedDict()
        self._nbytes = 0
        self._lock = threading.Lock()
        self._releases: dict[Hashable, Callable[[], object]] = {}

    @property
    def nbytes(self) -> int:
        """The bytes held in this process."""
        return self._nbytes

    def clear(self) -> None:
        """Drop every tensor, here and in the actors that hold some for this cache."""
        with self._lock:
            releases, self._releases = self._releases, {}
            self._entries.clear()
            self._nbytes = 0
            self._id = self._id.partition("/")[0] + "/" + uuid.uuid4().hex
        for release in releases.values():
            release()

    def __repr__(self) -> str:
        return f"TensorCache({format_size(self._nbytes)} of {format_size(self._max_bytes)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive, (self._id, self._max_bytes)

    def _when_released(self, holder: Hashable, release: Callable[[], object]) -> None:
        """Call `release` once for each `holder`, when this cache is cleared or dropped."""
        with self._lock:
            if holder not in self._releases:
                self._releases[holder] = weakref.finalize(self, release)

    def _get(self, key: Hashable) -> tuple[torch.Tensor, str] | None:
        with self._lock:
            if found := self._entries.get(key):
                self._entries.move_to_end(key)
            return found

    def _put(self, key: Hashable, tensor: torch.Tensor, checksum: str) -> None:
        with self._lock:
            if key in self._entries or tensor.nbytes > self._max_bytes:
                return
            self._entries[key] = tensor, checksum
            self._nbytes += tensor.nbytes
            while self._nbytes > self._max_bytes:
                self._nbytes -= self._entries.popitem(last=False)[1][0].nbytes


def _receive(cache_id: str, max_bytes: int) -> TensorCache:
    """Tensors never travel with a cache. Each process has its own, emptied after a `clear`."""
    family = cache_id.partition("/")[0]
    cache = _received.setdefault(family, TensorCache(max_bytes))
    if cache._id != cache_id:
        cache.clear()
        cache._id = cache_id
    return cache


def keys_of(
    demand: Demand, devices: Sequence[torch.device], manifest: Manifest, context: Hashable
) -> dict[int, Hashable]:
    """By target, all that decides its contents. An object with no version is never cached."""
    sources: dict[int, list[Hashable]] = defaultdict(list)
    unversioned = set()
    for item in demand.items:
        record = manifest.records[item.record]
        if not (file := manifest.files[record.file]).version:
            unversioned.add(item.target)
        where = file, record.offset, record.crc, record.swap_width, item.start, item.stop
        how = item.dtype, item.region, item.origin, frozenset(item.bits or ())
        sources[item.target].append((where, how))
        if item.scaled_by:  # the items of the scales come before those of their codes
            scaling, scales = item.scaled_by
            sources[item.target] += scaling.block, scaling.origin, scaling.region, *sources[scales]
            if scales in unversioned:
                unversioned.add(item.target)
    return {
        index: (context, devices[index], demand.targets[index][:2], *found)
        for index, found in sources.items()
        if index not in unversioned
    }

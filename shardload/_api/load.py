"""`load`: `torch.load`, in parallel and verified."""

import pickle
from collections.abc import Callable
from typing import Any

import torch

from shardload._api.options import ByteOrder, StorageOptions, Uri, make_job
from shardload._base.config import Config
from shardload._base.pausing import gc_paused
from shardload._distributed import devices
from shardload._distributed.channel import Channel
from shardload._engine import collective
from shardload._engine.allocation import Allocation
from shardload._engine.cache import TensorCache
from shardload._engine.job import Job
from shardload._engine.mapping import mapped_targets
from shardload._engine.memory import CPU, tensor_over
from shardload._engine.progress import ProgressOption
from shardload._engine.report import Report
from shardload._planning.selection import Globs
from shardload._planning.splits import shares_of
from shardload._rebuild.builder import Builder
from shardload._rebuild.resolver import Resolver
from shardload._types.manifest import Manifest
from shardload._types.work import NOWHERE, Demand


def load(
    uri: Uri,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = False,
    encoding: str = "utf-8",
    storage_options: StorageOptions = None,
    include: Globs = None,
    exclude: Globs = None,
    strip_prefix: str = "",
    add_prefix: str = "",
    dtype: torch.dtype | None = None,
    byteorder: ByteOrder = None,
    checksum: bool | None = None,
    cache: TensorCache | None = None,
    progress: ProgressOption = None,
    on_report: Callable[[Report], object] | None = None,
    config: Config | None = None,
) -> Any:
    """Load a checkpoint into this process, as `torch.load` does.

    As in torch, `weights_only` is True unless a `pickle_module` is given. `checksum` is True
    unless `mmap` is. `on_report` is called with the load's Report.
    """
    if weights_only and pickle_module is not None:
        raise ValueError("pickle_module may run any code; pass weights_only=False with it")
    job = make_job(
        uri,
        storage_options=storage_options,
        byteorder=byteorder,
        weights_only=pickle_module is None if weights_only is None else weights_only,
        config=config,
        include=include,
        exclude=exclude,
        strip_prefix=strip_prefix,
        add_prefix=add_prefix,
        dtype=dtype,
        checksum=not mmap if checksum is None else checksum,
        cache=cache,
        progress=progress,
        encoding=encoding,
    )
    if mmap and job.location.scheme != "file":
        raise ValueError(f"mmap=True needs the path of a local file, not {job.location.name}")
    with gc_paused():
        manifest = job.read_manifest()
        selected, name = job.select(manifest), manifest.uri
        [share] = shares_of(selected, "records", 1)
        locate = devices.by_saved_location(name, "cpu" if callable(map_location) else map_location)
        places = [locate(target.location) for target in share.demand.targets]
        allocation = _allocation(job, manifest, share.demand, places, mmap=bool(mmap))
        shown = ",".join(sorted(map(str, set(places) or {CPU})))
        report = collective.fill(Channel(), job, manifest, allocation, selected.skipped, shown)
        targets = allocation.targets
        if callable(map_location):
            tags = (target.location for target in share.demand.targets)
            targets = [
                _moved(name, *pair, map_location) for pair in zip(targets, tags, strict=True)
            ]
        resolver = Resolver(name, job.reading.weights_only, (pickle_module or pickle).Unpickler)
        loaded = Builder(resolver, share.slots, targets, map_location).build(selected.root)
    if job.location.handle is not None:  # another checkpoint may follow
        job.location.handle.seek(job.location.origin + manifest.ends_at)
    if on_report:
        on_report(report)
    return loaded


def _allocation(
    job: Job, manifest: Manifest, demand: Demand, places: list[torch.device], *, mmap: bool
) -> Allocation:
    use = job.cache_use(manifest)
    if not mmap:
        return Allocation(manifest.uri, demand, places, use)
    mapped = mapped_targets(manifest, demand, places)
    allocation = Allocation(
        manifest.uri, demand, places, use, given=mapped, filled=frozenset(mapped)
    )
    if job.reading.checksum:
        checked = [item._replace(target=NOWHERE) for item in demand.items if item.target in mapped]
        allocation.demand = Demand(demand.targets, [*allocation.demand.items, *checked])
    return allocation


def _moved(name: str, target: torch.Tensor, tag: str, map_location: Any) -> torch.Tensor:
    """As in torch, a callable gets each storage on the CPU, and None means "as it was saved"."""
    storage = map_location(target.untyped_storage(), tag)
    if storage is None:
        return target.to(devices.by_saved_location(name, None)(tag))
    return tensor_over(storage.untyped(), target.dtype, tuple(target.shape))

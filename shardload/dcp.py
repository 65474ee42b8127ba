"""A storage reader for `torch.distributed.checkpoint.load`."""

import os
import time
import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint import LoadPlan, LoadPlanner, Metadata, StorageReader
from torch.futures import Future

from shardload._api.options import ByteOrder, Checksum, StorageOptions, Uri, load_options
from shardload._base.config import Config
from shardload._distributed.channel import Channel
from shardload._distributed.process_groups import channel_for
from shardload._hosts.dcp.catalog import Catalog, read_catalog
from shardload._hosts.dcp.plan_executor import PlanExecutor
from shardload._read.progress import ProgressOption
from shardload._read.report import Report
from shardload._storage.location import Location

__all__ = ["Reader"]


@dataclass(frozen=True)
class _Loaders:
    """How many ranks take part. `dcp.load` tells its reader nothing else about its group."""

    count: int


class Reader(StorageReader):
    """Pass it to `dcp.load` as `storage_reader`. It opens every format that shardload reads.

    If the load raises, the state dict may be partly overwritten.

    Args:
        uri: A path, a URI or a seekable binary file. `dcp.load(checkpoint_id=...)` replaces it.
        storage_options: Settings for fsspec, such as credentials and an endpoint.
        group: The `process_group` that `dcp.load` is given, if that is not the default one.
            With False each rank reads alone.
        strip_prefix: Taken off the front of each saved name that starts with it.
        add_prefix: Put in front of each name, after that.
        byteorder: "little" or "big", for a file that does not say.
        weights_only: Refuse a pickle that would run code. False only for files that you trust.
        checksum: Check the file's checksums, or else its store's. "required" also reads whatever
            more that takes, and refuses a load that nothing can verify.
        progress: True or False for a bar, or a function of (done_bytes, total_bytes). By default a
            bar in a terminal or notebook. Only rank 0 shows it.
        config: Tuning and limits.
    """

    report: Report | None = None
    """That of the last load, for all its ranks. None until one has succeeded."""

    def __init__(
        self,
        uri: Uri,
        *,
        storage_options: StorageOptions = None,
        group: Any = None,
        strip_prefix: str = "",
        add_prefix: str = "",
        byteorder: ByteOrder = None,
        weights_only: bool = True,
        checksum: Checksum = True,
        progress: ProgressOption = None,
        config: Config | None = None,
    ) -> None:
        self._options = load_options(
            uri,
            storage_options=storage_options,
            byteorder=byteorder,
            weights_only=weights_only,
            config=config,
            checksum=checksum,
            progress=progress,
        )
        self._storage_options, self._group = storage_options, group
        self._prefixes = strip_prefix, add_prefix
        self._catalog: Catalog | None = None
        self._failure: Exception | None = None

    @property
    def checkpoint_id(self) -> str:
        """The URI without any credentials, since torch logs it."""
        return self._options.location.name

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return isinstance(checkpoint_id, str | os.PathLike)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id and checkpoint_id != self.checkpoint_id:
            location = Location.of(checkpoint_id, self._storage_options)
            self._options = replace(self._options, location=location)
        self._catalog = self._failure = self.report = None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        """What the checkpoint holds. Any rank may call it alone."""
        # After an error, torch asks again with `rank`, and would turn a second one into an
        # AssertionError. From `set_up_storage_reader`, the error reaches the caller as itself.
        if "rank" in kwargs and self._failure is not None:
            return Metadata({}, planner_data={})
        self.reset()
        try:
            self._catalog = read_catalog(self._options).renamed(self.checkpoint_id, *self._prefixes)
        except Exception as error:
            self._failure = error
            raise
        return self._catalog.metadata

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        if self._failure is not None:
            raise self._failure

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return [replace(plan, storage_data=_Loaders(len(plans))) for plan in plans]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        if self._catalog is None:
            raise RuntimeError("call read_metadata before read_data, as dcp.load does")
        executor = PlanExecutor(self._channel(plan), self._catalog, plan.items, planner)
        self.report = executor.run(replace(self._options, began=time.perf_counter()))
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _channel(self, plan: LoadPlan) -> Channel:
        if self._group is False or plan.storage_data == _Loaders(1) or not dist.is_initialized():
            return Channel()
        if plan.storage_data == _Loaders(dist.get_world_size(self._group)):
            return channel_for(self._group)
        warnings.warn(
            f"{self.checkpoint_id}: each rank reads for itself. To read each byte once, give "
            "Reader(group=...) the process_group of dcp.load, and keep the plans' storage_data.",
            stacklevel=2,
        )
        return Channel()

"""A checkpoint plugin for Lightning's Trainer and Fabric."""

import importlib
import pickle
from typing import Any

from shardload._api.load import load
from shardload._api.options import Checksum, StorageOptions, Uri, make_job
from shardload._base import hosts
from shardload._base.config import Config
from shardload._distributed.channel import Channel
from shardload._distributed.devices import CPU
from shardload._distributed.group_channel import channel_for
from shardload._engine import collective
from shardload._engine.allocation import Allocation
from shardload._engine.job import Job
from shardload._engine.progress import ProgressOption
from shardload._engine.report import Report
from shardload._planning.splits import share_of
from shardload._rebuild.builder import Builder
from shardload._rebuild.resolver import Resolver

__all__ = ["CheckpointIO"]

_MINIMUM = "2.6"
# Lightning comes as two packages, and each takes only plugins of its own class.
_PLUGINS = [
    importlib.import_module(f"{fabric}.plugins")
    for package, fabric in (
        ("lightning", "lightning.fabric"),
        ("pytorch-lightning", "lightning_fabric"),
    )
    if hosts.installed(package, _MINIMUM)
]
if not _PLUGINS:
    hosts.require("lightning", _MINIMUM, extra="lightning")
_TorchCheckpointIO: Any = _PLUGINS[0].TorchCheckpointIO


class CheckpointIO(_TorchCheckpointIO):
    """Loads checkpoints through shardload. Lightning saves and removes them, as it did before.

    Args:
        storage_options: Settings for fsspec, such as credentials and an endpoint. For loads only.
        share_reads: Under a process group, read each byte of a remote checkpoint once for all
            ranks. All must then load together, as they do in `Trainer.fit` and `Fabric.load`.
        weights_only: Refuse a pickle that would run code, unless the loading call says otherwise.
        checksum: Check the file's checksums, or else its store's. "required" also reads whatever
            more that takes, and refuses a load that nothing can verify.
        progress: True or False for a bar, or a function of (done_bytes, total_bytes). By default a
            bar in a terminal or notebook.
        config: Tuning and limits.
    """

    report: Report | None = None
    """That of the last load. None until one has succeeded."""

    def __init__(
        self,
        *,
        storage_options: StorageOptions = None,
        share_reads: bool = True,
        weights_only: bool = True,
        checksum: Checksum = True,
        progress: ProgressOption = None,
        config: Config | None = None,
    ) -> None:
        super().__init__()
        self._share_reads = share_reads
        self._options: dict[str, Any] = {
            "storage_options": storage_options,
            "weights_only": weights_only,
            "checksum": checksum,
            "progress": progress,
            "config": config,
        }

    def load_checkpoint(
        self, path: Uri, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> Any:
        """The whole checkpoint, once all of it has been checked.

        Args:
            path: A path or a URI.
            map_location: As in `torch.load`. With anything but "cpu", each rank reads for itself.
            weights_only: Overrides the plugin's own, unless it is None.
        """
        self.report, options = None, dict(self._options)
        if weights_only is not None:
            options["weights_only"] = weights_only
        if map_location != "cpu":
            return load(path, map_location, on_report=self._keep, **options)
        job = make_job(path, byteorder=None, **options)
        channel = _channel(job) if self._share_reads else Channel()
        with channel.sharing_errors():
            checkpoint, report = job.run(lambda job: _load_whole(channel, job))
            channel.vote()
        self._keep(report)
        return checkpoint

    def _keep(self, report: Report) -> None:
        self.report = report


for _plugins in _PLUGINS:
    _plugins.CheckpointIO.register(CheckpointIO)


def _channel(job: Job) -> Channel:
    # A local path may be each node's own copy, and the page cache already shares it on one.
    if job.location.scheme in ("file", "handle"):
        return Channel()
    channel = channel_for(None)
    is_one_checkpoint = channel.broadcast(len(set(channel.gather(job.location.name))) == 1)
    return channel if is_one_checkpoint else Channel()


def _load_whole(channel: Channel, job: Job) -> tuple[Any, Report]:
    manifest = collective.shared_manifest(channel, job)
    selected = job.select(manifest)
    share = share_of(selected, channel.size, channel.rank, "replicate")
    allocation = Allocation(manifest.uri, share.demand, [CPU] * len(share.demand.targets), None)
    report = collective.fill(channel, job, manifest, allocation, selected.skipped, str(CPU))
    # Looked up now: while it resumes, Lightning swaps in an unpickler that knows its old names.
    resolver = Resolver(manifest.uri, job.reading.weights_only, pickle.Unpickler)
    return Builder(resolver, share.slots, allocation.targets, "cpu").build(selected.root), report

"""A checkpoint plugin for Lightning's Trainer and Fabric."""

import importlib
from typing import Any

from shardload._api.load import load, read_whole
from shardload._api.options import Checksum, StorageOptions, Uri, load_options
from shardload._base import hosts
from shardload._base.config import Config
from shardload._distributed.channel import Channel
from shardload._distributed.process_groups import channel_for
from shardload._hosts import lightning as files
from shardload._read.checkpoint import run
from shardload._read.progress import ProgressOption
from shardload._read.report import Report
from shardload._storage.location import Location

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
    """Loads, saves and removes checkpoints through shardload. They stay `torch.save` files.

    Args:
        storage_options: Settings for fsspec, such as credentials and an endpoint.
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
        asked = load_options(path, byteorder=None, **options)
        channel = _channel(asked.location) if self._share_reads else Channel()
        checkpoint, self.report = run(asked, channel, lambda opened: read_whole(opened, "cpu"))
        return checkpoint

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Uri, storage_options: StorageOptions = None
    ) -> None:
        """Write a checkpoint from this process alone. The old file stays until the new is whole.

        Args:
            checkpoint: What `torch.save` takes.
            path: A path or a URI.
            storage_options: Added to the plugin's own, for this call.
        """
        files.save(checkpoint, Location.of(self._location(path), storage_options), self._config)

    def remove_checkpoint(self, path: Uri) -> None:
        """Remove a checkpoint, if it is there.

        Args:
            path: A path or a URI: of a file, or of the folder that a sharded strategy wrote.
        """
        files.remove(self._location(path), self._config)

    def _location(self, path: Uri) -> Location:
        return Location.of(path, self._options["storage_options"])

    @property
    def _config(self) -> Config:
        return self._options["config"] or Config()

    def _keep(self, report: Report) -> None:
        self.report = report


for _plugins in _PLUGINS:
    _plugins.CheckpointIO.register(CheckpointIO)


def _channel(location: Location) -> Channel:
    # A local path may be each node's own copy, and the page cache already shares it on one.
    if location.scheme in ("file", "handle"):
        return Channel()
    channel = channel_for(None)
    return channel if len(set(channel.all_gather(location.name))) == 1 else Channel()

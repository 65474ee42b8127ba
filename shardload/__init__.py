"""Load one PyTorch checkpoint from S3, GCS or disk onto many workers, fast and verified."""

import importlib
from typing import TYPE_CHECKING

from shardload._base.errors import (
    CorruptCheckpointError,
    IncompleteLoadError,
    LimitError,
    MismatchError,
    ShardloadError,
    SourceChangedError,
    UnsafeCheckpointError,
    UnsupportedFormatError,
    WorldError,
)

if TYPE_CHECKING:
    from shardload._api.async_save import async_save
    from shardload._api.checkpoint_manager import CheckpointManager
    from shardload._api.diff import DiffResult, TensorDiff, diff
    from shardload._api.export import ExportResult, export
    from shardload._api.inspect import inspect, plan
    from shardload._api.latest import latest
    from shardload._api.load import load
    from shardload._api.load_distributed import load_distributed
    from shardload._api.load_into import load_into
    from shardload._api.load_shard import load_shard
    from shardload._api.save import save
    from shardload._api.snapshot import snapshot
    from shardload._api.stream import TensorStream, stream
    from shardload._api.verify import verify
    from shardload._base.config import Config
    from shardload._diff.block_diff import ValueDiff
    from shardload._memory.cache import TensorCache
    from shardload._model.restoration import Restored
    from shardload._planning.plan import Plan
    from shardload._ray.checkpoint import DistributedCheckpoint
    from shardload._read.report import RankReport, Report
    from shardload._read.shard import Shard
    from shardload._types.manifest import Manifest, TensorInfo

__all__ = [
    "CheckpointManager",
    "Config",
    "CorruptCheckpointError",
    "DiffResult",
    "DistributedCheckpoint",
    "ExportResult",
    "IncompleteLoadError",
    "LimitError",
    "Manifest",
    "MismatchError",
    "Plan",
    "RankReport",
    "Report",
    "Restored",
    "Shard",
    "ShardloadError",
    "SourceChangedError",
    "TensorCache",
    "TensorDiff",
    "TensorInfo",
    "TensorStream",
    "UnsafeCheckpointError",
    "UnsupportedFormatError",
    "ValueDiff",
    "WorldError",
    "async_save",
    "diff",
    "export",
    "inspect",
    "latest",
    "load",
    "load_distributed",
    "load_into",
    "load_shard",
    "plan",
    "save",
    "snapshot",
    "stream",
    "verify",
]

# Imported on first use, so that the command line can answer --help without torch.
_HOMES = {
    "CheckpointManager": "_api.checkpoint_manager",
    "Config": "_base.config",
    "DiffResult": "_api.diff",
    "DistributedCheckpoint": "_ray.checkpoint",
    "ExportResult": "_api.export",
    "Manifest": "_types.manifest",
    "Plan": "_planning.plan",
    "RankReport": "_read.report",
    "Report": "_read.report",
    "Restored": "_model.restoration",
    "Shard": "_read.shard",
    "TensorCache": "_memory.cache",
    "TensorDiff": "_api.diff",
    "TensorInfo": "_types.manifest",
    "TensorStream": "_api.stream",
    "ValueDiff": "_diff.block_diff",
    "async_save": "_api.async_save",
    "diff": "_api.diff",
    "export": "_api.export",
    "inspect": "_api.inspect",
    "latest": "_api.latest",
    "load": "_api.load",
    "load_distributed": "_api.load_distributed",
    "load_into": "_api.load_into",
    "load_shard": "_api.load_shard",
    "plan": "_api.inspect",
    "save": "_api.save",
    "snapshot": "_api.snapshot",
    "stream": "_api.stream",
    "verify": "_api.verify",
}
_ADAPTERS = ("dcp", "lightning", "train", "transformers", "vllm")

if not TYPE_CHECKING:  # so that type checkers still catch a misspelt name

    def __getattr__(name: str) -> object:
        if name in _ADAPTERS:
            return importlib.import_module(f"shardload.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'shardload' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"shardload.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__

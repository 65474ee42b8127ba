"""Load one PyTorch checkpoint from S3, GCS or disk onto many workers, fast and verified."""

import importlib
import logging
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
    from shardload._api.examining import inspect, plan, verify
    from shardload._api.in_group import load_into, load_shard
    from shardload._api.local import load
    from shardload._api.on_ray import load_distributed
    from shardload._base.config import Config
    from shardload._execution.cache import TensorCache
    from shardload._planning.plan import Plan
    from shardload._restore.restoration import Restored
    from shardload._types.manifest import Manifest
    from shardload._validation.report import Report
    from shardload._worlds.distributed_checkpoint import DistributedCheckpoint
    from shardload._worlds.shard import Shard

__all__ = [
    "Config",
    "CorruptCheckpointError",
    "DistributedCheckpoint",
    "IncompleteLoadError",
    "LimitError",
    "Manifest",
    "MismatchError",
    "Plan",
    "Report",
    "Restored",
    "Shard",
    "ShardloadError",
    "SourceChangedError",
    "TensorCache",
    "UnsafeCheckpointError",
    "UnsupportedFormatError",
    "WorldError",
    "inspect",
    "load",
    "load_distributed",
    "load_into",
    "load_shard",
    "plan",
    "verify",
]

# Imported on first use, so that the command line can answer --help without torch.
_HOMES = {
    "Config": "_base.config",
    "DistributedCheckpoint": "_worlds.distributed_checkpoint",
    "Manifest": "_types.manifest",
    "Plan": "_planning.plan",
    "Report": "_validation.report",
    "Restored": "_restore.restoration",
    "Shard": "_worlds.shard",
    "TensorCache": "_execution.cache",
    "inspect": "_api.examining",
    "load": "_api.local",
    "load_distributed": "_api.on_ray",
    "load_into": "_api.in_group",
    "load_shard": "_api.in_group",
    "plan": "_api.examining",
    "verify": "_api.examining",
}

logging.getLogger(__name__).addHandler(logging.NullHandler())

if not TYPE_CHECKING:  # so that type checkers still catch a misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'shardload' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"shardload.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__

"""One rank's tensors."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch

from shardload._read.report import Report
from shardload._rebuild.builder import Builder
from shardload._types.work import Share


class Shard(Mapping[str, torch.Tensor]):
    """A rank's tensors by name.

    `extra` is the saved object without its tensors. `actor` is the caller's own Ray actor, if the
    shard lives in one. `report` covers all ranks.
    """

    # Mapping compares values, which for tensors is ambiguous.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(
        self,
        share: Share,
        builder: Builder,
        extra: Any,
        *,
        rank: int,
        world_size: int,
        report: Report,
        actor: Any = None,
    ) -> None:
        self.rank, self.world_size, self.report, self.actor = rank, world_size, report, actor
        self._builder, self._extra = builder, extra
        built = builder.build([info.node for info in share.tensors])
        self._tensors = {info.name: t for info, t in zip(share.tensors, built, strict=True)}

    @cached_property
    def extra(self) -> Any:
        return self._builder.build(self._extra)

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"Shard(rank {self.rank} of {self.world_size}, {len(self)} tensors)"

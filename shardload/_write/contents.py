"""What a rank brings to a save. Each file format is a subclass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from shardload._distributed.channel import Channel
from shardload._storage.sink import Sink
from shardload._types.file_layout import FileLayout, Key
from shardload._types.upload import Staged
from shardload._write.shares import Share

if TYPE_CHECKING:
    from shardload._write.catalog import Catalog

# Yields tensors whose row-major bytes, end to end, are those of the files' records.
Arriving = Callable[[Sequence[FileLayout]], Generator[torch.Tensor, None, None]]


class Leaf(NamedTuple):
    """Something with a name, which ranks that have the name compare."""

    form: str  # if it differs, that is an error
    value: Hashable = None  # if it differs, the lowest rank's is saved, with a warning


def form_of(shape: Sequence[int], dtype: torch.dtype) -> str:
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


class Contents(ABC):
    """Only `shares` may refer to the caller's memory, since a background save copies only them.

    With `arriving`, a process that saves alone gets the records' bytes as the files need them,
    and the shares have no blocks.
    """

    # The advice in the warning that ranks have different values under one name.
    if_ranks_differ = (
        "If they are shards, make them DTensors. To keep each rank's, give them names of their own."
    )

    def __init__(self, shares: dict[Key, Share], arriving: Arriving | None = None) -> None:
        self.shares, self.arriving = shares, arriving

    def leaves(self) -> dict[Key, Leaf]:
        return {key: Leaf(form_of(share.shape, share.dtype)) for key, share in self.shares.items()}

    def name_of(self, key: Key) -> str:
        return str(key)

    def look_at(self, sink: Sink) -> None:  # noqa: B027
        """On rank 0, before `lay_out`: see what the place holds, and refuse it if need be."""

    @abstractmethod
    def lay_out(self, catalog: "Catalog", channel: Channel) -> list[FileLayout]:
        """The files to write. Every rank calls it, and gets the same."""

    def may_replace(self, name: str) -> bool:
        """On rank 0: whether `overwrite` applies to this file."""
        return True

    def commit(self, sink: Sink, files: Sequence[Staged]) -> None:
        """On rank 0. `files` are in the order of `lay_out`."""
        [file] = files
        sink.commit(*file)

    def interrupt(self) -> None:  # noqa: B027
        """From any thread, once the writing is over or has failed: end the waits of `arriving`."""

"""All that a rank knows of the others. This form is for a process that loads alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from numpy.typing import NDArray

from shardload._distributed.devices import CPU

T = TypeVar("T")
Array = NDArray[Any]

# Ranks meet this often while they wait, so that an error spreads during slow reads too.
MEETING_S = 0.05


class Tally(NamedTuple):
    busy: int  # ranks
    nbytes: int


class Channel:
    """Every rank makes the same calls in the same order. Any of them may raise a peer's error."""

    rank, size, device = 0, 1, CPU

    @property
    def is_host(self) -> bool:
        """Whether tensor bytes travel from host memory, as on gloo, or from `device`."""
        return self.device.type == "cpu"

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """Whatever is raised in here is raised on the other ranks too, by their next call."""
        yield

    def together(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank. Nobody goes on unless it worked for all."""
        with self.sharing_errors():
            result = action()
            self.vote()
        return result

    def vote(self, *, busy: bool = False, nbytes: int = 0) -> Tally:
        return Tally(busy, nbytes)

    def sum(self, values: Array) -> Array:
        return values

    def maximum(self, values: Array) -> Array:
        return values

    def xor(self, values: Array) -> Array:
        return values

    def reduce(self, value: T, combine: Callable[[T, T], T]) -> T:
        """All ranks' values as one. `combine` gets the lower ranks' first, and may change it."""
        return value

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list on the others."""
        return [value]

    def all_gather(self, value: T) -> list[T]:
        return [value]

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        return value

    def from_leader(self, action: Callable[[], T]) -> T:
        """Run a slow action on rank 0, and give every rank its result."""
        return action()

    def all_to_all(
        self, send: torch.Tensor, send_sizes: Array, receive: torch.Tensor, receive_sizes: Array
    ) -> None:
        """Tensor bytes on `device`. Each holds one message for each rank in turn."""
        receive.copy_(send)

    def broadcast_bytes(
        self, tensors: Sequence[torch.Tensor], senders: Sequence[int], crcs: Array
    ) -> Array:
        """Fill each tensor on `device` from its sender's. Returns the sum of the ranks' `crcs`."""
        return crcs

    def all_gather_bytes(self, data: torch.Tensor) -> None:
        """`data`, on `device`, has an equal part for each rank in turn. Fills the others' parts."""

    def route(self, rows: Array, peers: Array) -> tuple[Array, Array]:
        """Send each row to its peer. Returns the rows that came, in order, and their senders."""
        return rows.copy(), peers

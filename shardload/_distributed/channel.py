"""All that a rank knows of the others. This form is for a process that loads alone."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy
import torch
from numpy.typing import NDArray

from shardload._distributed.devices import CPU

T = TypeVar("T")
Array = NDArray[Any]

# Ranks meet this often while they wait, so that no collective stays open during slow reads.
MEETING_S = 0.05


class Tally(NamedTuple):
    busy: int  # ranks
    nbytes: int


class Channel:
    """Every rank makes the same calls in the same order. Any of them may raise a peer's error."""

    rank, size, device = 0, 1, CPU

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
        if self.size == 1:
            return values
        # NCCL has no XOR. A sum of single bits keeps its parity, even where it overflows.
        bits = self.sum(numpy.unpackbits(values.view(numpy.uint8)))
        return numpy.packbits(bits & 1).view(values.dtype)

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list on the others."""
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
        """Bytes, from the CPU to `device`. Each tensor holds one message for each rank in turn."""
        receive.copy_(send)

    def route(self, rows: Array, peers: Array) -> tuple[Array, Array]:
        """Send each row to its peer. Returns the rows that came, in order, and their senders."""

        def swap(values: Array, counts: Array, coming: Array) -> Array:
            send = torch.from_numpy(values.view(numpy.uint8))
            size = values.dtype.itemsize
            receive = torch.empty(int(coming.sum()) * size, dtype=torch.uint8, device=self.device)
            self.all_to_all(send, counts * size, receive, coming * size)
            return numpy.frombuffer(bytearray(receive.cpu().numpy().data), values.dtype)

        counts, one_each = numpy.bincount(peers, minlength=self.size), numpy.ones(self.size, int)
        coming = swap(counts, one_each, one_each)
        received = swap(rows[numpy.argsort(peers, kind="stable")], counts, coming)
        return received, numpy.repeat(numpy.arange(self.size), coming)

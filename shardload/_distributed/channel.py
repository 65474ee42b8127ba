"""The ranks of a load that all make the same call: one process, or a torch.distributed group."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from shardload._base.errors import WorldError
from shardload._base.text import printable
from shardload._distributed.devices import CPU
from shardload._distributed.node import this_device

T = TypeVar("T")

# Ranks meet this often while they wait, so that no collective stays open during slow reads.
MEETING_S = 0.05


class Tally(NamedTuple):
    busy: int  # ranks
    nbytes: int


class Channel:
    """A team of one."""

    rank, size, device = 0, 1, CPU

    def vote(self, error: Exception | None = None, *, busy: bool = False, nbytes: int = 0) -> Tally:
        """If any rank brings an error, every rank raises it."""
        if error is not None:
            raise error
        return Tally(busy, nbytes)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on rank 0."""
        return [value]

    def scatter(self, values: Sequence[T]) -> T:
        return values[0]

    def from_leader(self, action: Callable[[], T]) -> T:
        """Run a slow action on rank 0, and give every rank its result."""
        return action()

    def swap(self, send: torch.Tensor, to: int, receive: torch.Tensor, source: int) -> None:
        raise NotImplementedError("a team of one has no peers")

    def together(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank. An error on one is raised on all."""
        try:
            result = action()
        except Exception as error:
            self.vote(error)
            raise
        self.vote()
        return result


class GroupChannel(Channel):
    def __init__(self, group: Any) -> None:
        self._group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("this process is not a member of group")
        backends = dist.get_backend_config(group)
        kind = "cpu" if "cpu" in backends else backends.partition(":")[0]
        self.device = this_device("the process group", kind)

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            # NCCL sends objects through the current device.
            with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
                yield
        except RuntimeError as error:
            raise WorldError(
                f"rank {self.rank} lost contact with its group "
                f"({printable(str(error)[:200])}). A rank has died, or did not make this call."
            ) from error

    def vote(self, error: Exception | None = None, *, busy: bool = False, nbytes: int = 0) -> Tally:
        errors: list[Any] = [None] * self.size
        with self._talking():
            sums = torch.tensor([error is not None, busy, nbytes], device=self.device)
            dist.all_reduce(sums, group=self._group)
            failed, *tally = sums.tolist()
            if failed:
                dist.all_gather_object(errors, error and _portable(error), group=self._group)
        for rank, first in enumerate(errors):
            if first is not None:
                raised = error if error is not None and rank == self.rank else first
                raised.add_note(f"Raised on rank {rank} of {self.size}.")
                raise raised
        return Tally(*tally)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        with self._talking():
            dist.gather_object(value, values or None, group=self._group, group_dst=0)
        return values

    def scatter(self, values: Sequence[T]) -> T:
        own: list[Any] = [None]
        given = list(values) if self.rank == 0 else None
        with self._talking():
            dist.scatter_object_list(own, given, group=self._group, group_src=0)
        return own[0]

    def from_leader(self, action: Callable[[], T]) -> T:
        pool = ThreadPoolExecutor(1, thread_name_prefix="shardload")
        future = pool.submit(action if self.rank == 0 else lambda: None)
        pool.shutdown(wait=False)
        while True:
            done = bool(wait([future], MEETING_S).done)
            error: Any = future.exception() if done else None
            if not self.vote(error, busy=not done).busy:
                break
        result: list[Any] = [future.result()]
        with self._talking():
            dist.broadcast_object_list(result, group=self._group, group_src=0)
        return result[0]

    def swap(self, send: torch.Tensor, to: int, receive: torch.Tensor, source: int) -> None:
        ops = [
            dist.P2POp(op, tensor, group=self._group, group_peer=peer)
            for op, tensor, peer in ((dist.isend, send, to), (dist.irecv, receive, source))
            if len(tensor)
        ]
        with self._talking():
            for work in dist.batch_isend_irecv(ops) if ops else ():
                work.wait()


def channel_for(group: Any) -> Channel:
    """The group, else the default group, else this process alone."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size(group) == 1:
        return Channel()
    return GroupChannel(group)


def _portable(error: Exception) -> Exception:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return WorldError(f"a rank failed with {type(error).__name__}: {error}")

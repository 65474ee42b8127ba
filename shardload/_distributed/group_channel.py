"""A channel over a torch.distributed process group: the caller's own, or one among Ray actors."""

import contextlib
import datetime
import pickle
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

import numpy
import torch
import torch.distributed as dist

from shardload._base.errors import WorldError
from shardload._base.pausing import gc_paused
from shardload._base.text import printable
from shardload._distributed.channel import MEETING_S, Array, Channel, Tally
from shardload._distributed.devices import CPU, Device
from shardload._distributed.node import this_device

T = TypeVar("T")

_UNUSED_TAG = 0x5AD10AD


class GroupChannel(Channel):
    """Each call starts with a vote, which is all that a failing rank has to join."""

    def __init__(self, group: Any, device: torch.device) -> None:
        self._group, self.device = group, device
        self.rank, self.size = group.rank(), group.size()
        self._id = uuid.uuid4()
        self.is_cut_off = False

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if not self.is_cut_off and not self._is_known(error):
                try:
                    self._step(lambda: None, error=error)
                except Exception as first:
                    self._note_as_known(error)
                    # All raise the same error, but for a rank that is on its way out.
                    if first is not error and isinstance(error, Exception) and not self.is_cut_off:
                        raise first from error
            raise

    def _note_as_known(self, error: BaseException) -> None:
        vars(error)["_known_to_channel"] = self._id

    def _is_known(self, error: BaseException | None) -> bool:
        """Whether the others have had this error, or the one that led to it."""
        while error is not None and vars(error).get("_known_to_channel") != self._id:
            error = error.__context__
        return error is not None

    def vote(self, *, busy: bool = False, nbytes: int = 0) -> Tally:
        return self._step(lambda: None, Tally(busy, nbytes))[0]

    def sum(self, values: Array) -> Array:
        return self._step(lambda: self._reduce(values, dist.ReduceOp.SUM))[1]

    def maximum(self, values: Array) -> Array:
        return self._step(lambda: self._reduce(values, dist.ReduceOp.MAX))[1]

    def gather(self, value: T) -> list[T]:
        data = pickle.dumps(value) if self.rank else b""
        found = self._step(lambda: self._gather(data))[1]
        return [] if self.rank else [value, *map(pickle.loads, found[1:])]

    def broadcast(self, value: T) -> T:
        with gc_paused():
            data = b"" if self.rank else pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        found = self._step(lambda: self._broadcast(data, 0))[1]
        with gc_paused():
            return pickle.loads(found) if self.rank else value

    def from_leader(self, action: Callable[[], T]) -> T:
        with self.sharing_errors():
            running = in_thread(action) if self.rank == 0 else None
            result: Any = None
            while True:
                if running and wait([running], MEETING_S).done:
                    result, running = running.result(), None
                if not self.vote(busy=running is not None).busy:
                    return self.broadcast(result)

    def all_to_all(
        self, send: torch.Tensor, send_sizes: Array, receive: torch.Tensor, receive_sizes: Array
    ) -> None:
        send = send.to(self.device)
        self._wait_for_device()

        def trade() -> None:
            sizes = receive_sizes.tolist(), send_sizes.tolist()
            self._group.alltoall_base(receive, send, *sizes, dist.AllToAllOptions()).wait()
            self._wait_for_device()

        self._step(trade)

    def hang_up(self) -> None:
        """Make every call of the group fail, here and on the ranks that wait for this one.

        Only a dead rank's neighbours notice it. Gloo has no abort, but it closes all of a rank's
        connections when one wait times out.
        """
        for peer in range(self.size) if self.device == CPU else ():
            if peer != self.rank:
                with contextlib.suppress(RuntimeError):
                    waiting = self._group.recv([torch.empty(1, device=CPU)], peer, _UNUSED_TAG)
                    waiting.wait(datetime.timedelta(milliseconds=1))

    def close(self) -> None:
        """For a group that is ours alone: end its threads and connections now."""
        self._group = None

    def _step(
        self,
        payload: Callable[[], T],
        own: Tally = Tally(0, 0),  # noqa: B008 - immutable
        error: BaseException | None = None,
    ) -> tuple[Tally, T]:
        """In a thread, so that Ctrl-C cannot come between the vote and its payload."""
        step = in_thread(lambda: self._vote_and_send(payload, own, error))
        try:
            return step.result()
        except BaseException as raised:
            if step.exception() is not None:  # which first waits for the step's end
                self._note_as_known(raised)
            raise
        finally:
            del step  # its error refers to this frame

    def _vote_and_send(
        self, payload: Callable[[], T], own: Tally, error: BaseException | None
    ) -> tuple[Tally, T]:
        on_device = torch.cuda.device(self.device if self.device.type == "cuda" else -1)
        try:
            with on_device, torch.inference_mode():
                ballot = numpy.array([error is not None, *own], numpy.int64)
                failed, *tally = self._reduce(ballot, dist.ReduceOp.SUM).tolist()
                if not failed:
                    return Tally(*tally), payload()
                ballot = numpy.array([self.size if error is None else self.rank])
                [rank] = self._reduce(ballot, dist.ReduceOp.MIN).tolist()
                data = self._broadcast(_portable(error, rank) if error else b"", rank)
        except RuntimeError as trouble:
            self.is_cut_off = True
            self.hang_up()
            raise WorldError(
                f"rank {self.rank} lost contact with its group ({printable(str(trouble)[:200])}). "
                "A rank has died, or did not make this call."
            ) from trouble
        first = error if rank == self.rank and isinstance(error, Exception) else pickle.loads(data)
        first.add_note(f"Raised on rank {rank} of {self.size}.")
        raise first

    def _reduce(self, values: Array, op: Any) -> Array:
        tensor, options = torch.from_numpy(values.copy()).to(self.device), dist.AllreduceOptions()
        options.reduceOp = op
        self._group.allreduce([tensor], options).wait()
        return tensor.cpu().numpy()

    def _gather(self, data: bytes) -> list[memoryview]:
        """Each with padding after it, which pickle ignores."""
        [most] = self._reduce(numpy.array([len(data)]), dist.ReduceOp.MAX).tolist()
        own, options = self._tensor(data, most), dist.GatherOptions()
        found = [torch.empty_like(own) for _ in range(self.size if self.rank == 0 else 0)]
        options.rootRank = 0
        self._group.gather([found] if found else [], [own], options).wait()
        return [tensor.cpu().numpy().data for tensor in found]

    def _broadcast(self, data: bytes, root: int) -> memoryview:
        data = data if self.rank == root else b""
        [size] = self._reduce(numpy.array([len(data)]), dist.ReduceOp.MAX).tolist()
        tensor, options = self._tensor(data, size), dist.BroadcastOptions()
        options.rootRank = root
        self._group.broadcast([tensor], options).wait()
        return tensor.cpu().numpy().data

    def _tensor(self, data: bytes, size: int) -> torch.Tensor:
        padded = bytearray(data).ljust(size, b"\0")
        return torch.frombuffer(padded, dtype=torch.uint8).to(self.device)

    def _wait_for_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


def channel_for(group: Any, device: Device = "auto") -> Channel:
    """The group, else the default group, else this process alone.

    `device` is where the caller's tensors are. It decides for a GPU group that is bound to none.
    """
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size(group) == 1:
        return Channel()
    if dist.get_rank(group) < 0:
        raise ValueError("this process is not a member of group")
    group, backends = group or dist.group.WORLD, dist.get_backend_config(group)
    kind = "cpu" if "cpu" in backends else backends.partition(":")[0]
    return GroupChannel(group, device_of_group(kind, group.bound_device_id, device))


def device_of_group(kind: str, bound: torch.device | None, device: Device) -> torch.device:
    if kind == "cpu":
        return CPU
    if bound is not None:
        return bound
    is_named = isinstance(device, int) or str(device).startswith(f"{kind}:")
    return this_device("the process group", device if is_named else kind)


def in_thread(action: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="shardload-channel", daemon=True).start()
    return future


def _portable(error: BaseException, rank: int) -> bytes:
    if isinstance(error, GeneratorExit):
        error = WorldError(f"rank {rank} left the stream early. All ranks must stop together.")
    elif not isinstance(error, Exception):
        error = WorldError(f"rank {rank} was interrupted ({type(error).__name__}). Load again.")
    try:
        pickle.loads(data := pickle.dumps(error))
    except Exception:
        return pickle.dumps(WorldError(f"rank {rank} failed with {type(error).__name__}: {error}"))
    return data

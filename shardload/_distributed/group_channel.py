"""A channel among the ranks of a process group: the caller's own, or one among Ray actors.

Control messages go up and down a tree of our own links. The group carries only tensor bytes.
"""

import contextlib
import datetime
import operator
import pickle
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from typing import Any, NamedTuple, TypeVar

import numpy
import torch
import torch.distributed as dist

from shardload._base import torch_internals
from shardload._base.errors import IncompleteLoadError, WorldError
from shardload._base.pausing import gc_paused
from shardload._base.text import printable
from shardload._base.threads import ThreadPool, in_thread
from shardload._distributed import links
from shardload._distributed.channel import MEETING_S, Array, Channel, Tally
from shardload._types.restart import Restart

T = TypeVar("T")

# Ranks that have just met connect at once, or are kept apart by a firewall.
_CONNECT_S = 10.0
_MOST_CRCS_IN_A_BALLOT = (links.LONGEST_SENT_TWICE - 64) // 4
_WATCH_EVERY = datetime.timedelta(seconds=0.5)


class ControlPath:
    """What a process keeps for one group: its links, and the one thread that uses them."""

    def __init__(self, device: torch.device, host: str | None = None) -> None:
        self.device, self.host = device, host
        self.links: links.Links | None = None
        self.thread = ThreadPool(1, "shardload-channel")
        self.loss: Exception | None = None  # once set, every call raises it

    def hang_up(self) -> None:
        if self.links:
            self.links.hang_up()

    def close(self) -> None:
        self.thread.cancel()
        if self.links:
            self.links.close()


class _Ballot(NamedTuple):
    """What a subtree of ranks has to say in one step."""

    call: str
    value: Any
    # The least counts: that of the lowest rank, but a restart needs all ranks, so it comes last.
    failure: tuple[bool, int, bytes] | None = None


class GroupChannel(Channel):
    """Each call is one step, which a failing rank joins with its error in place of its value."""

    def __init__(
        self, group: Any, path: ControlPath, device: torch.device, timeout_s: float
    ) -> None:
        self._group, self._path, self._timeout_s = group, path, timeout_s
        self.rank, self.size, self.device = group.rank(), group.size(), device
        self._id = uuid.uuid4()
        self._has_just_left = False
        self._is_gloo = torch_internals.is_gloo(group, device)

    @property
    def path(self) -> ControlPath:
        return self._path

    @property
    def is_cut_off(self) -> bool:
        return self._path.loss is not None

    @contextlib.contextmanager
    def sharing_errors(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            # Each generator in a chain of `yield from` is closed with a GeneratorExit of its own.
            is_repeated = self._has_just_left and isinstance(error, GeneratorExit)
            if not (self.is_cut_off or is_repeated or self._is_known(error)):
                try:
                    self._step("fail", error=error)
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
        return Tally(*self._step("vote", (int(busy), nbytes), _add_pairs))

    def sum(self, values: Array) -> Array:
        return self._step("sum", values, numpy.add)

    def maximum(self, values: Array) -> Array:
        return self._step("maximum", values, numpy.maximum)

    def xor(self, values: Array) -> Array:
        return self._step("xor", values, numpy.bitwise_xor)

    def reduce(self, value: T, combine: Callable[[T, T], T]) -> T:
        return self._step("reduce", value, combine)

    def gather(self, value: T) -> list[T]:
        found = self._step("gather", [self._pickled(value)], operator.add)
        return [] if self.rank else [value, *map(pickle.loads, found[1:])]

    def all_gather(self, value: T) -> list[T]:
        return [*map(pickle.loads, self._step("all_gather", [pickle.dumps(value)], operator.add))]

    def broadcast(self, value: T) -> T:
        with gc_paused():
            data = None if self.rank else pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        found = self._step("broadcast", data)
        with gc_paused():
            return pickle.loads(found) if self.rank else value

    def _pickled(self, value: object) -> bytes:
        return pickle.dumps(value) if self.rank else b""

    def from_leader(self, action: Callable[[], T]) -> T:
        with self.sharing_errors():
            running = in_thread(action) if self.rank == 0 else None
            result: Any = None
            while True:
                if running and wait([running], MEETING_S).done:
                    result, running = running.result(), None
                if not self.vote(busy=running is not None).busy:
                    return self.broadcast(result)

    def route(self, rows: Array, peers: Array) -> tuple[Array, Array]:
        """Bruck's all-to-all: a row moves by each power of two in its distance."""

        def pass_on(own: links.Links) -> tuple[Array, Array]:
            held, left = rows, (peers - self.rank) % self.size
            senders = numpy.full(len(rows), self.rank)
            for stride in links.strides(self.size):
                moves, table = left & stride > 0, (held, left, senders)
                came = self._shift(own, stride, pickle.dumps([column[moves] for column in table]))
                held, left, senders = (
                    numpy.concatenate((column[~moves], new))
                    for column, new in zip(table, pickle.loads(came), strict=True)
                )
            order = numpy.argsort(senders, kind="stable")
            return held[order], senders[order]

        return self._step("route", then=pass_on)

    def _shift(self, own: links.Links, stride: int, message: bytes) -> bytearray:
        ahead, behind = (self.rank + stride) % self.size, (self.rank - stride) % self.size
        if self.rank & stride:  # if all sent first, full buffers would stop them all
            came = own.receive(behind)
            own.send(ahead, message)
            return came
        own.send(ahead, message)
        return own.receive(behind)

    def all_to_all(
        self, send: torch.Tensor, send_sizes: Array, receive: torch.Tensor, receive_sizes: Array
    ) -> None:
        def trade(own: links.Links) -> None:
            sizes = receive_sizes.tolist(), send_sizes.tolist()
            self._await(
                own, self._group.alltoall_base(receive, send, *sizes, dist.AllToAllOptions())
            )

        self._move_bytes("all_to_all", trade)

    def broadcast_bytes(
        self, tensors: Sequence[torch.Tensor], senders: Sequence[int], crcs: Array
    ) -> Array:
        def broadcast_each(own: links.Links) -> None:
            # One at a time, or after a death two ranks could wait for each other in different ones.
            for tensor, sender in zip(tensors, senders, strict=True):
                options = dist.BroadcastOptions()
                options.rootRank = sender
                self._await(own, self._group.broadcast([tensor], options))

        # The word to enter a collective must be short enough to be sent twice.
        if len(crcs) > _MOST_CRCS_IN_A_BALLOT:
            crcs = self.sum(crcs)
            self._move_bytes("broadcast_bytes", broadcast_each)
            return crcs
        packed = int.from_bytes(crcs.astype("<u4").tobytes(), "little")
        packed = self._move_bytes("broadcast_bytes", broadcast_each, packed)
        return numpy.frombuffer(packed.to_bytes(4 * len(crcs), "little"), "<u4").astype(numpy.int64)

    def all_gather_bytes(self, data: torch.Tensor) -> None:
        def gather(own: links.Links) -> None:
            part = data.view(self.size, -1)[self.rank]
            self._await(own, torch_internals.all_gather_single(self._group, data, part))

        self._move_bytes("all_gather_bytes", gather)

    def _move_bytes(
        self, call: str, collectives: Callable[[links.Links], None], value: Any = 0
    ) -> Any:
        """The collectives start only once no rank has an error. Returns the sum of `value`."""

        def run(own: links.Links) -> None:
            collectives(own)
            self._wait_for_device()

        self._wait_for_device()
        return self._step(call, value, operator.add, then=run)

    def _await(self, own: links.Links, work: Any) -> None:
        """In gloo's broadcast, a rank would wait until the timeout for one that has given up."""
        while self._is_gloo:
            with contextlib.suppress(RuntimeError):  # its own error is raised again below
                work.wait(_WATCH_EVERY)
                return
            if work.is_completed():
                break
            if own.is_hung_up():
                raise ConnectionError("the connection was closed")
        work.wait()

    def _step(
        self,
        call: str,
        value: Any = None,
        combine: Callable[[Any, Any], Any] = lambda lower, _: lower,
        *,
        then: Callable[[links.Links], Any] | None = None,
        error: BaseException | None = None,
    ) -> Any:
        """On the path's thread, so that Ctrl-C cannot stop a rank halfway through."""
        if loss := self._path.loss:
            raise type(loss)(*loss.args)
        self._has_just_left = isinstance(error, GeneratorExit)
        is_restart = isinstance(error, Restart)
        failure = (is_restart, self.rank, _portable(error, self.rank)) if error else None
        ballot = _Ballot(call, value, failure)
        step = self._path.thread.submit(lambda: self._carry_out(ballot, combine, then, error))
        try:
            return step.result()
        except BaseException as raised:
            # This first waits for the step's end.
            # After a restart the others go on, so they have yet to hear of an interruption.
            if self._is_known(step.exception()) and not isinstance(step.exception(), Restart):
                self._note_as_known(raised)
            raise
        finally:
            del step  # its error refers to this frame

    def _carry_out(
        self,
        ballot: _Ballot,
        combine: Callable[[Any, Any], Any],
        then: Callable[[links.Links], Any] | None,
        error: BaseException | None,
    ) -> Any:
        path = self._path
        on_device = torch.cuda.device(self.device if self.device.type == "cuda" else -1)
        try:
            with on_device, torch.inference_mode():
                own = path.links = path.links or self._connect()
                own.timeout_s = self._timeout_s
                _, value, failure = self._poll(own, ballot, combine)
                if failure is None:
                    found = then(own) if then else None
                    return value if found is None else found
        except Exception as trouble:
            if isinstance(trouble, torch.OutOfMemoryError) and path.links:
                raise  # this rank's own error, and no sign of another's death
            path.loss = loss = self._loss(trouble)
            path.hang_up()
            raise type(loss)(*loss.args) from trouble
        _, rank, data = failure
        first = error if rank == self.rank and isinstance(error, Exception) else pickle.loads(data)
        first.add_note(f"Raised on rank {rank} of {self.size}.")
        self._note_as_known(first)
        raise first

    def _poll(
        self, own: links.Links, ballot: _Ballot, combine: Callable[[Any, Any], Any]
    ) -> _Ballot:
        """Up a binomial tree, in which each subtree is a run of ranks, and down again."""
        rank, size = self.rank, self.size
        reach = rank & -rank or size
        children = [rank + stride for stride in links.strides(min(reach, size - rank))]
        for child in children:
            ballot = _joined(ballot, _Ballot(*pickle.loads(own.receive(child))), child, combine)
        message: bytes | bytearray
        if rank:
            own.send(rank - reach, pickle.dumps(tuple(ballot)))
            message = own.receive(rank - reach)
        else:
            told = ballot._replace(value=None) if ballot.call == "gather" else ballot
            message = pickle.dumps(tuple(told))
        for child in reversed(children):
            own.send(child, message)
        if not own.outlive_sender:  # rank 0 goes on last
            for child in children:
                own.receive(child)
            if rank:
                own.send(rank - reach, b"")
        return _Ballot(*pickle.loads(message)) if rank else ballot

    def _connect(self) -> links.Links:
        def add_up(values: Array) -> Array:
            tensor = torch.from_numpy(values).to(self.device)
            self._group.allreduce([tensor], dist.AllreduceOptions()).wait()
            return tensor.cpu().numpy()

        def find_store() -> Any:
            # A connection of its own, since a wait would hold up torch's use of the group's.
            return self._group.get_group_store().clone()

        return links.connect(self.rank, self.size, add_up, self._path.host, find_store, _CONNECT_S)

    def _loss(self, trouble: Exception) -> Exception:
        if isinstance(trouble, links.Garbled):
            return IncompleteLoadError(
                f"a message to rank {self.rank} did not arrive as it was sent. Check the network "
                "and the ranks' memory, and load again in a new process group."
            )
        if isinstance(trouble, torch.OutOfMemoryError):
            return trouble
        return WorldError(
            f"rank {self.rank} lost contact with its group ({printable(str(trouble)[:200])}). "
            "A rank has died, or did not make this call."
        )

    def _wait_for_device(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


def _add_pairs(left: tuple[int, int], right: tuple[int, int]) -> tuple[int, int]:
    return left[0] + right[0], left[1] + right[1]


def _joined(
    lower: _Ballot, upper: _Ballot, child: int, combine: Callable[[Any, Any], Any]
) -> _Ballot:
    if failure := min(filter(None, (lower.failure, upper.failure)), default=None):
        return _Ballot(lower.call, None, failure)
    if lower.call != upper.call:
        error = WorldError(f"rank {child} is out of step. All ranks must make the same calls.")
        return _Ballot(lower.call, None, (False, child, pickle.dumps(error)))
    return _Ballot(lower.call, combine(lower.value, upper.value))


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

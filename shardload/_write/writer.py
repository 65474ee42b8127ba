"""One rank's parts: it fetches their bytes from the holders, and sends them to the store.

An owner asks only when it has room, and a holder answers from its tensors. So no rank waits for a
round, and none is sent more than it can hold. All go through their parts in the files' order.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeVar

from shardload._base.errors import ShardloadError, WorldError
from shardload._base.text import printable
from shardload._base.threads import ThreadPool
from shardload._distributed.links import Garbled
from shardload._distributed.peers import Connection, Peers
from shardload._memory.ring import Buffer
from shardload._storage.sink import Sink
from shardload._storage.source import Interrupted
from shardload._types.upload import PartReceipt, Upload
from shardload._write.assembly import Assembly
from shardload._write.contents import Arriving
from shardload._write.crcs import Crcs, PartCrcs
from shardload._write.plan import Block, Plan
from shardload._write.supply import Arrivals, Supply

T = TypeVar("T")

_ATTEMPTS = 3  # at bytes from another rank
_LEAST_BUFFERS = 2  # one is filled while the other is sent


class _Lost(Exception):
    """Its argument is the rank, and its cause is what the connection raised."""


def most_buffers(staging_bytes: int, part_bytes: int) -> int:
    return max(_LEAST_BUFFERS, staging_bytes // max(1, part_bytes))


class Writer:
    def __init__(
        self, rank: int, plan: Plan, supply: Supply, sink: Sink, uploads: Sequence[Upload]
    ) -> None:
        self._rank, self._plan, self._supply = rank, plan, supply
        self._sink, self._uploads = sink, uploads
        self.peers, self._crcs = Peers(self._answer), Crcs(plan, self._crcs_of)
        self.receipts: list[tuple[int, PartReceipt]] = []  # each with its file
        self.retries = 0
        self._own = [part for part, owner in enumerate(plan.owners) if owner == rank]
        self._buffer_bytes = max(part.stop - part.start for part in plan.parts)
        self._unmade = most_buffers(sink.config.staging_bytes, self._buffer_bytes)
        self._free: list[Buffer] = []
        self._running: dict[Future[None], Buffer | None] = {}
        self._pool = ThreadPool(sink.concurrency, "shardload-writer")
        self._is_stopped = False

    def run(self, arriving: Arriving | None) -> None:
        parts = self._plan.parts
        # A header holds the CRCs of what follows it.
        late = {p for p in self._own if max(self._crcs.needed_by(parts[p]), default=p) > p}
        if late and self._sink.is_sequential:
            self._go_through(arriving, set(), lambda *_: None)
            late = set()
        self._go_through(arriving, late, self._write)

    def _go_through(
        self, arriving: Arriving | None, late: set[int], write: Callable[[int, Assembly], None]
    ) -> None:
        plan = self._plan

        def do(part: int, blocks: Sequence[Block], buffer: Buffer | None) -> None:
            write(part, self._assemble(part, blocks, buffer))

        with contextlib.ExitStack() as stack:
            tensors = arriving and stack.enter_context(contextlib.closing(arriving(plan.files)))
            arrivals = Arrivals(plan, tensors) if tensors else None
            for _, own in itertools.groupby(self._own, lambda part: plan.parts[part].file):
                set_aside = []
                for part in own:
                    self._wait_until(lambda: len(self._running) < self._pool.limit)
                    where = plan.parts[part]
                    blocks = arrivals.blocks_of(where) if arrivals else plan.blocks.get(part, [])
                    is_staged = part in plan.holders or not all(
                        map(self._supply.is_in_place, blocks)
                    )
                    if part in late:  # with a buffer of its own, which no later part waits for
                        buffer = Buffer.of_size(where.stop - where.start) if is_staged else None
                        set_aside.append((part, self._assemble(part, blocks, buffer)))
                    else:
                        buffer = self._take_buffer() if is_staged else None
                        self._start(functools.partial(do, part, blocks, buffer), buffer)
                for part, assembly in set_aside:
                    self._wait_until(lambda: len(self._running) < self._pool.limit)
                    self._start(functools.partial(write, part, assembly), None)
            if arrivals:
                arrivals.finish()
            self._wait_until(lambda: not self._running)

    def _start(self, task: Callable[[], None], buffer: Buffer | None) -> None:
        self._running[self._pool.submit(task)] = buffer

    def _take_buffer(self) -> Buffer:
        self._wait_until(lambda: bool(self._free or self._unmade))
        if self._free:
            return self._free.pop()
        self._unmade -= 1
        return Buffer.of_size(self._buffer_bytes)

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        while not self._is_stopped:
            for task in [task for task in self._running if task.done()]:
                task.result()
                self._free += filter(None, [self._running.pop(task)])
            if is_ready():
                return
            wait(self._running, return_when=FIRST_COMPLETED)
        raise Interrupted

    def _assemble(self, part: int, blocks: Sequence[Block], buffer: Buffer | None) -> Assembly:
        where, holders = self._plan.parts[part], self._plan.holders.get(part, [])

        def attempt() -> tuple[Assembly, PartCrcs]:
            assembly = Assembly(self._plan, where, buffer)
            for block in blocks:
                is_in_place = self._supply.is_in_place(block)
                with contextlib.closing(self._supply.read(block, where)) as pieces:
                    for piece, data in pieces:
                        if is_in_place:
                            assembly.refer_to(piece, data, block.tensor)
                        else:
                            assembly.copy(piece, data)
            # From the next rank on, or all owners would ask the same holder at once.
            for holder in sorted(holders, key=lambda holder: (holder < self._rank, holder)):
                self._ask(holder, ("bytes", part), functools.partial(_receive_pieces, assembly))
            return assembly, assembly.finish()

        assembly, crcs = self._retrying(attempt)
        if not self._crcs.post(part, crcs):
            raise ShardloadError(
                f"{self._sink.location.name}: a tensor changed while it was being saved. "
                "Leave tensors alone until save returns, or use async_save."
            )
        return assembly

    def _write(self, part: int, assembly: Assembly) -> None:
        where = self._plan.parts[part]
        views = sorted([*assembly.views, *self._crcs.filled_gaps(where)], key=lambda view: view[0])
        receipt = self._sink.write(self._uploads[where.file], where.number, (v for _, v in views))
        self.receipts.append((where.file, receipt))

    def _crcs_of(self, owner: int, parts: list[int]) -> list[PartCrcs]:
        if owner == self._rank:
            return self._crcs.wait_for(parts)
        return self._retrying(lambda: self._ask(owner, ("crcs", parts), _receive))

    def _ask(self, rank: int, question: object, read: Callable[[Connection], T]) -> T:
        try:
            with self.peers.asking(rank, question) as connection:
                return read(connection)
        except OSError as error:
            raise _Lost(rank) from error

    def _retrying(self, attempt: Callable[[], T]) -> T:
        for left in reversed(range(_ATTEMPTS)):
            if self._is_stopped:
                break
            try:
                return attempt()
            except (_Lost, Garbled) as error:
                if not left:
                    raise self._given_up(error) from None
                self.retries += 1
        raise Interrupted

    def _given_up(self, error: Any) -> ShardloadError:
        name = self._sink.location.name
        if isinstance(error, _Lost):
            return WorldError(f"{name}: {self.peers.lost(error.args[0], error.__cause__)}")
        return ShardloadError(
            f"{name}: bytes did not reach rank {self._rank} as their holder had them, "
            f"{_ATTEMPTS} times. If no tensor was changing, check the network and the memory."
        )

    def _answer(self, question: tuple[str, Any], connection: Connection) -> None:
        kind, subject = question
        try:
            if kind == "crcs":
                return connection.send(self._crcs.wait_for(subject))
            for block in self._plan.blocks[subject]:
                with contextlib.closing(self._supply.read(block, self._plan.parts[subject])) as own:
                    for piece, data in own:
                        connection.send(piece)
                        connection.send_bytes(data)
            connection.send(None)
        except Interrupted:
            raise ConnectionAbortedError from None
        except OSError:
            raise
        except Exception as error:  # such as a device's
            cause = printable(f"{type(error).__name__}: {error}")
            name = self._sink.location.name
            connection.send(ShardloadError(f"{name}: rank {self._rank} failed with {cause}"))

    def stop(self) -> None:
        """From any thread: end every wait of `run`, and the answers to other ranks."""
        self._is_stopped = True
        self._sink.interrupt()
        self._crcs.close()
        self._supply.close()
        self.peers.close()

    def close(self) -> None:
        """After `run` has ended. No thread uses the tensors or the store afterwards."""
        self._pool.close()
        self._free.clear()
        self._running.clear()
        self._plan.blocks.clear()


def _receive(connection: Connection) -> Any:
    if isinstance(message := connection.receive(), Exception):
        raise message
    return message


def _receive_pieces(assembly: Assembly, connection: Connection) -> None:
    while piece := _receive(connection):
        assembly.receive(piece, connection)

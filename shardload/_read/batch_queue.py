"""The batches of a stream: as many in flight as the budget allows, each checked as it ends."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import NamedTuple

import torch

from shardload._base.config import MIB
from shardload._memory.allocation import Allocation
from shardload._memory.allocator import free_bytes
from shardload._memory.destinations import Destinations
from shardload._memory.scaling import apply_scales
from shardload._native.page_pool import PagePool
from shardload._planning.batches import batches_of, unneeded
from shardload._planning.checking import demands_to_verify
from shardload._planning.ranges import merged, ranges_of
from shardload._planning.selection import Selected, records_under
from shardload._read.checkpoint import Checkpoint
from shardload._read.session import Session, Transfer
from shardload._rebuild.builder import Builder
from shardload._types.geometry import SpanIndex
from shardload._types.work import Receipt, Share
from shardload._verify.receipts import digest_of

Named = tuple[str, torch.Tensor]

# A disk has little latency to hide, and each page that is used again need not be zeroed.
_MOST_AHEAD_ON_DISK = 192 * MIB


class _Batch(NamedTuple):
    share: Share
    nbytes: int
    allocation: Allocation
    transfer: Transfer


def _size_of(share: Share) -> int:
    return sum(target.nbytes for target in share.demand.targets)


def _bytes_to_read(shares: Iterable[Share]) -> int:
    wanted = merged(ranges_of(item for share in shares for item in share.demand.items))
    return int((wanted[:, 2] - wanted[:, 1]).sum())


class BatchQueue:
    """Every rank makes each call, and starts and ends the same batches in it."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        session: Session,
        selected: Selected,
        device: torch.device,
        *,
        in_order: bool,
    ) -> None:
        channel, options = checkpoint.channel, checkpoint.options
        self._session, self._channel, self._device = session, channel, device
        self._manifest, self._budget = selected.manifest, options.config.stream_bytes
        # In a group, each batch in flight also has this rank's stripe of it.
        if channel.size > 1:
            self._budget = self._budget * channel.size // (channel.size + 2)
        nodes = [info.node for info in selected.tensors.values()]
        self._resolver = checkpoint.resolver(nodes).snapshot(self._manifest.globals)
        shares, divided = batches_of(selected, self._budget, in_order=in_order)
        sizes = [_size_of(share) for share in shares]
        self._unstarted_bytes = sum(sizes)
        # A used page takes memory while it waits for its read, as a new one does not. So a bucket,
        # whose queue must be long, gets new pages.
        self._most_ahead = self._budget
        self._pool: PagePool | None = None
        if self._manifest.store.is_local:
            self._most_ahead = min(self._budget, _MOST_AHEAD_ON_DISK)
            self._pool = PagePool(min(sum(sizes), max(sizes, default=0) + 2 * self._budget))
            session.callback(self._pool.close)
        self._waiting, self._flying = deque(zip(shares, sizes, strict=True)), deque[_Batch]()
        self._skipped, self._last_bytes = selected.skipped | divided, 0
        self._room = 0
        self._selected, self._in_order, self._is_divided = selected, in_order, bool(divided)
        records = self._manifest.records
        in_parts = divided - selected.skipped
        if options.reading.required:
            in_parts = self._skipped & records_under(selected.tensors.values())
        checkable = [i for i in sorted(in_parts) if records[i].has_crc]
        checkable = checkable if options.reading.checksum else []
        session.progress.total = _bytes_to_read(shares)
        session.progress.total += sum(records[index].nbytes for index in checkable)
        self._checked = self._check_ahead(checkable, shares) if checkable else {}
        self._fill_up()

    @property
    def has_more(self) -> bool:
        return bool(self._flying or self._waiting)

    def take(self) -> deque[Named]:
        """The next batch, once it has passed validation."""
        self._fill_up()
        share, self._last_bytes, allocation, transfer = self._flying.popleft()
        self._session.finish(transfer, is_last=not self.has_more)
        apply_scales(allocation.demand.items, allocation.targets)
        builder = Builder(self._resolver, share.slots, allocation.targets, self._device)
        built = builder.build([info.node for info in share.tensors])
        self._limit_idle_memory()
        return deque(zip((info.name for info in share.tensors), built, strict=True))

    def omit(self, names: Collection[str]) -> None:
        """Leave out those of these tensors that have not begun, and that no checksum needs."""
        if self._is_divided or self._checked:  # the parts of those records are fixed
            return
        if not self._flying:  # one more batch must end, since the last one makes the last checks
            return
        waiting = {info.name for share, _ in self._waiting for info in share.tensors}
        if not (dropped := unneeded(self._selected, waiting.intersection(names))):
            return
        waiting -= dropped
        left = {name: info for name, info in self._selected.tensors.items() if name in waiting}
        selected = replace(self._selected, tensors=left)
        shares, divided = batches_of(selected, self._budget, in_order=self._in_order)
        if not divided:
            before = _bytes_to_read(share for share, _ in self._waiting)
            self._session.progress.total -= before - _bytes_to_read(shares)
            self._waiting = deque((share, _size_of(share)) for share in shares)
            self._unstarted_bytes = sum(nbytes for _, nbytes in self._waiting)

    def _fill_up(self) -> None:
        """The largest batch comes on top of the budget. The consumer may still hold the last."""
        sizes = [self._last_bytes, *(batch.nbytes for batch in self._flying)]
        while self._waiting:
            sizes.append(self._waiting[0][1])
            if self._flying and sum(sizes) - max(sizes) > self._most_ahead:
                break
            self._flying.append(self._start(*self._waiting.popleft()))
            self._unstarted_bytes -= sizes[-1]
        self._limit_idle_memory()

    def _limit_idle_memory(self) -> None:
        """Keep only what the batches to come can use."""
        if self._pool:
            flying = sum(batch.nbytes for batch in self._flying)
            self._pool.keep_at_most(min(self._unstarted_bytes, self._budget - flying))

    def _start(self, share: Share, nbytes: int) -> _Batch:
        allocation = self._allocate(share, nbytes)
        wanted = merged(ranges_of(allocation.demand.items)).tolist() if self._checked else []
        known: dict[int, list[Receipt]] = defaultdict(list)
        for record, start, stop in wanted:
            if record in self._checked:
                known[record] += self._checked[record].overlapping(start, stop)
        records = self._manifest.records
        scope = sorted({item.record for item in share.demand.items})
        # The first batch gets all connections to itself, so that the consumer can start soon.
        is_first = not (self._flying or self._last_bytes)
        # A disk's requests are cut finer for the same bytes, and each wakes a thread.
        usual = self._budget if self._manifest.store.is_local else self._budget // 2
        in_flight = min(usual, nbytes + 1) if is_first else usual
        transfer = self._session.start(
            allocation.demand.items,
            allocation.destinations,
            self._skipped.intersection(scope),
            scope=scope,
            in_flight=in_flight,
            expected={i: digest_of(found, records[i]) for i, found in known.items()},
        )
        return _Batch(share, nbytes, allocation, transfer)

    def _allocate(self, share: Share, nbytes: int) -> Allocation:
        """Asking for the free memory opens many files, so one answer serves several batches."""
        if self._room < nbytes:
            self._room = (free_bytes(self._device) or 0) // 4
        self._room -= nbytes
        devices = [self._device] * len(share.demand.targets)
        return Allocation(
            self._manifest, share.demand, devices, pool=self._pool, is_known_to_fit=self._room >= 0
        )

    def _check_ahead(self, large: list[int], shares: list[Share]) -> dict[int, SpanIndex[Receipt]]:
        """Read records that no batch holds whole once through, to learn the CRCs of their parts."""
        channel, edges = self._channel, {index: set[int]() for index in large}
        for item in (item for share in shares for item in share.demand.items):
            if item.record in edges:
                edges[item.record].update((item.start, item.stop))
        demand = demands_to_verify(self._manifest.records, large, channel.size)[channel.rank]
        cuts = {index: sorted(found) for index, found in edges.items()}
        transfer = self._session.start(
            demand.items, Destinations([], []), (), scope=large, edges=cuts
        )
        self._session.finish(transfer, is_last=False)
        by_record: dict[int, list[Receipt]] = defaultdict(list)
        for receipts in channel.all_gather([*transfer.receipts.latest.values()]):
            for receipt in receipts:
                by_record[receipt.record].append(receipt)
        return {index: SpanIndex(receipts) for index, receipts in by_record.items()}

"""Two-phase reads: each rank reads a stripe, and an all-to-all takes it to those that want it."""

import struct
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import numpy
import torch
from zlib_ng import zlib_ng

from shardload._base.errors import IncompleteLoadError
from shardload._distributed.channel import Channel
from shardload._distributed.devices import CPU
from shardload._exchange.messages import HEADER_BYTES, Round, Traffic, pack
from shardload._memory.destinations import Destinations
from shardload._memory.placer import Placer, Segment
from shardload._memory.ring import Buffer
from shardload._planning import fragments as fragment_tables
from shardload._planning.fragments import Fragments
from shardload._planning.ranges import Ranges, ranges_of
from shardload._planning.stripes import Stripes
from shardload._types.work import Chunk, Read, ReadItem, Receipt

# One window is read while the one before it is exchanged.
_WINDOWS_IN_FLIGHT = 2
Arrival = Future[list[Receipt]]
_HEADER = struct.Struct("=qq")


class StripeBuffer(NamedTuple):
    """Where the chunks of a read wait for an exchange."""

    buffer: Buffer
    offsets: dict[Chunk, int]


class _Window(NamedTuple):
    number: int
    stripe: StripeBuffer
    arrivals: list[Arrival]


class Exchange:
    """Every rank makes each call. Making one tells each reader which fragments it owes to whom."""

    def __init__(
        self,
        name: str,
        channel: Channel,
        placer: Placer,
        submit: Callable[[Read, StripeBuffer], Arrival],
        stripes: Stripes,
        items: Sequence[ReadItem],
        destinations: Destinations,
    ) -> None:
        self._name, self._channel, self._placer, self._submit = name, channel, placer, submit
        self._stripes, self._destinations = stripes, destinations
        self._items, self._due = fragment_tables.fragments_for(items, stripes)
        self._all_owed = self._owed = self._tell_peers(self._due)
        self.asked: Ranges = fragment_tables.ranges_in(self._owed)
        self.seconds = 0.0

    def _tell_peers(self, fragments: Fragments) -> Fragments:
        told, senders = self._channel.route(fragments, fragments["peer"])
        told["peer"] = senders
        return told

    def narrow(self, windows: dict[int, list[Read]]) -> None:
        """From now on, exchange only what these repeated reads hold."""
        chunks = (chunk for reads in windows.values() for read in reads for chunk in read.chunks)
        self._owed = fragment_tables.within(self._all_owed, ranges_of(chunks), self._stripes)
        self._due = self._tell_peers(self._owed)

    def begin(self, windows: dict[int, list[Read]]) -> None:
        """Start to read the first windows."""
        self._reads = windows
        self._outgoing, self._incoming = _by_window(self._owed), _by_window(self._due)
        needs = numpy.zeros((2, self._stripes.windows), numpy.int64)
        for window in {*self._outgoing, *self._incoming}:
            needs[0, window] = max(traffic.nbytes for traffic in self._traffic(window))
        needs[1, list(windows)] = 1
        most, is_read = self._channel.maximum(needs)
        self._rounds = (-(-most // self._stripes.round_bytes)).tolist()
        self._waiting = deque(numpy.flatnonzero(is_read).tolist())
        self._flying: deque[_Window] = deque()
        pinned_for = self._placer.pinned_for
        for _ in range(min(_WINDOWS_IN_FLIGHT, len(self._waiting))):
            self._read_next(Buffer.of_size(self._stripes.width if windows else 0, pinned_for))

    def _traffic(self, window: int) -> list[Traffic]:
        """Going out, and coming in."""
        rank, size, none = self._channel.rank, self._channel.size, self._owed[:0]
        return [Traffic(p.get(window, none), rank, size) for p in (self._outgoing, self._incoming)]

    def _read_next(self, buffer: Buffer) -> None:
        index = self._waiting.popleft()
        reads = self._reads.get(index, [])
        chunks = [chunk for read in reads for chunk in read.chunks]
        offsets = self._stripes.positions(*ranges_of(chunks).T[:2]) % self._stripes.width
        stripe = StripeBuffer(buffer, dict(zip(chunks, offsets.tolist(), strict=True)))
        self._flying.append(_Window(index, stripe, [self._submit(r, stripe) for r in reads]))

    def finish(self, wait_for: Callable[[list[Arrival]], list[Receipt]]) -> list[Receipt]:
        """Go through all windows. Returns the receipts of this rank's stripes."""
        receipts: list[Receipt] = []
        buffers = _Buffers(self._channel.device)
        while self._flying:
            window = self._flying.popleft()
            receipts += wait_for(window.arrivals)
            began = time.perf_counter()
            with torch.inference_mode():
                self._trade(window, buffers)
            self.seconds += time.perf_counter() - began
            if self._waiting:
                self._read_next(window.stripe.buffer)
        return receipts

    def _trade(self, window: _Window, buffers: "_Buffers") -> None:
        stripe, destinations = window.stripe, self._destinations
        segments = (
            Segment(at, start, stop - start, destinations.items_in(record, start, stop))
            for (record, start, stop), at in stripe.offsets.items()
        )
        own = self._placer.place(destinations, stripe.buffer.tensor, segments)
        count, traffic = self._rounds[window.number], self._traffic(window.number)
        for index in range(count):
            outgoing, incoming = (t.round(index, count, self._stripes.round_bytes) for t in traffic)
            send, receive = buffers.for_round(outgoing, incoming)
            self._pack(outgoing, window, send)
            self._channel.all_to_all(send, outgoing.sizes, receive, incoming.sizes)
            self._check(incoming, receive)
            for fence in self._placer.place(destinations, receive, self._segments(incoming)):
                fence.synchronize()
        for fence in own:
            fence.synchronize()

    def _segments(self, incoming: Round) -> Iterator[Segment]:
        columns = incoming.fragments["item"], incoming.low, incoming.high, incoming.at
        for number, low, high, at in numpy.column_stack(columns).tolist():
            item = self._items[number]
            yield Segment(at, item.start + low, high - low, [item])

    def _pack(self, outgoing: Round, window: _Window, send: torch.Tensor) -> None:
        fragments, stripes, data = outgoing.fragments, self._stripes, send.numpy()
        first = (window.number * stripes.world_size + self._channel.rank) * stripes.width
        origins = stripes.positions(fragments["record"], fragments["origin"]) - first
        pack(outgoing, origins, window.stripe.buffer.tensor.numpy(), data)
        for _, start, stop in outgoing.messages():
            crc = zlib_ng.crc32(data[start + HEADER_BYTES : stop].data)
            _HEADER.pack_into(data.data, start, stop - start, crc)

    def _check(self, incoming: Round, receive: torch.Tensor) -> None:
        """Each message must have its planned length. Only host memory can be checksummed."""
        if not (messages := list(incoming.messages())):
            return
        headers = torch.cat([receive[start : start + HEADER_BYTES] for _, start, _ in messages])
        found = _HEADER.iter_unpack(headers.cpu().numpy().data)
        for (peer, start, stop), (nbytes, crc) in zip(messages, found, strict=True):
            body = receive[start + HEADER_BYTES : stop]
            if nbytes != stop - start or (body.is_cpu and crc != zlib_ng.crc32(body.numpy().data)):
                raise IncompleteLoadError(
                    f"{self._name}: the {stop - start} bytes that rank {self._channel.rank} was to "
                    f"get from rank {peer} did not arrive as they were sent. Check the network "
                    "between them and their memory, and load it again."
                )


class _Buffers:
    """They grow to the largest round, since fresh memory for each costs more than the copy."""

    def __init__(self, device: torch.device) -> None:
        self._send = torch.empty(0, dtype=torch.uint8, device=CPU)
        self._receive = torch.empty(0, dtype=torch.uint8, device=device)

    def for_round(self, outgoing: Round, incoming: Round) -> tuple[torch.Tensor, torch.Tensor]:
        to_send, to_receive = int(outgoing.sizes.sum()), int(incoming.sizes.sum())
        if len(self._send) < to_send:
            self._send = self._send.new_empty(to_send)
        if len(self._receive) < to_receive:
            self._receive = self._receive.new_empty(to_receive)
        # A header from the round before must not pass for one that never came.
        for _, start, _ in incoming.messages():
            self._receive[start : start + HEADER_BYTES] = 0
        return self._send[:to_send], self._receive[:to_receive]


def _by_window(fragments: Fragments) -> dict[int, Fragments]:
    fragments = fragments[numpy.argsort(fragments["window"], kind="stable")]
    windows, heads = numpy.unique(fragments["window"], return_index=True)
    return dict(zip(windows.tolist(), numpy.split(fragments, heads[1:]), strict=False))

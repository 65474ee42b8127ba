"""The three ways in which a part of a window travels: all-to-all, broadcasts and all-gather."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy
import torch
from zlib_ng import zlib_ng

from shardload._exchange.lanes import Lane
from shardload._exchange.messages import HEADER_BYTES, Messages, Traffic, pack
from shardload._exchange.receiver import Receiver, crc_of
from shardload._exchange.replicas import Span
from shardload._exchange.stripe import StripeBuffer
from shardload._memory.placer import Segment
from shardload._planning.stripes import Stripes
from shardload._types.work import GRAIN, ReadItem

_HEADER = struct.Struct("=qq")


class Round(ABC):
    """One step of the channel. Only host memory can be checksummed; a device's is trusted."""

    def __init__(self, receiver: Receiver, stripe: StripeBuffer) -> None:
        self._receiver, self._channel, self._stripe = receiver, receiver.channel, stripe

    @abstractmethod
    def prepare(self, lane: Lane) -> None:
        """On the lane's thread, once the stripe has been read."""

    @abstractmethod
    def send(self) -> None:
        """On the calling thread of every rank. Afterwards it no longer needs the stripe."""

    @abstractmethod
    def land(self) -> None:
        """On the lane's thread: check what has come, and place it."""


class Trade(NamedTuple):
    """What the all-to-alls of one window have in common."""

    stripes: Stripes
    first: int  # the position of this rank's stripe
    outgoing: Traffic
    incoming: Traffic
    rounds: int
    items: Sequence[ReadItem]
    crcs: dict[tuple[int, int], int]  # of the messages so far, by their contents


class AllToAll(Round):
    """A message that several peers get, as the replicas of a shard do, is made once and copied."""

    def __init__(self, receiver: Receiver, stripe: StripeBuffer, trade: Trade, index: int) -> None:
        super().__init__(receiver, stripe)
        self._trade, self._index = trade, index

    def prepare(self, lane: Lane) -> None:
        trade, is_host = self._trade, self._channel.is_host
        part = self._index, trade.rounds, trade.stripes.round_bytes
        self._outgoing = outgoing = trade.outgoing.round(*part)
        self._incoming = incoming = trade.incoming.round(*part)
        sizes = [int(outgoing.sizes.sum()), int(incoming.sizes.sum())]
        self._send, self._receive = send, receive = lane.buffer(sum(sizes)).split(sizes)
        packed = send if is_host else lane.host_buffer(len(send))
        made, copied = self._pack(outgoing, packed)

        def copies() -> None:
            for start, stop in () if is_host else made:
                send[start:stop].copy_(packed[start:stop], non_blocking=True)
            for source, start, stop in copied:
                send[start:stop].copy_(send[source : source + stop - start])
            # A header from an earlier round must not pass for one that never came.
            for _, start, _ in incoming.extents():
                receive[start : start + HEADER_BYTES] = 0

        lane.write(copies)

    def _pack(
        self, outgoing: Messages, packed: torch.Tensor
    ) -> tuple[list[list[int]], list[tuple[int, int, int]]]:
        """Returns the runs that it filled; and the source, start and stop of each other message."""
        trade, data = self._trade, packed.numpy()
        twins, slices = trade.outgoing.twins, outgoing.slices.tolist()
        made: dict[tuple[int, int], tuple[int, int]] = {}
        is_made, copied = numpy.zeros(len(slices), bool), []
        for peer, start, stop in outgoing.extents():
            source, _ = made.setdefault((twins[peer], slices[peer]), (start, stop))
            if source == start:
                is_made[peer] = True
            else:
                copied.append((source, start, stop))
        outgoing = outgoing.only(is_made)
        fragments = outgoing.fragments
        origins = trade.stripes.positions(fragments["record"], fragments["origin"]) - trade.first
        pack(outgoing, origins, self._stripe.buffer.tensor.numpy(), data)
        runs: list[list[int]] = []
        for contents, (start, stop) in made.items():
            if self._channel.is_host and contents not in trade.crcs:
                trade.crcs[contents] = zlib_ng.crc32(data[start + HEADER_BYTES : stop].data)
            _HEADER.pack_into(data.data, start, stop - start, trade.crcs.get(contents, 0))
            if runs and runs[-1][1] == start:
                runs[-1][1] = stop
            else:
                runs.append([start, stop])
        return runs, copied

    def send(self) -> None:
        outgoing, incoming = self._outgoing, self._incoming
        self._channel.all_to_all(self._send, outgoing.sizes, self._receive, incoming.sizes)

    def land(self) -> None:
        self._check(self._receive)
        self._receiver.place(self._receive, self._segments(self._incoming))

    def _check(self, receive: torch.Tensor) -> None:
        if not (extents := list(self._incoming.extents())):
            return
        headers = torch.cat([receive[start : start + HEADER_BYTES] for _, start, _ in extents])
        found = _HEADER.iter_unpack(headers.cpu().numpy().data)
        for (peer, start, stop), (nbytes, crc) in zip(extents, found, strict=True):
            body = receive[start + HEADER_BYTES : stop]
            if nbytes != stop - start or (self._channel.is_host and crc != crc_of(body)):
                raise self._receiver.spoiled(peer, stop - start)

    def _segments(self, incoming: Messages) -> Iterator[Segment]:
        columns = incoming.fragments["item"], incoming.low, incoming.high, incoming.at
        for number, low, high, at in numpy.column_stack(columns).tolist():
            item = self._trade.items[number]
            yield Segment(at, item.start + low, high - low, [item])


class Broadcasts(Round):
    """On the host, a span leaves from where it was read, and arrives in its target if it can."""

    def __init__(self, receiver: Receiver, stripe: StripeBuffer, spans: list[Span]) -> None:
        super().__init__(receiver, stripe)
        self._spans = spans

    def prepare(self, lane: Lane) -> None:
        spans, channel = self._spans, self._channel
        homes = list(map(self._home, spans))
        self._shifts, nbytes = dict[int, int](), 0  # of the spans that go to the lane's buffer
        for index, span in enumerate(spans):
            if homes[index] is None:
                nbytes += (span.start - nbytes) % GRAIN  # so that elements stay aligned
                self._shifts[index] = nbytes - span.start
                nbytes += span.stop - span.start
        self._buffer = lane.buffer(nbytes)
        self._tensors = [
            self._buffer[span.start + self._shifts[index] :][: span.stop - span.start]
            if home is None
            else home
            for index, (span, home) in enumerate(zip(spans, homes, strict=True))
        ]
        own = [index for index, span in enumerate(spans) if span.reader == channel.rank]
        self._crcs = numpy.zeros(len(spans), numpy.int64)

        def upload() -> None:
            for index in own:
                self._tensors[index].copy_(self._stripe.bytes_in(spans[index]), non_blocking=True)

        if channel.is_host:
            self._crcs[own] = [self._stripe.crc_of(spans[index]) for index in own]
        else:
            lane.write(upload)

    def _home(self, span: Span) -> torch.Tensor | None:
        if self._channel.is_host and span.reader == self._channel.rank:
            return self._stripe.bytes_in(span)
        return self._receiver.home(span)

    def send(self) -> None:
        readers = [span.reader for span in self._spans]
        self._crcs = self._channel.broadcast_bytes(self._tensors, readers, self._crcs)

    def land(self) -> None:
        spans, channel, receiver = self._spans, self._channel, self._receiver
        for span, tensor, crc in zip(spans, self._tensors, self._crcs.tolist(), strict=True):
            if channel.is_host and span.reader != channel.rank and crc_of(tensor) != crc:
                raise receiver.spoiled(span.reader, len(tensor))
        staged = (receiver.segments(spans[index], shift) for index, shift in self._shifts.items())
        receiver.place(self._buffer, (segment for segments in staged for segment in segments))


class AllGather(Round):
    """On a device. Each rank uploads the same slice of its stripe, and takes its own from there."""

    def __init__(
        self, receiver: Receiver, stripe: StripeBuffer, taken: range, spans: list[Span]
    ) -> None:
        super().__init__(receiver, stripe)
        self._taken, self._spans = taken, spans

    def _shift(self, span: Span) -> int:
        return span.reader * len(self._taken) - self._taken.start

    def prepare(self, lane: Lane) -> None:
        self._buffer = lane.buffer(self._channel.size * len(self._taken))

        def upload() -> None:
            for span in self._spans:
                if span.reader == self._channel.rank:
                    room = self._buffer[span.start + self._shift(span) :][: span.stop - span.start]
                    room.copy_(self._stripe.bytes_in(span), non_blocking=True)

        lane.write(upload)

    def send(self) -> None:
        self._channel.all_gather_bytes(self._buffer)

    def land(self) -> None:
        found = (self._receiver.segments(span, self._shift(span)) for span in self._spans)
        self._receiver.place(self._buffer, (segment for segments in found for segment in segments))

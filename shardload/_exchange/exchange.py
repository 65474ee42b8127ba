"""Two-phase reads: each rank reads a stripe, and collectives take it to those that want it."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import numpy

from shardload._exchange.lanes import Lane, Lanes
from shardload._exchange.messages import Traffic
from shardload._exchange.receiver import Receiver
from shardload._exchange.replicas import Replicas
from shardload._exchange.rounds import AllGather, AllToAll, Broadcasts, Round, Trade
from shardload._exchange.stripe import Arrival, StripeBuffer
from shardload._memory.ring import Buffer
from shardload._planning import fragments as fragment_tables
from shardload._planning.fragments import Fragments
from shardload._planning.ranges import Ranges, merged, ranges_of
from shardload._planning.stripes import Stripes
from shardload._types.work import Read, ReadItem, Receipt

# One window is read while the one before it is exchanged.
_WINDOWS_IN_FLIGHT = 2


class _Turn(NamedTuple):
    """A round that a lane has been given."""

    round: Round
    lane: Lane
    prepared: Future[None]


class _Window(NamedTuple):
    stripe: StripeBuffer
    rounds: deque[Round]  # those that no lane has yet
    turns: deque[_Turn]


class Exchange:
    """Every rank makes each call. Making one tells each reader which fragments it owes to whom.

    Nobody need be told of the stripes' replicated bytes, which go to all.
    """

    def __init__(
        self,
        receiver: Receiver,
        lanes: Lanes,
        submit: Callable[[Read, StripeBuffer], Arrival],
        stripes: Stripes,
        items: Sequence[ReadItem],
    ) -> None:
        self._receiver, self._channel = receiver, receiver.channel
        self._lanes, self._submit, self._stripes = lanes, submit, stripes
        self._replicas = Replicas(stripes, stripes.replicated)
        self._replicated = set(stripes.replicated[:, 0].tolist())
        own = [item for item in items if item.record not in self._replicated]
        self._items, self._due = fragment_tables.fragments_for(own, stripes)
        self._all_owed = self._owed = self._tell_peers(self._due)
        self.asked: Ranges = fragment_tables.ranges_in(self._owed)
        self.arrivals: list[Arrival] = []  # of all reads so far
        self.seconds = 0.0

    def _tell_peers(self, fragments: Fragments) -> Fragments:
        if self._stripes.are_all_replicated:
            return fragments
        told, senders = self._channel.route(fragments, fragments["peer"])
        told["peer"] = senders
        return told

    def narrow(self, windows: dict[int, list[Read]]) -> None:
        """From now on, exchange only what these repeated reads hold."""
        stripes = self._stripes
        again = ranges_of(c for reads in windows.values() for read in reads for c in read.chunks)
        self._owed = fragment_tables.within(self._all_owed, again, stripes)
        self._due = self._tell_peers(self._owed)
        if self._replicated:
            again = merged(numpy.concatenate(self._channel.all_gather(again)))
            self._replicas = Replicas(stripes, stripes.within(stripes.replicated, again)[1])

    def begin(self, windows: dict[int, list[Read]]) -> None:
        """Start to read the first windows."""
        self._reads = windows
        self._outgoing, self._incoming = _by_window(self._owed), _by_window(self._due)
        needs = numpy.zeros((2, self._stripes.windows), numpy.int64)
        for window in {*self._outgoing, *self._incoming}:
            needs[0, window] = max(traffic.nbytes for traffic in self._traffic(window))
        needs[1, list(windows)] = 1
        most, is_read = self._channel.maximum(needs)
        self._counts = (-(-most // self._stripes.round_bytes)).tolist()
        self._waiting = deque(numpy.flatnonzero(is_read).tolist())
        self._flying: deque[_Window] = deque()
        pinned_for = self._lanes.current.pinned_for or self._receiver.placer.pinned_for
        for _ in range(min(_WINDOWS_IN_FLIGHT, len(self._waiting))):
            self._read_next(Buffer.of_size(self._stripes.width if windows else 0, pinned_for))

    def _traffic(self, window: int) -> list[Traffic]:
        """Going out, and coming in."""
        rank, size, none = self._channel.rank, self._channel.size, self._owed[:0]
        return [Traffic(p.get(window, none), rank, size) for p in (self._outgoing, self._incoming)]

    def _read_next(self, buffer: Buffer) -> None:
        index, channel, replicas = self._waiting.popleft(), self._channel, self._replicas
        # Gloo's all-gather copies all that it moves.
        gathers = not channel.is_host and replicas.suit_all_gather(index)
        broadcasts = [] if gathers else list(replicas.broadcasts(index, in_place=channel.is_host))
        own = (span for spans in broadcasts for span in spans if span.reader == channel.rank)
        receiver, reads = self._receiver, self._reads.get(index, [])
        stripe = StripeBuffer(receiver, self._stripes, buffer, reads, own)
        stripe.read(self._submit)
        self.arrivals += stripe.arrivals
        rounds = deque[Round](self._all_to_alls(index, stripe))
        rounds += (Broadcasts(receiver, stripe, spans) for spans in broadcasts)
        if gathers:
            rounds += (AllGather(receiver, stripe, *part) for part in replicas.all_gathers(index))
        self._flying.append(_Window(stripe, rounds, deque()))

    def _all_to_alls(self, window: int, stripe: StripeBuffer) -> list[AllToAll]:
        if not (count := self._counts[window]):
            return []
        stripes, (outgoing, incoming) = self._stripes, self._traffic(window)
        first = (window * stripes.world_size + self._channel.rank) * stripes.width
        trade = Trade(stripes, first, outgoing, incoming, count, self._items, {})
        return [AllToAll(self._receiver, stripe, trade, index) for index in range(count)]

    def finish(self, wait_for: Callable[[list[Arrival]], list[Receipt]]) -> list[Receipt]:
        """Go through all windows. Returns the receipts of this rank's stripes."""
        receipts: list[Receipt] = []
        try:
            while self._flying:
                window = self._flying.popleft()
                receipts += wait_for(window.stripe.arrivals)
                began = time.perf_counter()
                self._trade(window)
                if self._waiting:
                    self._read_next(window.stripe.buffer)
                elif not self._flying:
                    self._lanes.finish()
                self.seconds += time.perf_counter() - began
        finally:
            self._lanes.reset()
        return receipts

    def _trade(self, window: _Window) -> None:
        """Returns once the stripe is free. What came last may still be on its way to targets."""
        if not window.turns:
            self._prepare_next(window)
        own = self._lanes.current.submit(partial(self._place_own, window.stripe))
        while window.turns:
            turn = window.turns.popleft()
            if not self._prepare_next(window) and self._flying:
                following = self._flying[0]
                if all(arrival.done() for arrival in following.stripe.arrivals):
                    self._prepare_next(following)
            turn.prepared.result()
            turn.round.send()
            turn.lane.submit(turn.round.land)
        own.result()

    def _prepare_next(self, window: _Window) -> bool:
        if not window.rounds:
            return False
        upcoming, lane = window.rounds.popleft(), self._lanes.take_turn()
        window.turns.append(_Turn(upcoming, lane, lane.submit(partial(upcoming.prepare, lane))))
        return True

    def _place_own(self, stripe: StripeBuffer) -> None:
        """On a device, replicated bytes are placed from their one upload."""
        uploaded = set() if self._channel.is_host else self._replicated
        self._receiver.place(stripe.buffer.tensor, stripe.segments(uploaded))


def _by_window(fragments: Fragments) -> dict[int, Fragments]:
    fragments = fragments[numpy.argsort(fragments["window"], kind="stable")]
    windows, heads = numpy.unique(fragments["window"], return_index=True)
    return dict(zip(windows.tolist(), numpy.split(fragments, heads[1:]), strict=False))

"""A team's pass: each rank reads its part, and hands on what other ranks need, round by round."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from shardload._distributed.channel import MEETING_S, Channel
from shardload._engine.memory import CPU
from shardload._engine.messages import Message
from shardload._engine.passes import Pass
from shardload._engine.ring import Buffer
from shardload._types.work import GRAIN, Round

# One round is read while the one before it is exchanged.
_ROUNDS_IN_FLIGHT = 2


class _Reading(NamedTuple):
    futures: set[Future[Any]]
    held: dict[int, torch.Tensor]  # by chunk


class Exchange:
    def __init__(self, channel: Channel, work: Pass, show: Callable[[int], None]) -> None:
        self._channel, self._work, self._show = channel, work, show
        self._rounds = rounds = work.part.rounds
        self._error: Exception | None = None
        self._outgoing = [{p: Message(c) for p, c in step.sends.items()} for step in rounds]
        self._incoming = [{p: Message(c) for p, c in step.receives.items()} for step in rounds]
        # All buffers are made now: once a round has begun, no rank may drop out of it.
        most = max((sum(map(_padded, _sizes(step))) for step in rounds), default=0)
        count = min(len(rounds), _ROUNDS_IN_FLIGHT)
        self._holds = [Buffer.of_size(most, pinned=work.pins) for _ in range(count)]
        self._packed = _buffer_for(self._outgoing, CPU)
        self._send = (
            self._packed if channel.device == CPU else _buffer_for(self._outgoing, channel.device)
        )
        self._receive = _buffer_for(self._incoming, channel.device)

    def run(self) -> None:
        work, rounds = self._work, self._rounds
        flying = [self._begin(step) for step in range(len(self._holds))]
        for read in work.part.reads:
            work.submit(read)
        for step in range(len(rounds)):
            reading = flying.pop(0)
            self._wait_for(reading.futures)
            began = time.perf_counter()
            with torch.inference_mode():
                self._trade(step, reading.held)
            work.exchange_s += time.perf_counter() - began
            if step + _ROUNDS_IN_FLIGHT < len(rounds):
                flying.append(self._begin(step + _ROUNDS_IN_FLIGHT))
        self._wait_for(None)

    def _begin(self, step: int) -> _Reading:
        hold, at = self._holds[step % _ROUNDS_IN_FLIGHT], 0
        reading = _Reading(set(), {})
        for read in self._rounds[step].reads:
            memory = {}
            for chunk in read.chunks:
                span = slice(at, at + chunk.stop - chunk.start)
                memory[chunk.id], reading.held[chunk.id] = hold.memory[span], hold.tensor[span]
                at += _padded(chunk.stop - chunk.start)
            reading.futures.add(self._work.submit(read, memory))
        return reading

    def _wait_for(self, futures: set[Future[Any]] | None) -> None:
        work = self._work
        while True:
            self._attempt(work.pump, MEETING_S, futures)
            busy = bool(work.pending if futures is None else futures & work.pending)
            tally = self._channel.vote(self._error, busy=busy, nbytes=work.bytes_read)
            self._attempt(self._show, tally.nbytes)
            if not tally.busy:
                break
        if futures is None:
            self._channel.vote(self._error)

    def _trade(self, step: int, held: dict[int, torch.Tensor]) -> None:
        channel, destinations = self._channel, self._work.destinations
        for shift in range(1, channel.size):
            to, source = (
                (channel.rank + shift) % channel.size,
                (channel.rank - shift) % channel.size,
            )
            out, into = self._outgoing[step].get(to), self._incoming[step].get(source)
            if out:
                self._attempt(self._pack, out, held)
            send = self._send[: out.nbytes if out else 0]
            channel.swap(send, to, self._receive[: into.nbytes if into else 0], source)
            if into:
                self._attempt(into.unpack, self._receive, destinations)
        self._attempt(self._place_own, self._rounds[step], held)

    def _pack(self, message: Message, held: dict[int, torch.Tensor]) -> None:
        message.pack(held, self._packed)
        if self._send is not self._packed:
            self._send[: message.nbytes].copy_(self._packed[: message.nbytes])

    def _place_own(self, step: Round, held: dict[int, torch.Tensor]) -> None:
        destinations = self._work.destinations
        for read in step.reads:
            for chunk in read.chunks:
                for item in destinations.items_in(chunk.record, chunk.start, chunk.stop):
                    destinations.place(item, held[chunk.id], chunk.start)
        # Copies from pinned memory run on, and the next round is about to overwrite it.
        for device in self._work.devices:
            if device.type == "cuda":
                torch.cuda.current_stream(device).synchronize()

    def _attempt(self, action: Callable[..., object], *arguments: object) -> None:
        """An error waits for the next vote, since the other ranks count on this one until then."""
        if self._error is None:
            try:
                action(*arguments)
            except Exception as error:
                self._error = error


def _sizes(step: Round) -> list[int]:
    return [chunk.stop - chunk.start for read in step.reads for chunk in read.chunks]


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % GRAIN


def _buffer_for(rounds: list[dict[int, Message]], device: torch.device) -> torch.Tensor:
    most = max((message.nbytes for step in rounds for message in step.values()), default=0)
    return torch.empty(most, dtype=torch.uint8, device=device)

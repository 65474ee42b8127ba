"""The messages between one rank and all others in a window. Both ends find the same layout."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from shardload._planning.fragments import Fragments, packed_offsets
from shardload._planning.ranges import Ints, padded, starts_of
from shardload._types.work import GRAIN

Bytes = NDArray[numpy.uint8]

# Each message starts with its length and its CRC-32, as two int64s.
HEADER_BYTES = 16
# Below this share of a round, a slice costs more to handle than to copy.
_SLICES_PER_ROUND = 64
_CONTENTS = "record", "start", "stop", "origin", "run", "period"


class Messages(NamedTuple):
    """One all-to-all, in one direction."""

    sizes: Ints  # of each peer's message, with its header; 0 if there is none
    slices: Ints  # where each starts, in all that the two ranks trade in this window
    fragments: Fragments
    # For each fragment: the slice of its item's travelling bytes, and its place in the buffer.
    low: Ints
    high: Ints
    at: Ints

    def extents(self) -> Iterator[tuple[int, int, int]]:
        """Each peer that has one, with its start and its stop in the buffer."""
        peers, starts = numpy.flatnonzero(self.sizes), starts_of(self.sizes)
        stops = starts + self.sizes
        return zip(peers.tolist(), starts[peers].tolist(), stops[peers].tolist(), strict=True)

    def only(self, peers: NDArray[numpy.bool_]) -> "Messages":
        """The same layout, with the fragments of these peers alone."""
        kept = peers[self.fragments["peer"]]
        return Messages(self.sizes, self.slices, *(column[kept] for column in self[2:]))


class Traffic:
    """All that goes to the peers in a window, or all that comes from them."""

    def __init__(self, fragments: Fragments, rank: int, world_size: int) -> None:
        fragments = fragments[fragments["peer"] != rank]
        self._fragments = fragments = fragments[numpy.argsort(fragments["peer"], kind="stable")]
        self._first = packed_offsets(fragments, "start")
        self._nbytes = packed_offsets(fragments, "stop") - self._first
        self._lengths = numpy.zeros(world_size, numpy.int64)
        numpy.add.at(self._lengths, fragments["peer"], room := padded(self._nbytes))
        self._offsets = starts_of(room) - starts_of(self._lengths)[fragments["peer"]]
        self._phases = numpy.arange(world_size) + rank
        self.nbytes = int(self._lengths.sum())

    @cached_property
    def twins(self) -> dict[int, int]:
        """By peer, the first one that trades the very same bytes."""
        fragments, firsts = self._fragments, dict[bytes, int]()
        rows = numpy.column_stack([fragments[name] for name in _CONTENTS])
        peers, heads = numpy.unique(fragments["peer"], return_index=True)
        parts = zip(peers.tolist(), numpy.split(rows, heads[1:]), strict=False)
        return {peer: firsts.setdefault(part.tobytes(), peer) for peer, part in parts}

    def round(self, index: int, count: int, round_bytes: int) -> Messages:
        """Traffic that is too much for one round is sliced. Pairs with few slices take turns."""
        lengths, peer = self._lengths, self._fragments["peer"]
        even, least = -(-lengths // count), round_bytes // _SLICES_PER_ROUND
        step = padded(numpy.maximum(even, least))
        # The others keep in step, so that twins get the same slice.
        start = numpy.minimum(lengths, (index + self._phases * (even < least)) % count * step)
        stop = numpy.minimum(lengths, start + step)
        sizes = numpy.where(stop > start, stop - start + HEADER_BYTES, 0)
        low = numpy.maximum(0, start[peer] - self._offsets)
        high = numpy.minimum(self._nbytes, stop[peer] - self._offsets)
        at = (starts_of(sizes) + HEADER_BYTES - start)[peer] + self._offsets + low
        kept = high > low
        low, high = (self._first + low)[kept], (self._first + high)[kept]
        return Messages(sizes, start, self._fragments[kept], low, high, at[kept])


def pack(outgoing: Messages, origins: Ints, stripe: Bytes, buffer: Bytes) -> None:
    """`origins` says where each fragment's origin would lie in `stripe`."""
    fragments = outgoing.fragments
    columns = (
        origins,
        fragments["run"],
        fragments["period"],
        outgoing.low,
        outgoing.high,
        outgoing.at,
    )
    for origin, run, period, low, high, at in numpy.column_stack(columns).tolist():
        if spare := (low - high) % GRAIN:  # so that equal messages have equal CRCs
            buffer[at + high - low :][:spare] = 0
        if run == period:
            buffer[at : at + high - low] = stripe[origin + low : origin + high]
            continue
        while low < high:  # the end of a row, whole rows, and the start of one
            row, column = divmod(low, run)
            width = min(run - column, high - low)
            rows = (high - low) // run if width == run else 1
            source = stripe[origin + row * period + column :]
            room = buffer[at : at + rows * width].reshape(rows, width)
            room[:] = as_strided(source[: (rows - 1) * period + width], room.shape, (period, 1))
            low, at = low + room.size, at + room.size

"""What one rank sends another in a round. Both sides work out the same layout."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from shardload._engine.destinations import Destinations, as_bits, boxes_of, typed
from shardload._types.geometry import Box
from shardload._types.work import GRAIN, Chunk, ReadItem

Contents = list[tuple[Chunk, list[ReadItem]]]


class _Item(NamedTuple):
    at: int
    nbytes: int
    chunk: Chunk
    want: ReadItem
    start: int
    stop: int
    boxes: list[Box] | None  # None if the bytes go as they are


class Message:
    def __init__(self, contents: Contents) -> None:
        self._items: list[_Item] = []
        self.nbytes = 0
        for chunk, wants in contents:
            for want in wants:
                start, stop = max(chunk.start, want.start), min(chunk.stop, want.stop)
                size, nbytes, boxes = want.dtype.itemsize, stop - start, None
                if want.region and not want.region.is_contiguous:
                    found = list(want.region.boxes_within(start // size, stop // size))
                    # A column shard needs only a slice of each row.
                    if (packed := sum(math.prod(box.shape) for box in found) * size) < nbytes:
                        nbytes, boxes = packed, found
                self._items.append(_Item(self.nbytes, nbytes, chunk, want, start, stop, boxes))
                self.nbytes += nbytes + -nbytes % GRAIN

    def pack(self, held: Mapping[int, torch.Tensor], message: torch.Tensor) -> None:
        for item in self._items:
            data = held[item.chunk.id][item.start - item.chunk.start : item.stop - item.chunk.start]
            if item.boxes is None:
                message[item.at : item.at + item.nbytes].copy_(data)
                continue
            parts = boxes_of(item.want, typed(data, item.want.dtype), item.start)
            for (_, room), (_, part) in zip(_rooms(item, message), parts, strict=True):
                as_bits(room).copy_(as_bits(part))

    def unpack(self, message: torch.Tensor, destinations: Destinations) -> None:
        for item in self._items:
            if item.boxes is None:
                destinations.place(item.want, message[item.at : item.at + item.nbytes], item.start)
            for box, values in _rooms(item, message):
                destinations.place_box(item.want, box, values)


def _rooms(item: _Item, message: torch.Tensor) -> Iterator[tuple[Box, torch.Tensor]]:
    at, dtype = item.at, item.want.dtype
    for box in item.boxes or ():
        nbytes = math.prod(box.shape) * dtype.itemsize
        yield box, message[at : at + nbytes].view(dtype).view(box.shape)
        at += nbytes

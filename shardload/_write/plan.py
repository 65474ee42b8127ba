"""Cuts the files into parts, and finds each part's owner and the ranks that have its bytes."""

import heapq
import itertools
import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy
import torch

from shardload._base.errors import MismatchError
from shardload._base.text import quoted
from shardload._distributed.channel import Channel
from shardload._types.file_layout import FileLayout, Gap
from shardload._types.geometry import Region, contiguous_stride
from shardload._types.upload import Parts
from shardload._write.catalog import Catalog
from shardload._write.contents import Contents
from shardload._write.memory import in_bytes, merged, region_of

_START = attrgetter("start")


class Part(NamedTuple):
    file: int
    number: int  # within the file
    start: int
    stop: int


class Block(NamedTuple):
    """Bytes of one record that this rank has. The two regions have one shape."""

    record: int
    in_file: Region
    in_memory: Region  # within the tensor's storage
    tensor: torch.Tensor

    @property
    def is_run(self) -> bool:
        return self.in_file.stride == self.in_memory.stride == (1,)


class Plan:
    """Every rank makes one, together. Parts are counted through all files, from 0."""

    def __init__(self, files: Sequence[FileLayout], cuts: Sequence[Parts]) -> None:
        self.files, self._cuts = files, cuts
        self.parts = [
            Part(file, n, *cut.span(n)) for file, cut in enumerate(cuts) for n in range(cut.count)
        ]
        self._firsts = list(itertools.accumulate((cut.count for cut in cuts), initial=0))
        self.owners = [0] * len(self.parts)
        self.blocks: dict[int, list[Block]] = defaultdict(list)  # by part, what this rank supplies
        self.holders: dict[int, list[int]] = defaultdict(list)  # by own part, the other suppliers

    def parts_under(self, file: int, start: int, stop: int) -> range:
        first, step = self._firsts[file], self._cuts[file].part_bytes
        return range(first + start // step, first + (stop - 1) // step + 1 if stop > start else 0)

    def records_in(self, part: Part) -> Iterator[tuple[int, int, int]]:
        """Each record that has bytes in a part, with their start and stop in the file."""
        records = self.files[part.file].records
        first = max(0, bisect_right(records, part.start, key=_START) - 1)
        for index in range(first, bisect_left(records, part.stop, key=_START)):
            _, start, nbytes = records[index]
            if (low := max(start, part.start)) < (high := min(start + nbytes, part.stop)):
                yield index, low, high

    def gaps_in(self, part: Part) -> list[Gap]:
        gaps = self.files[part.file].gaps
        first = max(0, bisect_right(gaps, part.start, key=_START) - 1)
        near = gaps[first : bisect_left(gaps, part.stop, key=_START)]
        return [gap for gap in near if gap.start + len(gap.data) > part.start]

    def share_out(
        self, uri: str, contents: Contents, catalog: Catalog, channel: Channel, *, is_single: bool
    ) -> None:
        """With `is_single`, rank 0 owns all parts."""
        rank, size = channel.rank, channel.size
        held = list(self._held(contents, catalog))
        claims = numpy.zeros(len(self.parts), numpy.int64)
        for part, _, nbytes, replicas in held:
            if replicas[part % len(replicas)] == rank:
                claims[part] += nbytes
        if not is_single:
            # Ties go round the ranks.
            turns = (numpy.arange(len(claims)) - rank - 1) % size
            most, turns = numpy.divmod(channel.maximum(claims * size + turns), size)
            claimants = (numpy.arange(len(claims)) - turns - 1) % size
            is_held = most * 8 >= numpy.array([part.stop - part.start for part in self.parts]) * 7
            self.owners = owners_of(claimants.tolist(), is_held.tolist(), size)
        supplied = [numpy.zeros(len(file.records), numpy.int64) for file in self.files]
        for part, block, nbytes, replicas in held:
            owner = self.owners[part]
            is_replica = replicas[bisect_right(replicas, owner) - 1] == owner
            if rank == (owner if is_replica else replicas[part % len(replicas)]):
                self.blocks[part].append(block)
                supplied[self.parts[part].file][block.record] += nbytes
        self._require_whole(uri, contents, channel.sum(numpy.concatenate(supplied)).tolist())
        sent = numpy.array([p for p in self.blocks if self.owners[p] != rank], numpy.int64)
        asked, holders = channel.route(sent, numpy.array(self.owners, numpy.int64)[sent])
        for part, holder in zip(asked.tolist(), holders.tolist(), strict=True):
            self.holders[part].append(holder)

    def _held(
        self, contents: Contents, catalog: Catalog
    ) -> Iterator[tuple[int, Block, int, list[int]]]:
        """For each part and block that meet: their common bytes, and the ranks that have them."""
        for file, layout in enumerate(self.files):
            for record, (key, start, _) in enumerate(layout.records):
                if not (replicas := catalog.replicas(key)):
                    continue
                share = contents.shares[key]
                whole = Region(0, share.shape, contiguous_stride(share.shape))
                for box, tensor in share.blocks:
                    if 0 in box.shape:
                        continue
                    offset, shape, stride = in_bytes(whole.part(box), share.dtype.itemsize)
                    regions = merged(Region(start + offset, shape, stride), region_of(tensor))
                    block = Block(record, *regions, tensor)
                    for part in self.parts_under(file, start + offset, block.in_file.reach):
                        boxes = block.in_file.boxes_within(*self.parts[part][2:])
                        if nbytes := sum(math.prod(within.shape) for within in boxes):
                            yield part, block, nbytes, replicas

    def _require_whole(self, uri: str, contents: Contents, supplied: list[int]) -> None:
        records = (record for file in self.files for record in file.records)
        for (key, _, nbytes), found in zip(records, supplied, strict=True):
            if found != nbytes:
                raise MismatchError(
                    f"{uri}: {quoted(contents.name_of(key))} has {nbytes} bytes, but the ranks "
                    f"that save have {found} of them. Every rank of its mesh must be in the "
                    "group, and pass it under this name."
                )


def owners_of(claimants: Sequence[int], is_held: Sequence[bool], size: int) -> list[int]:
    """An equal number of parts for each rank. A part's claimant has more of it than any other.

    A rank keeps the parts that it has nearly whole. It keeps others only while it is not ahead,
    since a part may wait for the CRCs of those before it.
    """
    room = [-(-len(claimants) // size)] * size
    owners = [-1] * len(claimants)
    for part, rank in enumerate(claimants):
        if is_held[part] and room[rank]:
            owners[part] = rank
            room[rank] -= 1
    taken = [0] * size
    behind = [(0, rank) for rank in range(size)]
    for part, rank in enumerate(claimants):
        if owners[part] >= 0:
            continue
        while not room[last := behind[0][1]] or behind[0][0] != taken[last]:
            heapq.heappop(behind)
        owners[part] = owner = rank if room[rank] and taken[rank] < taken[last] + 2 else last
        room[owner] -= 1
        taken[owner] += 1
        heapq.heappush(behind, (taken[owner], owner))
    return owners

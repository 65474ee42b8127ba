"""A holder's side of a part: its bytes in pieces, each with the CRC that they have here."""

import math
from collections.abc import Generator, Iterable, Sequence
from typing import NamedTuple

import torch
from zlib_ng import zlib_ng

from shardload._base.config import MIB, Config
from shardload._memory.ring import Ring
from shardload._native.objects import bytes_of
from shardload._types.geometry import Region
from shardload._write.memory import Queues, cut_up, storage_bytes, viewed
from shardload._write.plan import Block, Part, Plan

# Eight threads can pack, or copy from a device, at once.
RING_BYTES = 16 * MIB


class Piece(NamedTuple):
    record: int
    region: Region  # in the file
    crc: int  # of its bytes without the gaps between them

    @property
    def nbytes(self) -> int:
        return math.prod(self.region.shape)


class Supply:
    """Any thread may read from it."""

    def __init__(self, queues: Queues, config: Config) -> None:
        self._queues = queues
        self._ring = Ring(min(RING_BYTES, config.staging_bytes), queues.pinned_for)

    def is_in_place(self, block: Block) -> bool:
        """Whether its bytes can be sent from where they are."""
        return block.is_run and self._queues[block.tensor.device].is_host

    def read(self, block: Block, part: Part) -> Generator[tuple[Piece, memoryview], None, None]:
        """Unless the block is in place, a piece's bytes last only until the next is asked for."""
        flat = storage_bytes(block.tensor.untyped_storage())
        for box in block.in_file.boxes_within(part.start, part.stop):
            if self.is_in_place(block):
                memory = block.in_memory.part(box)
                data = bytes_of(flat)[memory.offset : memory.reach]
                yield Piece(block.record, block.in_file.part(box), zlib_ng.crc32(data)), data
                continue
            for cut in cut_up(box, self._ring.buffer_bytes):
                buffer, nbytes = self._ring.take(), math.prod(cut.shape)
                try:
                    source = viewed(flat, block.in_memory.part(cut))
                    self._queues.copy_out(buffer.tensor[:nbytes].view(cut.shape), source)
                    data = buffer.memory[:nbytes]
                    yield Piece(block.record, block.in_file.part(cut), zlib_ng.crc32(data)), data
                finally:
                    self._ring.give_back(buffer)

    def close(self) -> None:
        self._ring.close()


class Arrivals:
    """Cuts tensors that come in the files' order into the blocks of each part in turn."""

    def __init__(self, plan: Plan, tensors: Iterable[torch.Tensor]) -> None:
        self._plan = plan
        self._runs = (
            tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
            for tensor in tensors
            if tensor.numel()
        )
        self._run, self._used = torch.empty(0, device="cpu"), 0

    def blocks_of(self, part: Part) -> Sequence[Block]:
        blocks = []
        for record, start, stop in self._plan.records_in(part):
            while start < stop:
                if self._used == self._run.nbytes:
                    if (run := next(self._runs, None)) is None:
                        raise ValueError("the tensors ended before the files' records did")
                    self._run, self._used = run, 0
                nbytes = min(stop - start, self._run.nbytes - self._used)
                at = int(self._run.storage_offset()) * self._run.dtype.itemsize + self._used
                in_file, in_memory = (Region(offset, (nbytes,), (1,)) for offset in (start, at))
                blocks.append(Block(record, in_file, in_memory, self._run))
                start, self._used = start + nbytes, self._used + nbytes
        return blocks

    def finish(self) -> None:
        if self._used < self._run.nbytes or next(self._runs, None) is not None:
            raise ValueError("the tensors go on after the files' records")

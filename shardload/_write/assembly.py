"""An owner's side of a part: puts the holders' pieces in their places, and checks them."""

from collections import defaultdict

import torch
from zlib_ng import zlib_ng

from shardload._distributed.links import Garbled
from shardload._distributed.peers import Connection
from shardload._memory.ring import Buffer
from shardload._native.objects import bytes_of
from shardload._write.memory import copy_bytes, viewed
from shardload._write.plan import Part, Plan
from shardload._write.supply import Piece


class Assembly:
    """`buffer` stands for the whole part. None will do if all pieces stay where they are."""

    def __init__(self, plan: Plan, part: Part, buffer: Buffer | None) -> None:
        self._plan, self._part, self._buffer = plan, part, buffer
        self._pieces: dict[int, list[Piece]] = defaultdict(list)
        self._in_place: dict[int, memoryview] = {}  # by offset in the file
        self._tensors: list[torch.Tensor] = []  # a view of their bytes does not keep them alive
        self._scratch = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.views: list[tuple[int, memoryview]] = []  # once finished, each with its offset

    def refer_to(self, piece: Piece, data: memoryview, tensor: torch.Tensor) -> None:
        """Take a run of a tensor's own bytes."""
        self._tensors.append(tensor)
        self._pieces[piece.record].append(piece)
        self._in_place[piece.region.offset] = data

    def copy(self, piece: Piece, data: memoryview) -> None:
        self._landing(piece)[:] = data
        self._place(piece)

    def receive(self, piece: Piece, connection: Connection) -> None:
        connection.receive_bytes(self._landing(piece))
        self._place(piece)

    def _landing(self, piece: Piece) -> memoryview:
        if piece.region.is_contiguous:
            return self._span(piece.region.offset, piece.region.reach)
        if len(self._scratch) < piece.nbytes:
            self._scratch = torch.empty(piece.nbytes, dtype=torch.uint8, device="cpu")
        return bytes_of(self._scratch)[: piece.nbytes]

    def _place(self, piece: Piece) -> None:
        self._pieces[piece.record].append(piece)
        if not piece.region.is_contiguous:
            copy_bytes(self._placed(piece), self._packed(piece))

    def _span(self, start: int, stop: int) -> memoryview:
        assert self._buffer
        return self._buffer.memory[start - self._part.start : stop - self._part.start]

    def _placed(self, piece: Piece) -> torch.Tensor:
        assert self._buffer
        region = piece.region._replace(offset=piece.region.offset - self._part.start)
        return viewed(self._buffer.tensor, region)

    def _packed(self, piece: Piece) -> torch.Tensor:
        return self._scratch[: piece.nbytes].view(piece.region.shape)

    def finish(self) -> dict[int, int]:
        """By record, the CRC of its bytes in this part. `Garbled` if one is not its holder's."""
        crcs = {}
        for record, start, stop in self._plan.records_in(self._part):
            pieces = sorted(self._pieces[record], key=lambda piece: piece.region.offset)
            if sum(piece.nbytes for piece in pieces) != stop - start:
                raise Garbled
            are_runs = all(piece.region.is_contiguous for piece in pieces)
            crcs[record] = (self._join if are_runs else self._weave)(pieces, start, stop)
        return crcs

    def _join(self, pieces: list[Piece], start: int, stop: int) -> int:
        crc = 0
        for piece in pieces:
            if piece.region.offset != start:
                raise Garbled
            if (data := self._in_place.get(start)) is None:
                data = self._read_back(piece)
            self.views.append((start, data))
            crc, start = zlib_ng.crc32_combine(crc, piece.crc, len(data)), start + len(data)
        return crc

    def _weave(self, pieces: list[Piece], start: int, stop: int) -> int:
        """The CRCs of columns do not join. Take one here, then show that it is of their bytes."""
        for piece in pieces:
            if data := self._in_place.get(piece.region.offset):
                self._landing(piece)[:] = data
        self.views.append((start, self._span(start, stop)))
        crc = zlib_ng.crc32(self._span(start, stop))
        for piece in pieces:
            self._read_back(piece)
        return crc

    def _read_back(self, piece: Piece) -> memoryview:
        data = self._landing(piece)
        if not piece.region.is_contiguous:
            copy_bytes(self._packed(piece), self._placed(piece))
        if zlib_ng.crc32(data) != piece.crc:
            raise Garbled
        return data

"""One rank's end of an exchange: where the bytes that come belong."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy
import torch
from zlib_ng import zlib_ng

from shardload._base.errors import IncompleteLoadError
from shardload._distributed.channel import Channel
from shardload._exchange.replicas import Span
from shardload._memory.allocator import tensor_over
from shardload._memory.destinations import Destinations
from shardload._memory.placer import Placer, Segment
from shardload._native.objects import bytes_of
from shardload._types.manifest import Manifest


class Receiver(NamedTuple):
    """What all rounds of one rank's exchange have in common."""

    manifest: Manifest
    checksum: bool  # whether its readers take the CRCs of records
    channel: Channel
    placer: Placer
    destinations: Destinations

    def place(self, data: torch.Tensor, segments: Iterable[Segment]) -> None:
        for fence in self.placer.place(self.destinations, data, segments):
            fence.synchronize()

    def segments(self, span: Span, shift: int) -> Iterator[Segment]:
        """`shift` leads from the reader's stripe to where the span is now."""
        for record, start, stop, at in numpy.column_stack((span.pieces, span.offsets)).tolist():
            items = self.destinations.items_in(record, start, stop)
            yield Segment(at + shift, start, stop - start, items)

    def home(self, span: Span) -> torch.Tensor | None:
        """The bytes of a target that a span fills as it is, if the group can use that memory."""
        if not (self.channel.is_host and self.placer.has_host_targets and len(span.pieces) == 1):
            return None
        [(record, start, stop)], destinations = span.pieces.tolist(), self.destinations
        items = destinations.items_in(record, start, stop)
        if len(items) != 1 or (memory := destinations.host_memory(items[0], start, stop)) is None:
            return None
        # Over the target's storage, which a broadcast that never ends then keeps alive.
        storage = destinations.targets[items[0].target].untyped_storage()
        at = torch.frombuffer(memory, dtype=torch.uint8).data_ptr() - storage.data_ptr()
        return tensor_over(storage, torch.uint8, (stop - start,), at)

    def spoiled(self, peer: int, nbytes: int) -> IncompleteLoadError:
        return IncompleteLoadError(
            f"{self.manifest.uri}: the {nbytes} bytes that rank {self.channel.rank} was to get "
            f"from rank {peer} did not arrive as they were sent. Check the network between them "
            "and their memory, and load it again."
        )


def crc_of(data: torch.Tensor) -> int:
    return zlib_ng.crc32(bytes_of(data))

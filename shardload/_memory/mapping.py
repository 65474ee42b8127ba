"""`mmap=True`: targets that are the file's own pages."""

import logging
import mmap
from collections.abc import Sequence

import torch

from shardload._distributed.devices import CPU
from shardload._memory.allocator import tensor_over
from shardload._storage.backends.disk import open_pinned
from shardload._types.manifest import Manifest
from shardload._types.work import Demand

log = logging.getLogger("shardload")


def mapped_targets(
    manifest: Manifest, demand: Demand, devices: Sequence[torch.device]
) -> dict[int, torch.Tensor]:
    """By target. Those that need a byteswap, a cast, inflating or aligning are left out."""
    maps: dict[int, mmap.mmap] = {}
    mapped = {}
    for item in demand.items:
        record, target = manifest.records[item.record], demand.targets[item.target]
        start = record.offset + item.start
        if (
            (item.region, record.deflated_bytes, record.swap_width) == (None, None, 1)
            and (item.dtype, devices[item.target]) == (target.dtype, CPU)
            and start % (16 if item.dtype == torch.uint8 else item.dtype.itemsize) == 0
        ):
            if record.file not in maps:
                with open_pinned(manifest.files[record.file]) as file:
                    # Private pages: a write to a tensor never reaches the file.
                    maps[record.file] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            count = (item.stop - item.start) // item.dtype.itemsize
            flat = torch.frombuffer(maps[record.file], dtype=item.dtype, count=count, offset=start)
            mapped[item.target] = tensor_over(flat.untyped_storage(), item.dtype, target.shape)
    if copied := len({item.target for item in demand.items} - mapped.keys()):
        log.info("%s: %d tensors cannot be mapped, and are copied", manifest.uri, copied)
    return mapped

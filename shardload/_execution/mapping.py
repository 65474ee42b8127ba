"""`mmap=True`: targets that are the file's own pages."""

import logging
import mmap
from collections.abc import Sequence

import torch

from shardload._execution.memory import CPU, tensor_over
from shardload._sources.disk import open_pinned
from shardload._types.manifest import Manifest
from shardload._types.work import Demand

log = logging.getLogger("shardload")


def mapped_targets(
    manifest: Manifest, demand: Demand, devices: Sequence[torch.device]
) -> dict[int, torch.Tensor]:
    """By target. Those that need a byteswap, a cast, inflating or aligning are left out."""
    maps: dict[int, mmap.mmap] = {}
    mapped = {}
    for want in demand.wants:
        record, target = manifest.records[want.record], demand.targets[want.target]
        start = record.offset + want.start
        if (
            (want.region, record.deflated_bytes, record.swap_width) == (None, None, 1)
            and (want.dtype, devices[want.target]) == (target.dtype, CPU)
            and start % (16 if want.dtype == torch.uint8 else want.dtype.itemsize) == 0
        ):
            if record.file not in maps:
                with open_pinned(manifest.files[record.file]) as file:
                    # Private pages: a write to a tensor never reaches the file.
                    maps[record.file] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            count = (want.stop - want.start) // want.dtype.itemsize
            flat = torch.frombuffer(maps[record.file], dtype=want.dtype, count=count, offset=start)
            mapped[want.target] = tensor_over(flat.untyped_storage(), want.dtype, target.shape)
    if copied := len({want.target for want in demand.wants} - mapped.keys()):
        log.info("%s: %d tensors cannot be mapped, and are copied", manifest.uri, copied)
    return mapped

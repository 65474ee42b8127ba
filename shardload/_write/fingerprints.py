"""A number that tells whether two ranks have the same bytes. It is taken where they are."""

import torch
from zlib_ng import zlib_ng

from shardload._base.config import MIB
from shardload._native.objects import bytes_of
from shardload._types.geometry import Box
from shardload._write.memory import Queues, as_bytes, cut_up

_STEP_BYTES = 8 * MIB  # bounds the temporary tensors
_MIXER = 0x2545F4914F6CDD1D


def fingerprint(block: torch.Tensor, queues: Queues) -> int:
    """It covers every byte: ranks take turns at writing what they are found to share."""
    data = as_bytes(block)
    steps = (data[box.slices] for box in cut_up(Box.whole(data.shape), _STEP_BYTES))
    if queues[block.device].is_host:
        crc = 0
        for step in steps:
            dense = step.contiguous()
            crc = zlib_ng.crc32(bytes_of(dense), crc)
        return crc
    found: list[int] = []

    def add_up() -> None:
        total = torch.zeros((), dtype=torch.int64, device=block.device)
        for step in steps:
            total = total * _MIXER + _weighted_sum(step)
        found.append(int(total))

    queues.run(block.device, add_up)
    return found[0]


def _weighted_sum(data: torch.Tensor) -> torch.Tensor:
    """A plain sum would miss values that changed places, and pairs of flipped signs."""
    words = torch.zeros(-(-data.numel() // 8), dtype=torch.int64, device=data.device)
    words.view(torch.uint8)[: data.numel()].view(data.shape).copy_(data)
    words += torch.arange(len(words), device=data.device).mul_(_MIXER)
    for _ in range(2):
        words ^= (words >> 32).bitwise_and_(0xFFFFFFFF)
        words *= _MIXER
    return words.sum()

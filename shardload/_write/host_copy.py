"""The copy of a rank's shares that a background save writes from."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from shardload._base.errors import LimitError
from shardload._base.text import format_size
from shardload._memory.ring import Buffer
from shardload._types.file_layout import Key
from shardload._write.memory import Queues, as_bytes, copy_bytes
from shardload._write.shares import Share

_ALIGNMENT = 64
_USUAL = torch.uint8, torch.float32, torch.float16, torch.bfloat16
_PORTABLE = 1  # pinned for every device


class HostMemory:
    """Kept from one save to the next: faulting in and pinning cost more than the copy."""

    def __init__(self, uri: str, nbytes: int, pinned_for: torch.device | None) -> None:
        try:
            self.bytes, self.is_pinned = Buffer.of_size(nbytes).tensor, pinned_for is not None
            if pinned_for and nbytes:
                # Not `pin_memory`, which rounds up to a power of two and never gives memory back.
                with torch.cuda.device(pinned_for):
                    runtime, address = torch.cuda.cudart(), self.bytes.data_ptr()
                    torch.cuda.check_error(runtime.cudaHostRegister(address, nbytes, _PORTABLE))
                weakref.finalize(self, _unpin, self.bytes, pinned_for).atexit = False
        except (OSError, RuntimeError) as error:
            raise LimitError(
                f"{uri}: there is no room in host memory for a copy of {format_size(nbytes)} "
                f"({error}). Use save, which needs none."
            ) from None

    def fits(self, nbytes: int, pinned_for: torch.device | None) -> bool:
        return len(self.bytes) >= nbytes and (self.is_pinned or pinned_for is None)


def _unpin(memory: torch.Tensor, device: torch.device) -> None:
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


def room_for(shares: dict[Key, Share]) -> int:
    return sum(_padded(block) for share in {*shares.values()} for _, block in share.blocks)


def _padded(block: torch.Tensor) -> int:
    return block.nbytes + -block.nbytes % _ALIGNMENT


@torch.inference_mode()  # `memory` may have been made under it
def copied(shares: dict[Key, Share], memory: HostMemory, queues: Queues) -> dict[Key, Share]:
    """The same shares, over `memory`. The copies have landed when it returns."""
    at, new = 0, dict[Share, Share]()
    pairs = defaultdict(list)
    for share in dict.fromkeys(shares.values()):
        blocks = []
        for box, block in share.blocks:
            target = memory.bytes[at : at + block.nbytes].view(block.dtype).view(block.shape)
            pairs[block.device].append((target, block))
            blocks.append((box, target))
            at += _padded(block)
        new[share] = replace(share, blocks=blocks)
    try:
        # The CPU last, so that its copies run beside those of the devices.
        for device in sorted(pairs, key=lambda device: device.type == "cpu"):
            queues[device].submit(functools.partial(_copy, pairs[device], queues[device].pins))
    finally:
        for device in pairs:
            queues[device].drain()
    return {key: new[share] for key, share in shares.items()}


def _copy(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], is_pinned: bool) -> None:
    for target, source in pairs:
        if source.is_contiguous() and source.dtype in _USUAL:
            target.copy_(source, is_pinned)
        else:  # not every dtype has a copy that keeps its bits
            copy_bytes(as_bytes(target), as_bytes(source), is_pinned)

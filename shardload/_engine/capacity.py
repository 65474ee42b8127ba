"""How much memory a device has free."""

import psutil
import torch

from shardload._distributed import container


def free_bytes(device: torch.device) -> int | None:
    if device.type == "cpu":
        swap = psutil.swap_memory().free
        return int(min(psutil.virtual_memory().available + swap, container.free_memory_bytes(swap)))
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return None

"""How much memory a device has free."""

import psutil
import torch


def free_bytes(device: torch.device) -> int | None:
    if device.type == "cpu":
        return psutil.virtual_memory().available + psutil.swap_memory().free
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return None

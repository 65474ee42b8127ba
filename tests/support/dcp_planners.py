"""A load planner as frameworks write them, and the error inside a failed `dcp.load`."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp


class OneBuffer(dcp.DefaultLoadPlanner):
    """Resolves every item to the same memory, and negates it into place on commit."""

    def __init__(self, on_commit=lambda: None):
        super().__init__()
        self._buffer, self._open, self._on_commit = torch.empty(1 << 18), None, on_commit

    def resolve_tensor(self, item):
        assert self._open is None
        self._open = item
        return self._buffer[: item.lengths.numel()].view(item.lengths)

    def commit_tensor(self, item, tensor):
        assert self._open is item
        self._open = None
        super().resolve_tensor(item).detach().copy_(-tensor)
        self._on_commit()


def failure_of(state, reader, **options):
    with pytest.raises(dcp.CheckpointException) as raised:
        dcp.load(state, storage_reader=reader, **options)
    return raised.value.failures[dist.get_rank() if dist.is_initialized() else 0][0]

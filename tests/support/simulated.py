"""Any number of ranks as threads of one process. Only the transport is not the real one."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from shardload._distributed import group_channel

_TIMEOUT_S = 120
_DONE = SimpleNamespace(wait=lambda *_: True)


class ThreadGroup:
    """What a process group does for a channel. `received` counts the bytes that reach this rank."""

    bound_device_id = None

    def __init__(self, rank, world):
        self._rank, self._world = rank, world
        self.received = self.all_to_alls = 0
        self.tamper = lambda received: None

    def rank(self):
        return self._rank

    def size(self):
        return self._world.barrier.parties

    def _meet(self, kind, value, combine=list):
        world = self._world
        world.offers[self._rank], world.combine = (kind, value), combine
        try:
            world.barrier.wait(_TIMEOUT_S)
        except threading.BrokenBarrierError:
            raise RuntimeError("connection closed by peer") from None
        return world.result

    def allreduce(self, tensors, options):
        [tensor], op = tensors, options.reduceOp

        def combine(values):
            stacked = torch.stack(values)
            if op == dist.ReduceOp.SUM:
                return stacked.sum(0, dtype=tensor.dtype)
            return stacked.amax(0) if op == dist.ReduceOp.MAX else stacked.amin(0)

        self._take(tensor, self._meet("allreduce", tensor, combine))
        return _DONE

    def broadcast(self, tensors, options):
        [tensor] = tensors
        self._take(tensor, self._meet("broadcast", tensor, lambda v: v[options.rootRank].clone()))
        return _DONE

    def gather(self, outputs, tensors, options):
        found = self._meet("gather", tensors[0])
        for output, value in zip(outputs[0], found, strict=True) if outputs else ():
            self._take(output, value)
        return _DONE

    def alltoall_base(self, receive, send, receive_sizes, send_sizes, options):
        offer = send.numpy().tobytes(), list(accumulate(send_sizes, initial=0))
        found = self._meet("all_to_all", offer)
        parts = [data[edges[self._rank] : edges[self._rank + 1]] for data, edges in found]
        assert list(map(len, parts)) == receive_sizes
        receive.numpy().data[:] = b"".join(parts)
        self.received += len(receive)
        self.all_to_alls += 1
        self.tamper(receive)
        return _DONE

    def recv(self, *_):
        """A channel hangs up with this."""
        self._world.barrier.abort()
        return _DONE

    def _take(self, tensor, value):
        tensor.copy_(value)
        self.received += tensor.nbytes


def outcomes_of_ranks(size, function):
    """By rank, what `function(group)` returned or raised."""
    world = SimpleNamespace(offers=[None] * size)

    def combine():
        kinds, values = zip(*world.offers, strict=True)
        assert len(set(kinds)) == 1, f"the ranks make different calls: {set(kinds)}"
        world.result = world.combine(list(values))

    world.barrier = threading.Barrier(size, combine)
    as_a_group = {
        "is_initialized": lambda: True,
        "get_rank": ThreadGroup.rank,
        "get_world_size": ThreadGroup.size,
        "get_backend_config": lambda _: "cpu:threads",
    }
    with (
        mock.patch.object(group_channel, "dist", SimpleNamespace(**vars(dist) | as_a_group)),
        ThreadPoolExecutor(size) as pool,
    ):
        futures = [pool.submit(function, ThreadGroup(rank, world)) for rank in range(size)]
        return [future.exception() or future.result() for future in futures]


def run_ranks(size, function):
    outcomes = outcomes_of_ranks(size, function)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes

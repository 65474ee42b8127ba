"""Any number of ranks as threads of one process. Only the process group is not the real one."""

import resource
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from itertools import accumulate
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist

from shardload._distributed import links, process_groups
from shardload._native.objects import bytes_of

_TIMEOUT_S = 120
_this_thread = threading.local()
_DONE = SimpleNamespace(wait=lambda *_: True)


class ThreadGroup:
    """What a process group does for a channel, which talks over its real sockets besides.

    `received` counts the control bytes that reach this rank. `tamper` may alter the tensor bytes of
    each collective, and `tamper_with_control` all else that arrives.
    """

    bound_device_id = None

    def __init__(self, rank, world):
        self._rank, self._world = rank, world
        self.received, self.collectives = 0, Counter()
        self.tamper = self.tamper_with_control = lambda received: None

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

    def _get_backend(self, device):
        return SimpleNamespace(options=SimpleNamespace(_timeout=timedelta(seconds=_TIMEOUT_S)))

    def get_group_store(self):
        return SimpleNamespace(clone=lambda: self._world.store)

    def allreduce(self, tensors, options):
        [tensor], _this_thread.group = tensors, self  # the channel's thread makes this call first
        tensor.copy_(self._meet("allreduce", tensor, lambda values: torch.stack(values).sum(0)))
        self.tamper_with_control(tensor.view(torch.uint8).numpy().reshape(-1))
        return _DONE

    def alltoall_base(self, receive, send, receive_sizes, send_sizes, options):
        offer = send.numpy().tobytes(), list(accumulate(send_sizes, initial=0))
        found = self._meet("all_to_all", offer)
        parts = [data[edges[self._rank] : edges[self._rank + 1]] for data, edges in found]
        assert list(map(len, parts)) == receive_sizes
        receive.numpy().data[:] = b"".join(parts)
        return self._arrived("all_to_all", receive)

    def broadcast(self, tensors, options):
        [tensor], root = tensors, options.rootRank
        offer = bytes(bytes_of(tensor)) if self._rank == root else None
        bytes_of(tensor)[:] = self._meet(("broadcast", root, len(tensor)), offer)[root]
        return self._arrived("broadcast", tensor[: 0 if self._rank == root else None])

    def all_gather_single(self, whole, part):
        bytes_of(whole)[:] = self._meet("all_gather", bytes(bytes_of(part)), b"".join)
        return self._arrived("all_gather", whole)

    def _arrived(self, kind, data):
        self.collectives[kind] += 1
        self.tamper(data)
        return _DONE


def outcomes_of_ranks(size, function):
    """By rank, what `function(group)` returned or raised."""
    world = SimpleNamespace(offers=[None] * size, store=dist.HashStore())
    groups = [ThreadGroup(rank, world) for rank in range(size)]
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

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
    receive_exactly = links._receive_exactly

    def watched(link, nbytes):
        data, group = receive_exactly(link, nbytes), _this_thread.group
        group.received += nbytes
        group.tamper_with_control(data)
        return data

    with (
        mock.patch.object(links, "_receive_exactly", watched),
        mock.patch.object(process_groups, "dist", SimpleNamespace(**vars(dist) | as_a_group)),
        ThreadPoolExecutor(size) as pool,
    ):
        futures = [pool.submit(function, group) for group in groups]
        outcomes = [future.exception() or future.result() for future in futures]
    kept = process_groups._paths, process_groups._saving_paths
    for path in filter(None, (paths.get(group) for paths in kept for group in groups)):
        path.close()
        path.thread.close()
    return outcomes


def run_ranks(size, function):
    outcomes = outcomes_of_ranks(size, function)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes

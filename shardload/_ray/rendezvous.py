"""Makes a private gloo group among the actors of a load. It leaves their default group alone."""

import contextlib
import datetime
import os
import threading
from typing import Any

import torch
import torch.distributed as dist

from shardload._base import torch_internals
from shardload._base.config import Config
from shardload._base.threads import in_thread
from shardload._distributed.devices import CPU
from shardload._distributed.group_channel import ControlPath, GroupChannel

Entries = dict[str, bytes]

_UNUSED_TAG = 0x5AD10AD


class ActorChannel(GroupChannel):
    """Over a group that is ours alone, and so may be broken and ended."""

    def hang_up(self) -> None:
        """Make every call fail, here and on the ranks that wait for this one."""
        self._path.hang_up()
        # Gloo has no abort, but it closes all of a rank's connections when one wait times out.
        for peer in set(range(self.size)) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                waiting = self._group.recv([torch.empty(1, device=CPU)], peer, _UNUSED_TAG)
                waiting.wait(datetime.timedelta(milliseconds=1))

    def close(self) -> None:
        self._path.close()
        self._path.thread.close()
        self._group = None


class _RelayedStore(dist.Store):
    """The driver carries its entries between the actors.

    Torch's TCPStore would need a port of its own, a DNS query from each rank, and a request from
    each rank for each other one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.changed = threading.Condition()
        self.known: Entries = {}
        self.unsent: Entries = {}
        self.awaited: list[str] = []
        self.is_closed = False

    def set(self, key: str, value: Any) -> None:
        with self.changed:
            self.known[key] = self.unsent[key] = bytes(value)

    def wait(self, keys: list[str], *_: Any) -> None:
        with self.changed:
            self.awaited = keys
            self.changed.notify_all()
            self.changed.wait_for(lambda: self.is_closed or not self.is_waiting())
            if self.is_closed:
                raise RuntimeError("the load was abandoned")

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self.known[key]

    def tell(self, entries: Entries) -> None:
        with self.changed:
            self.known |= entries
            self.changed.notify_all()

    def is_waiting(self) -> bool:
        return any(key not in self.known for key in self.awaited)


class Rendezvous:
    """Call `relay` on every rank, with what all gave in the call before, until each has joined."""

    def __init__(self, rank: int, size: int, config: Config) -> None:
        store = self._store = _RelayedStore()
        self.joined = in_thread(lambda: self._join(rank, size, config))
        # It must not refer to self: in a cycle, the group would last until a garbage collection.
        self.joined.add_done_callback(lambda _: store.tell({}))

    def relay(self, entries: Entries, timeout_s: float) -> Entries:
        store = self._store
        store.tell(entries)
        with store.changed:
            store.changed.wait_for(lambda: self.joined.done() or store.is_waiting(), timeout_s)
            unsent, store.unsent = store.unsent, {}
        return unsent

    def close(self) -> None:
        self._store.is_closed = True
        self._store.tell({})

    def _join(self, rank: int, size: int, config: Config) -> ActorChannel:
        import ray  # only now, so that naming DistributedCheckpoint does not import it

        timeout = datetime.timedelta(seconds=config.world_timeout_s)
        host = None
        if os.environ.get("GLOO_SOCKET_IFNAME"):
            group = dist.ProcessGroupGloo(self._store, rank, size, timeout)
        else:  # gloo would go by the host's name, which other nodes may not be able to reach
            host = ray.util.get_node_ip_address()
            group = torch_internals.gloo_group_on(host, self._store, rank, size, timeout)
        # It is the driver that notices a stuck worker, and knows which one it is.
        timeout_s = 2 * config.worker_timeout_s
        group.set_timeout(datetime.timedelta(seconds=timeout_s))
        return ActorChannel(group, ControlPath(CPU, host), CPU, timeout_s)

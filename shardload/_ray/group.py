"""A private gloo group among the actors of a load. It leaves their default group alone."""

import datetime
import os
import socket
from typing import NamedTuple

import torch.distributed as dist

from shardload._base import torch_internals
from shardload._base.config import Config
from shardload._distributed.devices import CPU
from shardload._distributed.group_channel import GroupChannel


class Address(NamedTuple):
    host: str
    port: int


def listen() -> tuple[dist.TCPStore, Address]:
    """On rank 0. The store serves for as long as it is kept."""
    # Bound here to the node's own address; torch would listen on every interface.
    host = _node_address()
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, 0), family=family, backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    return store, Address(host, port)


def connect(address: Address, rank: int, size: int, config: Config) -> GroupChannel:
    timeout = datetime.timedelta(seconds=config.world_timeout_s)
    store = dist.TCPStore(*address, timeout=timeout)
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        group = dist.ProcessGroupGloo(store, rank, size, timeout)
    else:  # gloo would go by the host's name, which other nodes may not be able to reach
        group = torch_internals.gloo_group_on(_node_address(), store, rank, size, timeout)
    # It is the driver that notices a stuck worker, and knows which one it is.
    group.set_timeout(datetime.timedelta(seconds=2 * config.worker_timeout_s))
    return GroupChannel(group, CPU)


def _node_address() -> str:
    import ray  # only now, so that naming DistributedCheckpoint does not import it

    return ray.util.get_node_ip_address()

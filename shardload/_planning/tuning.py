"""How many requests a rank makes at once, and how large, where the user has not said."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from shardload._base.config import MIB, Config
from shardload._types.manifest import StoreTraits
from shardload._types.work import NodeInfo

# A bucket gives about 85 MB/s a connection, and a core keeps up with about this many.
_CONNECTIONS_PER_CORE, _TLS_CONNECTIONS_PER_CORE = 24, 16
# A connection that makes such requests waits for answers about half of its time.
_SHORT_REQUEST = 4 * MIB
# A store that answers this fast is on the local network. It has little latency to hide, so more
# connections only crowd the caches.
_NEARBY_S, _NEARBY_CONNECTIONS_PER_CORE = 0.008, 4
_FEWEST_CONNECTIONS, _MOST_CONNECTIONS = 8, 64
# A node's network is full well before this, and the kernel has a buffer for each.
_MOST_CONNECTIONS_PER_NODE = 256
_MOST_DISK_THREADS = 16
# By whether the file is in the page cache. If so, threads never wait, and only crowd each other.
_DISK_THREADS_PER_CORE = {True: 1, None: 2, False: 4}
# Below this a request is mostly latency; above, one slow connection holds up the end.
_LEAST_REQUEST, _LARGEST_REQUEST = MIB, 32 * MIB


class Conditions(NamedTuple):
    """What a rank has found out. They set its threads, but never the requests of a plan."""

    latency_s: float = math.inf
    is_cached: bool | None = None
    mean_request: float = math.inf


def concurrencies(store: StoreTraits, nodes: Sequence[NodeInfo], config: Config) -> list[int]:
    """By rank, before anything has been found out."""
    ranks = Counter(node.node for node in nodes)
    return [concurrency(store, n.cores, ranks[n.node], config, Conditions()) for n in nodes]


def concurrency(
    store: StoreTraits, cores: int, ranks: int, config: Config, found: Conditions
) -> int:
    """For each of a node's ranks, which divide its cores."""
    if config.concurrency:
        return config.concurrency
    if store.is_local:
        on_node = _DISK_THREADS_PER_CORE[found.is_cached] * cores
        return max(2, min(_MOST_DISK_THREADS, on_node // ranks))
    most = _MOST_CONNECTIONS // 2 if store.buffers_reads else _MOST_CONNECTIONS
    return min(most, connections(cores, ranks, found, is_encrypted=store.is_encrypted))


def connections(cores: int, ranks: int, found: Conditions, *, is_encrypted: bool) -> int:
    if found.latency_s < _NEARBY_S:
        per_core = _NEARBY_CONNECTIONS_PER_CORE
    else:
        per_core = _TLS_CONNECTIONS_PER_CORE if is_encrypted else _CONNECTIONS_PER_CORE
        per_core *= 2 if found.mean_request < _SHORT_REQUEST else 1
    on_node = min(_MOST_CONNECTIONS_PER_NODE, per_core * cores)
    return max(_FEWEST_CONNECTIONS, min(_MOST_CONNECTIONS, on_node // ranks))


def request_bytes(store: StoreTraits, load: int, at_once: int, config: Config) -> int:
    """The size of request for a rank that reads `load` bytes."""
    if config.chunk_bytes:
        return config.chunk_bytes
    if store.is_local:  # several for each thread, so that they all end at about the same time
        return max(_LEAST_REQUEST, min(_LARGEST_REQUEST, load // (8 * at_once)))
    largest = _LARGEST_REQUEST
    if store.buffers_reads:
        largest = max(_LEAST_REQUEST, min(largest, config.staging_bytes // at_once))
    # Full waves: one request more than the connections would take as long as twice as many.
    waves = max(1, math.ceil(load / (at_once * largest)))
    return max(_LEAST_REQUEST, math.ceil(1.01 * load / (at_once * waves)))

"""How many requests a rank makes at once, and how large, where the user has not said."""

import math
from collections import Counter
from collections.abc import Sequence

from shardload._base.config import MIB, Config
from shardload._types.manifest import Manifest
from shardload._types.work import NodeInfo

# A bucket gives about 85 MB/s a connection, and a core keeps up with about this many.
_CONNECTIONS_PER_CORE = 24
# A store that answers this fast is on the local network. It has little latency to hide, so more
# connections only crowd the caches.
_NEARBY_S, _NEARBY_CONNECTIONS_PER_CORE = 0.008, 4
_FEWEST_CONNECTIONS, _MOST_CONNECTIONS = 8, 64
# A node's network is full well before this, and the kernel has a buffer for each.
_MOST_CONNECTIONS_PER_NODE = 256
_MOST_DISK_THREADS = 16
# Below this a request is mostly latency; above, one slow connection holds up the end.
_LEAST_REQUEST, _LARGEST_REQUEST = MIB, 32 * MIB


def concurrencies(
    manifest: Manifest, nodes: Sequence[NodeInfo], config: Config, latency_s: float = math.inf
) -> list[int]:
    """By rank. Ranks on one node divide its cores."""
    if config.concurrency:
        return [config.concurrency] * len(nodes)
    neighbours = Counter(node.node for node in nodes)
    return [_concurrency(manifest, s.cores, neighbours[s.node], latency_s) for s in nodes]


def _concurrency(manifest: Manifest, cores: int, ranks: int, latency_s: float) -> int:
    if manifest.is_local:  # two for each core, so that one can wait for a cold disk
        return max(2, min(_MOST_DISK_THREADS, 2 * cores // ranks))
    most = _MOST_CONNECTIONS // 2 if manifest.buffers_reads else _MOST_CONNECTIONS
    return min(most, connections(cores, ranks, latency_s))


def connections(cores: int, ranks: int, latency_s: float) -> int:
    """For each of a node's ranks."""
    per_core = _NEARBY_CONNECTIONS_PER_CORE if latency_s < _NEARBY_S else _CONNECTIONS_PER_CORE
    on_node = min(_MOST_CONNECTIONS_PER_NODE, per_core * cores)
    return max(_FEWEST_CONNECTIONS, min(_MOST_CONNECTIONS, on_node // ranks))


def request_bytes(manifest: Manifest, load: int, concurrency: int, config: Config) -> int:
    """The size of request for a rank that reads `load` bytes."""
    if config.chunk_bytes:
        return config.chunk_bytes
    if manifest.is_local:  # several for each thread, so that they all end at about the same time
        return max(_LEAST_REQUEST, min(_LARGEST_REQUEST, load // (8 * concurrency)))
    largest = _LARGEST_REQUEST
    if manifest.buffers_reads:
        largest = max(_LEAST_REQUEST, min(largest, config.staging_bytes // concurrency))
    # Full waves: one request more than the connections would take as long as twice as many.
    waves = max(1, math.ceil(load / (concurrency * largest)))
    return max(_LEAST_REQUEST, math.ceil(1.01 * load / (concurrency * waves)))

"""What `torch.save` wrote before 1.6: five pickles, then each storage behind its length."""

import pickle
import struct
from typing import Any

from torch.serialization import MAGIC_NUMBER, PROTOCOL_VERSION

from shardload._base.errors import CorruptCheckpointError, damaged
from shardload._base.text import quoted
from shardload._formats.cached_file import PROBE_BYTES, CachedFile
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.pickles.machine import Machine, Truncated
from shardload._formats.pickles.tensors import TensorMachine, parsing
from shardload._formats.torch import torch_pickle
from shardload._types.manifest import Record

_MAGIC = (
    *(pickle.dumps(MAGIC_NUMBER, protocol) for protocol in range(6)),
    b"L%dL\n." % MAGIC_NUMBER,
)
_COUNT = struct.Struct("<q")


def matches(head: bytes) -> bool:
    return head.startswith(_MAGIC)


def read(builder: ManifestBuilder, cached: CachedFile) -> Any:
    name = cached.name
    machine, root, keys, at = _read_pickles(builder, cached)
    torch_pickle.admit(builder, name, machine)
    if sorted(keys) != sorted(machine.storages):
        raise damaged(name, "its list of storages does not match its tensors")
    records = {}
    for key in keys:
        storage = machine.storages[key]
        stop = at + _COUNT.size + storage.nbytes
        if stop > cached.size:
            raise damaged(
                name, f"it is truncated: storage {quoted(key)} ends at byte {stop} of {cached.size}"
            )
        records[key] = Record(
            cached.index,
            key,
            at + _COUNT.size,
            storage.nbytes,
            expected_header=_COUNT.pack(storage.nbytes // storage.dtype.itemsize),
            header_offset=at,
            location=storage.location,
        )
        at = stop
    builder.records += (records[key] for key in machine.storages)
    builder.ends_at = at
    torch_pickle.mark_swaps(builder, name, machine, "little")  # whatever machine wrote it
    return root


def data_start(builder: ManifestBuilder, cached: CachedFile) -> int:
    return _read_pickles(builder, cached)[3]


def _read_pickles(
    builder: ManifestBuilder, cached: CachedFile
) -> tuple[TensorMachine, Any, list[str], int]:
    # Nothing says how long the pickles are, so try ever longer beginnings of the file.
    size, limit = PROBE_BYTES, builder.config.max_pickle_bytes
    while True:
        data = cached.read(0, min(size, limit, cached.size))
        machine = torch_pickle.new_machine(builder)
        plain = Machine("latin-1")
        try:
            with parsing(cached.name, "its header", unless_checked=CorruptCheckpointError):
                _, at = plain.run(data)
                version, at = plain.run(data, at)
                if type(version) is not int or version != PROTOCOL_VERSION:
                    raise ValueError("it has an unknown format version")
                _, at = plain.run(data, at)
                root, at = machine.run(data, at)
                keys, at = plain.run(data, at)
                if type(keys) is not list or not all(type(key) is str for key in keys):
                    raise ValueError("its list of storages is not a list of names")
            machine.globals |= plain.globals
            return machine, root, keys, at
        except Truncated:
            if len(data) == cached.size:
                raise damaged(cached.name, "it is truncated inside its header") from None
            builder.allow_bytes(cached.name, "its pickle", len(data) + 1, "max_pickle_bytes")
            size *= 4

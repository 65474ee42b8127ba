"""What `torch.save` wrote before 1.6: five pickles, then each storage behind its length."""

import pickle
import struct
from typing import Any

from torch.serialization import MAGIC_NUMBER, PROTOCOL_VERSION

from shardload._base.errors import damaged
from shardload._base.text import quoted
from shardload._formats import torch_pickle
from shardload._formats.draft import Draft
from shardload._formats.pickles.machine import Machine, Truncated
from shardload._formats.pickles.tensors import TensorMachine, parsing
from shardload._formats.window import PROBE_BYTES, Window
from shardload._types.manifest import Record

_MAGIC = (
    *(pickle.dumps(MAGIC_NUMBER, protocol) for protocol in range(6)),
    b"L%dL\n." % MAGIC_NUMBER,
)
_COUNT = struct.Struct("<q")


def matches(head: bytes) -> bool:
    return head.startswith(_MAGIC)


def read(draft: Draft, window: Window) -> Any:
    name = window.name
    machine, root, keys, at = _read_pickles(draft, window)
    torch_pickle.admit(draft, name, machine)
    if sorted(keys) != sorted(machine.storages):
        raise damaged(name, "its list of storages does not match its tensors")
    records = {}
    for key in keys:
        storage = machine.storages[key]
        stop = at + _COUNT.size + storage.nbytes
        if stop > window.size:
            raise damaged(
                name, f"it is truncated: storage {quoted(key)} ends at byte {stop} of {window.size}"
            )
        records[key] = Record(
            window.index,
            key,
            at + _COUNT.size,
            storage.nbytes,
            mark=_COUNT.pack(storage.nbytes // storage.dtype.itemsize),
            mark_offset=at,
            location=storage.location,
        )
        at = stop
    draft.records += (records[key] for key in machine.storages)
    draft.ends_at = at
    torch_pickle.mark_swaps(draft, name, machine, "little")  # whatever machine wrote it
    return root


def _read_pickles(draft: Draft, window: Window) -> tuple[TensorMachine, Any, list[str], int]:
    # Nothing says how long the pickles are, so try ever longer beginnings of the file.
    size, limit = PROBE_BYTES, draft.config.max_pickle_bytes
    while True:
        data = window.read(0, min(size, limit, window.size))
        machine = TensorMachine(draft.reading.encoding, len(draft.records))
        plain = Machine("latin-1")
        try:
            with parsing(window.name, "its header"):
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
            if len(data) == window.size:
                raise damaged(window.name, "it is truncated inside its header") from None
            draft.allow_bytes(window.name, "its pickle", len(data) + 1, "max_pickle_bytes")
            size *= 4

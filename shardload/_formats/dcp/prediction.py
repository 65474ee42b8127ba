"""Predicts the bytes that `torch.save` puts before a contiguous tensor.

Each piece of a Distributed Checkpoint is a zip of its own, and reading every piece's description
costs a request for each. So a few are read, and the rest are predicted from `.metadata`. The load
compares each prediction, byte for byte, with what stands before the data that it reads.
"""

import itertools
import math
import pickle
import struct
from dataclasses import dataclass, field

import torch
from zlib_ng import zlib_ng

from shardload._base import torch_internals
from shardload._formats.torch.zip_directory import MARK_AT
from shardload._types.geometry import Shape, contiguous_stride

_LENGTHS = struct.Struct("<2H")
_DESCRIPTOR = struct.Struct("<4s3L")
_DESCRIPTOR_MAGIC = b"PK\7\x08"
_ALIGNMENT = 64
# Of the descriptor after a record's data, up to the end of its CRC-32.
TRAILER_BYTES = 8


@dataclass
class Template:
    """How one version of torch lays out the zip of one tensor."""

    fixed: bytes  # the start of each local header
    pickle_name: bytes
    markers: list[tuple[bytes, bytes]]  # the name and contents of the entries after the pickle
    data_name: bytes
    tail_bytes: int = 0  # from the contents of `version`, which follows the data, to the end
    _heads: dict[tuple[torch.dtype, Shape], bytes] = field(default_factory=dict)

    def head(self, dtype: torch.dtype, shape: Shape) -> bytes:
        """Everything before the data."""
        if (dtype, shape) not in self._heads:
            head = bytearray()
            for name, contents in [(self.pickle_name, _pickle(dtype, shape)), *self.markers]:
                head += self._header(name, len(head)) + contents
                size = len(contents)
                head += _DESCRIPTOR.pack(_DESCRIPTOR_MAGIC, zlib_ng.crc32(contents), size, size)
            self._heads[dtype, shape] = bytes(head + self._header(self.data_name, len(head)))
        return self._heads[dtype, shape]

    def length(self, dtype: torch.dtype, shape: Shape) -> int:
        """Of the whole zip."""
        at = len(self.head(dtype, shape)) + math.prod(shape) * dtype.itemsize + _DESCRIPTOR.size
        version = self.pickle_name.removesuffix(b"data.pkl") + b"version"
        return at + len(self._header(version, at)) + self.tail_bytes

    def _header(self, name: bytes, at: int) -> bytes:
        padding = -(at + MARK_AT + _LENGTHS.size + len(name) + 4) % _ALIGNMENT
        extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
        return self.fixed + _LENGTHS.pack(len(name), len(extra)) + name + extra


def template_from(head: bytes, length: int, dtype: torch.dtype, shape: Shape) -> Template | None:
    """From all that stands before one piece's data; None if it would not predict that piece."""
    entries, at = [], 0
    while at + MARK_AT + _LENGTHS.size <= len(head):
        named, extra = _LENGTHS.unpack_from(head, at + MARK_AT)
        name_at = at + MARK_AT + _LENGTHS.size
        start = name_at + named + extra
        stop = max(start, head.find(_DESCRIPTOR_MAGIC, start))
        entries.append((head[name_at : name_at + named], head[start:stop]))
        at = stop + _DESCRIPTOR.size
    if len(entries) < 2:
        return None
    template = Template(head[:MARK_AT], entries[0][0], entries[1:-1], entries[-1][0])
    template.tail_bytes = length - template.length(dtype, shape)
    return template if template.head(dtype, shape) == head else None


def _pickle(dtype: torch.dtype, shape: Shape) -> bytes:
    """Protocol 2, as pickle writes `_rebuild_tensor_v2(...)` or, for a newer dtype, `_v3`."""
    memo = itertools.count()

    def put() -> bytes:
        return b"q" + bytes([next(memo)])

    def named(module: str, name: str) -> bytes:
        return f"c{module}\n{name}\n".encode() + put()

    def text(value: str) -> bytes:
        return b"X" + struct.pack("<L", len(value)) + value.encode() + put()

    def numbers(value: int | Shape) -> bytes:
        opcodes = pickle.dumps(value, 2)[2:-1]
        return opcodes[:-2] + put() if isinstance(value, tuple) and value else opcodes

    storage, count = _storage_class(dtype), math.prod(shape)
    parts = [b"\x80\x02", named("torch._utils", f"_rebuild_tensor_v{2 if storage else 3}")]
    parts += b"((", text("storage")
    parts.append(named("torch", storage) if storage else named("torch.storage", "UntypedStorage"))
    parts += text("0"), text("cpu"), numbers(count if storage else count * dtype.itemsize)
    parts += b"t", put(), b"Q", numbers(0), numbers(shape), numbers(contiguous_stride(shape))
    parts += b"\x89", named("collections", "OrderedDict"), b")R", put()
    if not storage:
        parts.append(named("torch", str(dtype).removeprefix("torch.")))
    return b"".join([*parts, b"t", put(), b"R", put(), b"."])


def _storage_class(dtype: torch.dtype) -> str | None:
    for path, known in torch_internals.default_globals().items():
        if isinstance(known, torch.serialization.StorageType) and known.dtype == dtype:
            return path.rpartition(".")[2]
    return None

"""The zip that `torch.save` writes, made by torch itself with holes where the storages go."""

import functools
import io
import os
import struct
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from shardload._base import torch_internals
from shardload._base.errors import UnsupportedFormatError
from shardload._types.file_layout import Extent, FileLayout, Gap, Key

PROTOCOL = torch.serialization.DEFAULT_PROTOCOL

_DESCRIPTOR, _CRC_IN_DESCRIPTOR = b"PK\7\x08", 4
_ENTRY, _CRC_IN_ENTRY = struct.Struct("<4s24x3H12x"), 16
# The zip64 end record, which torch always writes; then its locator, and the classic end record.
_END = struct.Struct("<4s28x3Q42x")


class Stored(NamedTuple):
    """A storage whose bytes are a record."""

    key: Key
    nbytes: int
    dtype: torch.dtype | None  # None if it is untyped
    device: str


class _Skeleton:
    """A file for torch to write to. It keeps the runs of bytes between the holes."""

    def __init__(self) -> None:
        self._runs = [(0, bytearray())]

    def write(self, data: Any) -> None:
        self._runs[-1][1].extend(data)

    def seek(self, nbytes: int, whence: int) -> None:
        if whence != os.SEEK_CUR:
            raise _unknown_layout()
        start, run = self._runs[-1]
        if nbytes:
            self._runs.append((start + len(run) + nbytes, bytearray()))

    def flush(self) -> None:
        pass

    def layout(self, storages: Sequence[Stored]) -> FileLayout:
        stored = [(n, key, nbytes) for n, (key, nbytes, _, _) in enumerate(storages) if nbytes]
        if len(stored) != len(self._runs) - 1:
            raise _unknown_layout()
        records, slots = [], [list[tuple[int, int]]() for _ in self._runs]
        entries = self._crcs_in_directory()
        for index, (number, key, nbytes) in enumerate(stored):
            (before, header), (after, trailer) = self._runs[index : index + 2]
            if after - before - len(header) != nbytes or not trailer.startswith(_DESCRIPTOR):
                raise _unknown_layout()
            records.append(Extent(key, after - nbytes, nbytes))
            slots[index + 1].append((_CRC_IN_DESCRIPTOR, index))
            slots[-1].append((entries[b"data/%d" % number], index))
        runs = zip(self._runs, slots, strict=True)
        return FileLayout("", records, [Gap(at, bytes(run), crcs) for (at, run), crcs in runs])

    def _crcs_in_directory(self) -> dict[bytes, int]:
        """By a record's name, where in the last run its CRC goes."""
        start, run = self._runs[-1]
        signature, count, _, first = _END.unpack(run[-_END.size :])
        if signature != b"PK\6\6":
            raise _unknown_layout()
        found, at = {}, first - start
        for _ in range(count):
            _, named, extra, comment = _ENTRY.unpack_from(run, at)
            name = bytes(run[at + _ENTRY.size : at + _ENTRY.size + named])
            found[name.partition(b"/")[2]] = at + _CRC_IN_ENTRY
            at += _ENTRY.size + named + extra + comment
        return found


def reference(number: int, stored: Stored) -> tuple[Any, ...]:
    """How the pickle refers to its nth storage. `layout_of` holds it against torch's own word."""
    count = stored.nbytes // stored.dtype.itemsize if stored.dtype else stored.nbytes
    return "storage", _storage_type(stored.dtype), str(number), stored.device, count


@functools.cache
def _storage_type(dtype: torch.dtype | None) -> Any:
    return _saved(b"", [Stored(None, 0, dtype, "cpu")])[1][0][1]


def layout_of(pickled: bytes, storages: Sequence[Stored]) -> FileLayout:
    skeleton, references = _saved(pickled, storages)
    for number, (stored, (*first, _, count)) in enumerate(zip(storages, references, strict=True)):
        if (*first, stored.device, count) != reference(number, stored):
            raise _unknown_layout()
    return skeleton.layout(storages)


def _saved(pickled: bytes, storages: Sequence[Stored]) -> tuple[_Skeleton, list[Any]]:
    """What torch writes around a pickle, and how it would refer to each storage."""
    skeleton, references = _Skeleton(), []

    class Pickler:  # torch derives a class from it, which adds `persistent_id`
        persistent_id: Callable[[Any], Any]

        def __init__(self, file: io.BytesIO, protocol: int) -> None:
            self._file = file

        def dump(self, _: object) -> None:
            self._file.write(pickled)
            for _, nbytes, dtype, _ in storages:
                storage = torch.UntypedStorage(nbytes, device="meta")
                typed = torch_internals.typed_storage(storage, dtype) if dtype else storage
                references.append(self.persistent_id(typed))

    module = types.SimpleNamespace(__name__="pickle", Pickler=Pickler)
    with torch.serialization.skip_data():
        torch.save(None, skeleton, module, PROTOCOL)  # type: ignore[arg-type]
    return skeleton, references


def _unknown_layout() -> UnsupportedFormatError:
    return UnsupportedFormatError(
        f"torch {torch.__version__} lays out its files in a way that shardload does not know. "
        "Upgrade shardload, or save as safetensors."
    )

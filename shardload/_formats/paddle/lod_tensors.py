"""Paddle LoDTensor files. Little-endian, with no magic, names, padding or checksum.

    today  version u32, LoD, version u32, descriptor size i32, descriptor, data
    2017   version u32, descriptor size i32, descriptor, data, LoD
    LoD    number of levels u64; for each, its size in bytes u64, then u64 offsets

Both say version 0. Byte 8 tells them apart: in 2017 it is 0x08, the descriptor's first tag.
"""

import math
import posixpath
import struct
from typing import Any

import torch

from shardload._base.config import KIB
from shardload._base.errors import UnsupportedFormatError, damaged
from shardload._formats import byte_order, json_text
from shardload._formats.cached_file import CachedFile
from shardload._formats.manifest_builder import ManifestBuilder
from shardload._formats.paddle import protobuf
from shardload._formats.pickles.tensors import is_shape, parsing
from shardload._types.geometry import Shape, contiguous_stride
from shardload._types.manifest import Record
from shardload._types.tree import SUBCLASS, Call, Global, View

_DTYPES = {
    0: torch.bool,
    1: torch.int16,
    2: torch.int32,
    3: torch.int64,
    4: torch.float16,
    5: torch.float32,
    6: torch.float64,
    20: torch.uint8,
    21: torch.int8,
    22: torch.bfloat16,
    23: torch.complex64,
    24: torch.complex128,
    32: torch.float8_e4m3fn,
    33: torch.float8_e5m2,
    36: torch.uint16,
    37: torch.uint32,
    38: torch.uint64,
}
_MOST_LEVELS = 64
_LONGEST_DESCRIPTOR = KIB
_READ_AHEAD = 4 * KIB
_TENSOR = Global("torch", "Tensor")
_DENSE_TENSOR = 7  # `feed` and `fetch` are persistable too, but have other types


def matches(head: bytes) -> bool:
    """Whether the file is laid out like a LoDTensor, whatever version it claims."""
    if len(head) < 12 or head[1:4] != bytes(3):
        return False
    count = int.from_bytes(head[4:8], "little")
    if head[8] == 0x08:
        return 0 < count <= _LONGEST_DESCRIPTOR
    if head[8:12] != bytes(4) or count > _MOST_LEVELS:
        return False
    return count > 0 or head[20:21] == b"\x08"


def read(builder: ManifestBuilder, cached: CachedFile) -> Any:
    cursor = _Cursor(builder, cached)
    tensors: list[Any] = []
    while cursor.at < cached.size:
        builder.allow_tensors(cached.name, len(tensors) + 1)
        tensors.append(cursor.tensor(str(len(tensors))))
    byte_order.mark_swaps(builder, cached.name, "little", cursor.views)
    filename = builder.source.store.split(cached.file.path)[1]
    if len(tensors) == 1 and not filename.endswith(".pdiparams"):
        return tensors[0]
    return dict(zip(_names_beside(builder, cached, len(tensors)), tensors, strict=True))


class _Cursor:
    def __init__(self, builder: ManifestBuilder, cached: CachedFile) -> None:
        self._builder, self._window, self._name = builder, cached, cached.name
        self._lod_bytes = self._fetched_to = self.at = 0
        self.views: list[View] = []

    def _take(self, nbytes: int) -> bytes:
        start, stop, size = self.at, self.at + nbytes, self._window.size
        if self._fetched_to < stop <= size:
            self._fetched_to = min(size, stop + _READ_AHEAD)
            self._window.prefetch([(start, self._fetched_to)])
        self.at = stop
        return self._window.read(start, stop)

    def _number(self, nbytes: int) -> int:
        return int.from_bytes(self._take(nbytes), "little")

    def _version(self) -> None:
        if version := self._number(4):
            raise UnsupportedFormatError(
                f"{self._name} has Paddle tensor version {version} at byte {self.at - 4}; only "
                "version 0 is known. If it is not damaged, export it again with Paddle."
            )

    def tensor(self, label: str) -> Any:
        self._version()
        is_2017 = self._take(5)[4] == 0x08
        self.at -= 5
        lod = [] if is_2017 else self._lod()
        if not is_2017:
            self._version()
        dtype, shape = self._descriptor()
        start, nbytes = self.at, math.prod(shape) * dtype.itemsize
        self.at += nbytes
        if self.at > self._window.size:
            raise damaged(self._name, f"it is truncated: tensor {label} ends at byte {self.at}")
        if is_2017:
            lod = self._lod()
        view = View(len(self._builder.records), dtype, 0, shape, contiguous_stride(shape))
        self._builder.records.append(Record(self._window.index, label, start, nbytes))
        self.views.append(view)
        return Call(SUBCLASS, (view, _TENSOR, {"lod": lod})) if lod else view

    def _lod(self) -> list[list[int]]:
        count = self._number(8)
        if count > _MOST_LEVELS:
            raise damaged(self._name, f"a tensor claims {count} LoD levels")
        levels = []
        for _ in range(count):
            nbytes = self._number(8)
            if nbytes % 8 or self.at + nbytes > self._window.size:
                raise damaged(self._name, f"it is truncated, or a LoD level claims {nbytes} bytes")
            self._lod_bytes += nbytes
            self._builder.allow_bytes(self._name, "its LoD", self._lod_bytes, "max_directory_bytes")
            levels.append(list(struct.unpack(f"<{nbytes // 8}Q", self._take(nbytes))))
        return levels

    def _descriptor(self) -> tuple[torch.dtype, Shape]:
        at, size = self.at, self._number(4)
        try:
            if size > _LONGEST_DESCRIPTOR:
                raise ValueError(f"it claims {size} bytes")
            fields = protobuf.fields(self._take(size))
            codes, shape = fields[1], tuple(fields[2])
            if len(codes) != 1 or type(codes[0]) is not int or not is_shape(shape):
                raise ValueError("no dtype, or a bad shape")
        except ValueError as error:
            cause = f"the tensor descriptor at byte {at} is bad ({error})"
            raise damaged(self._name, cause) from None
        if codes[0] not in _DTYPES:
            raise UnsupportedFormatError(
                f"{self._name} has a tensor of the unknown Paddle dtype {codes[0]}. "
                "Cast it in Paddle, and save it again."
            )
        return _DTYPES[codes[0]], shape


def _names_beside(builder: ManifestBuilder, params: CachedFile, count: int) -> list[str]:
    """The names in record order, which is their plain string order."""
    stem = posixpath.splitext(builder.source.store.split(params.file.path)[1])[0]
    for suffix, parse in ((".json", _from_json), (".pdmodel", _from_protobuf)):
        try:
            model = builder.open(builder.beside(params, stem + suffix))
        except FileNotFoundError:
            continue
        builder.allow_bytes(model.name, "the model", model.size, "max_directory_bytes")
        data = model.read(0, model.size)
        with parsing(model.name, "its Paddle program"):
            names = sorted(set(parse(model.name, data)))
        if len(names) != count:
            raise damaged(params.name, f"it has {count} tensors, but {model.name} has {len(names)}")
        return names
    raise UnsupportedFormatError(
        f"{params.name} holds {count} Paddle tensors, but not their names. "
        "Put the model's .json or .pdmodel file beside it, with the same stem."
    )


def _from_json(name: str, text: bytes) -> list[str]:
    program = json_text.parse_object(name, "it", text)["program"]
    ops = program["regions"][0]["blocks"][0]["ops"]
    return [str.__str__(op["A"][3]) for op in ops if op["#"] == "p"]


def _from_protobuf(name: str, message: bytes) -> list[str]:
    return [
        variable[1][0].decode()
        for block in protobuf.messages(protobuf.fields(message), 1)
        for variable in protobuf.messages(block, 3)
        if variable[3] == [1] and protobuf.messages(variable, 2)[0][1] == [_DENSE_TENSOR]
    ]

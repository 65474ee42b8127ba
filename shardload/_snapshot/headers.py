"""Which files hold weights, and the stand-in for one: its header, and no byte of any tensor.

A stand-in ends where the tensors would begin. One with holes would read as zeros.
"""

import io
import re
import zipfile
from contextlib import suppress

from zlib_ng import zlib_ng

from shardload._base.config import MIB
from shardload._base.errors import IncompleteLoadError, UnsupportedFormatError
from shardload._formats import diagnose, listing
from shardload._formats.cached_file import PROBE_BYTES, CachedFile
from shardload._formats.hugging_face import header_crcs, safetensors
from shardload._formats.manifest_builder import ManifestBuilder, ParseOptions
from shardload._formats.torch import torch_legacy, torch_zip
from shardload._read.restarts import Restarts, doubting
from shardload._storage.source import Source
from shardload._types.manifest import File, Record

_OTHER_SUFFIXES = (".gguf", ".h5", ".msgpack", ".onnx", ".onnx_data", ".onnx.data", ".ot")
_SUFFIXES = (*listing.SUFFIXES, ".distcp", *_OTHER_SUFFIXES)
_LARGEST_SMALL_FILE = 64 * MIB
# A model's own weights, however small: in the top folder, or shards in any.
_MAIN = re.compile(
    r"((pytorch_|diffusion_pytorch_|tf_|flax_|rust_)?model|consolidated)(\.[^/.]+){1,2}"
    r"|.*[0-9]-of-[0-9]+\.[^/]+"
)
# sentence-transformers reads the modules that follow the model, however large: "2_Dense".
_MODULE = re.compile(r"(.*/)?[1-9][0-9]?_[A-Z]\w*/[^/]+")


def holds_tensors(name: str) -> bool:
    return name.endswith(_SUFFIXES)


def is_weights_file(name: str, size: int) -> bool:
    """Other files of tensors, such as a model's voices, are read by their hosts themselves."""
    is_large = size > _LARGEST_SMALL_FILE and not _MODULE.fullmatch(name)
    return holds_tensors(name) and (is_large or bool(_MAIN.fullmatch(name)))


def stand_in_for(source: Source, file: File, *, checksum: bool) -> bytes:
    """No checksum covers a header alone, so it is read until it is the same twice."""
    restarts, readings = Restarts(source.config.retries), list[bytes]()

    def attempt() -> list[bytes]:
        reading = ParseOptions(weights_only=False, checksum=checksum)
        cached = CachedFile(source, file, 0, b"", bool(readings or restarts.retries))
        with doubting(source):
            return [_header(ManifestBuilder(source, reading), cached)]

    while len(readings) <= source.config.retries + 1:
        [header] = restarts.repeat(attempt)
        if header in readings or source.store.is_local or not checksum:
            return header
        readings.append(header)
    raise IncompleteLoadError(
        f"{file.name}: its header was not the same twice in {len(readings)} reads. Check the "
        "network, or raise Config.retries."
    )


def records_with_crcs(builder: ManifestBuilder, cached: CachedFile) -> list[Record]:
    """They tile a safetensors file that has CRCs of its own. Any other file has none."""
    if not cached.name.endswith(".safetensors"):
        return []
    if not header_crcs.is_announced(cached.read(0, min(cached.size, 64))):
        return []
    own = ManifestBuilder(builder.source, builder.reading)
    safetensors.read(own, cached)
    if not all(record.has_crc for record in own.records):
        return []
    header = cached.read(0, 8 + len(safetensors.header_of(own, cached)))
    first = Record(cached.index, "the header", 0, len(header), zlib_ng.crc32(header))
    return [first, *(record._replace(swap_width=1) for record in own.records if record.nbytes)]


def _header(builder: ManifestBuilder, cached: CachedFile) -> bytes:
    if cached.name.endswith(".safetensors"):
        if not safetensors.matches(head := cached.read(0, min(cached.size, 512))):
            raise diagnose.what_it_is(cached.name, head)
        with suppress(UnsupportedFormatError):  # a dtype that torch lacks
            safetensors.read(builder, cached)
        return cached.read(0, 8 + len(safetensors.header_of(builder, cached)))
    head = cached.read(0, min(cached.size, PROBE_BYTES))
    if torch_zip.matches(head) and (described := torch_zip.description_of(builder, cached)):
        with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            for name, contents in described.items():
                archive.writestr(zipfile.ZipInfo(name.decode(errors="replace")), contents)
        return data.getvalue()
    if torch_legacy.matches(head):
        return cached.read(0, torch_legacy.data_start(builder, cached))
    return f"No weights are here. This stands in for {cached.name}\n".encode()

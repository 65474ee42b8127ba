"""The CRCs that a safetensors header keeps in its metadata. docs/formats.md has the stored format.

Tools copy a file's metadata into a new file of other tensors. They do not copy its padding, so the
CRCs count only in a header that begins and is padded as it was written.
"""

import json
import re
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from shardload._base.errors import damaged_or_changed
from shardload._types.file_layout import Gap

PAGE = 4096
_CRCS, _SAVE = "shardload.crc32.v1", "shardload.save"
_START = b'{"__metadata__":{"%s":"' % _CRCS.encode()
_LEAST_PADDING = b" " * 8  # the library pads with 7 at most
_STEP = len("01234567,")


class HeaderCrcs(NamedTuple):
    tensors: dict[str, int]
    save: str | None  # the same in all shards of one save


def spell(crc: int) -> bytes:
    return b"%08x" % crc


def header(described: dict[str, Any], save: str | None) -> Gap:
    """All that comes before the data, with room for the CRC of each tensor."""
    metadata = {_CRCS: "", "format": "pt", **({_SAVE: save} if save else {})}
    text = json.dumps({"__metadata__": metadata, **described}, separators=(",", ":")).encode()
    blanks = (b"," + spell(0)) * len(described)
    text += _LEAST_PADDING
    text += b" " * (-(8 + len(text) + len(spell(0)) + len(blanks)) % PAGE)
    at = text.index(b'""') + 1
    text = text[:at] + spell(zlib_ng.crc32(text)) + blanks + text[at:]
    places = [(8 + at + _STEP * (n + 1), n) for n in range(len(described))]
    return Gap(0, len(text).to_bytes(8, "little") + text, places)


def is_announced(head: bytes) -> bool:
    """Going by the first 64 bytes of a file."""
    return head.startswith(_START, 8) and (8 + int.from_bytes(head[:8], "little")) % PAGE == 0


def read(name: str, text: bytes, metadata: Any, keys: list[str]) -> HeaderCrcs | None:
    """`keys` are in the header's order. None if it has no CRCs, or has those of another file."""
    value = metadata.get(_CRCS) if type(metadata) is dict else None
    is_as_written = text.startswith(_START) and text.endswith(_LEAST_PADDING)
    if type(value) is not str or (8 + len(text)) % PAGE or not is_as_written:
        return None
    words = value.split(",")
    if len(words) == len(keys) + 1 and all(map(re.compile("[0-9a-f]{8}").fullmatch, words)):
        own, *crcs = (int(word, 16) for word in words)
        if own == zlib_ng.crc32(text.replace(value.encode(), b"", 1)):
            return HeaderCrcs(dict(zip(keys, crcs, strict=True)), metadata.get(_SAVE))
    raise damaged_or_changed(name, "its header fails its CRC check")

"""S3's additional checksums: of the full object, or composite, with one for each part."""

import base64
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shardload._base.checksums import digest
from shardload._base.errors import ShardloadError, SourceChangedError
from shardload._storage.store import NoChecksum, changed
from shardload._types.checksum import ObjectPart, StoredChecksum
from shardload._types.manifest import File

# By S3's name. Those that can be joined come first.
_ALGORITHMS = {
    "CRC64NVME": "CRC-64/NVME",
    "CRC32C": "CRC-32C",
    "CRC32": "CRC-32",
    "SHA256": "SHA-256",
    "SHA1": "SHA-1",
    "SHA512": "SHA-512",
}
_NOT_CHECKED = ("MD5", "XXHASH64", "XXHASH3", "XXHASH128")
_MOST_PARTS = 10_000  # S3's own limit
_PARALLEL_REQUESTS = 32

# Makes one S3 call on the object: (the method, its other parameters) to the parsed answer.
Call = Callable[..., Mapping[str, Any]]
_Parts = list[tuple[int, str | None]]  # each one's size and checksum


def guard_listing(events: Any) -> None:
    """Some look-alikes ignore `?attributes`, and send the object. Have them send one byte of it."""
    events.register("before-send.s3.GetObjectAttributes", _ask_for_a_byte, f"{__name__}.ask")
    events.register("before-parse.s3.GetObjectAttributes", _refuse_a_range, f"{__name__}.refuse")


def _ask_for_a_byte(request: Any, **_: Any) -> None:
    request.headers["Range"] = "bytes=0-0"


def _refuse_a_range(response_dict: Mapping[str, Any], **_: Any) -> None:
    if response_dict["status_code"] == 206:
        raise ShardloadError("the store does not list an object's parts")


def from_headers(file: File, headers: Mapping[str, str], call: Call) -> StoredChecksum:
    """`headers`, in lower case, answered a request for all of `file` in checksum mode."""
    known = (*_ALGORITHMS, *_NOT_CHECKED)
    kind = next((k for k in known if f"x-amz-checksum-{k.lower()}" in headers), None)
    if kind is None:
        raise NoChecksum("it was uploaded without one", is_lasting=True)
    if kind in _NOT_CHECKED:
        reason = f"S3 keeps its {kind}, and only a CRC or a SHA can be checked"
        raise NoChecksum(reason, is_lasting=True)
    algorithm = _ALGORITHMS[kind]
    encoded, _, count = headers[f"x-amz-checksum-{kind.lower()}"].partition("-")
    stored = _decoded(algorithm, encoded)
    if not count and headers.get("x-amz-checksum-type") != "COMPOSITE":
        return StoredChecksum.whole("S3", algorithm, file.size, stored)
    count = count or file.version.strip('"').partition("-")[2]
    if not count.isdecimal() or not 0 < int(count) <= _MOST_PARTS:
        raise NoChecksum("the store does not say in how many parts it was uploaded")
    field = f"Checksum{kind}"
    for describe in (_listed_parts, _parts_one_by_one):
        try:
            parts = tuple(_laid_out(algorithm, describe(file, field, int(count), call)))
        except SourceChangedError:
            raise
        except (PermissionError, ShardloadError, NoChecksum):
            continue  # the listing takes a right of its own, and some look-alikes lack it
        joined = digest(algorithm, b"".join(part.digest for part in parts))
        if parts and parts[-1].stop == file.size and joined == stored:
            return StoredChecksum("S3", algorithm, parts)
    raise NoChecksum(f"S3's {algorithm} is of its parts, which the store would not describe")


def _listed_parts(file: File, field: str, count: int, call: Call) -> _Parts:
    parts: _Parts = []
    while len(parts) < count:
        answer = call(
            "get_object_attributes",
            ObjectAttributes=["ETag", "ObjectParts"],
            MaxParts=1000,
            PartNumberMarker=len(parts),
        )
        _require_pinned(file, answer)
        if not (page := answer.get("ObjectParts", {}).get("Parts")):
            break
        parts += ((part.get("Size", 0), part.get(field)) for part in page)
    return parts


def _parts_one_by_one(file: File, field: str, count: int, call: Call) -> _Parts:
    def describe(number: int) -> tuple[int, str | None]:
        answer = call("head_object", PartNumber=number, ChecksumMode="ENABLED")
        _require_pinned(file, answer)
        return answer.get("ContentLength", 0), answer.get(field)

    pool = ThreadPoolExecutor(_PARALLEL_REQUESTS, thread_name_prefix="shardload")
    try:
        return list(pool.map(describe, range(1, count + 1)))
    finally:
        pool.shutdown(cancel_futures=True)


def _require_pinned(file: File, answer: Mapping[str, Any]) -> None:
    if answer.get("ETag", file.version).strip('"') != file.version.strip('"'):
        raise changed(file)


def _laid_out(algorithm: str, parts: _Parts) -> Iterator[ObjectPart]:
    at = 0
    for size, encoded in parts:
        yield ObjectPart(at, at + size, _decoded(algorithm, encoded or ""))
        at += size


def _decoded(algorithm: str, encoded: str) -> bytes:
    try:
        value = base64.b64decode(encoded, validate=True)
    except ValueError:
        value = b""
    if len(value) != len(digest(algorithm, b"")):
        raise NoChecksum(f"the store's {algorithm} is malformed")
    return value

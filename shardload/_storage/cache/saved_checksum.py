"""What a store said of an object's checksum, as a file beside its ranges: a seal, then JSON."""

import contextlib
import json
import os
from pathlib import Path

from shardload._storage.cache.range_file import create, open_own, seal
from shardload._types.checksum import ObjectPart, StoredChecksum

NAME = "checksum"
# The checksum, or why there is none.
Answer = StoredChecksum | str


def encoded(path: Path, answer: Answer) -> bytes:
    if isinstance(answer, str):
        text = json.dumps(answer)
    else:
        parts = [(start, stop, digest.hex()) for start, stop, digest in answer.parts]
        text = json.dumps([answer.holder, answer.algorithm, parts])
    return seal(path, text.encode()) + text.encode()


def write(path: Path, data: bytes, owner: str) -> None:
    draft = path.with_name(f"tmp-{owner}-{NAME}")
    with contextlib.suppress(OSError):
        try:
            with os.fdopen(create(draft), "wb") as file:
                file.write(data)
            draft.rename(path)
        finally:
            draft.unlink(missing_ok=True)


def read(path: Path) -> Answer | None:
    try:
        with os.fdopen(open_own(path)[0], "rb") as file:
            saved, text = file.read(len(seal(path, b""))), file.read()
    except OSError:
        return None
    if not text or saved != seal(path, text):
        return None
    if isinstance(found := json.loads(text), str):
        return found
    holder, algorithm, parts = found
    parts = tuple(ObjectPart(start, stop, bytes.fromhex(digest)) for start, stop, digest in parts)
    return StoredChecksum(holder, algorithm, parts)

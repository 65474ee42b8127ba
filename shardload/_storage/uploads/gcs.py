"""Google Cloud Storage: each part is a hidden object, and the commit composes them.

Its multipart uploads take no condition, so they could not keep from replacing another's file.
"""

import json
import logging
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any
from urllib.parse import quote, urlencode

from fsspec.asyn import sync
from yarl import URL

from shardload._base.checksums import CRCS
from shardload._base.config import GIB, MIB, Config
from shardload._base.errors import ShardloadError
from shardload._storage.backends.filesystem import FilesystemStore
from shardload._storage.backends.gcs import TokenStore
from shardload._storage.http.refusal import Refusal
from shardload._storage.http.transport import Transport
from shardload._storage.location import Location
from shardload._storage.source import Source
from shardload._storage.store import Transient
from shardload._storage.uploads.bucket import (
    MARK,
    BucketUploader,
    damaged_on_the_way,
    upload_is_gone,
    wrong_as_a_whole,
)
from shardload._storage.uploads.sequential import FilesystemUploader
from shardload._storage.uploads.uploader import Uploader, already_exists, hidden
from shardload._types.manifest import File
from shardload._types.upload import PartReceipt, Upload

log = logging.getLogger("shardload")

Answer = dict[str, Any] | Refusal

_MOST_SOURCES = 32
_BINARY = "application/octet-stream"


def connect(location: Location, config: Config) -> Uploader:
    source = Source(location, config)
    uploader = GcsUploader(source)
    if uploader.is_zonal(location.path):  # only gcsfs's gRPC client writes there
        source.store = uploader.store.sdk
        return FilesystemUploader(source)
    return uploader


class GcsUploader(BucketUploader):
    most_bytes = 5 * 1024 * GIB
    crc = CRCS["CRC-32C"]

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        store = source.store
        assert isinstance(store, TokenStore | FilesystemStore)
        if not isinstance(store, TokenStore):
            store = TokenStore(store, Transport(), source.config.timeout_s)
        self.store = store
        self._fs = self.store.sdk.fs

    def is_zonal(self, path: str) -> bool:
        url = f"{self._fs.base}b/{quote(_split(path)[0])}/storageLayout"
        layout = self._call(path, "GET", url, range(400, 502))
        return not isinstance(layout, Refusal) and layout.get("locationType") == "zone"

    def begin(self, path: str, upload: Upload) -> str:
        self.require_key(path)
        if not upload.overwrite and self.exists(path):
            raise already_exists(self.name(path))
        return "begun"

    def write(
        self, path: str, upload: Upload, index: int, views: Sequence[memoryview], crc: int
    ) -> str:
        bucket, key = _split(_piece(path, upload, 0, index))
        url = self._fs.base.removesuffix("storage/v1/") + f"upload/storage/v1/b/{quote(bucket)}/o"
        boundary, described = f"part-{upload.id}", {"name": key, "crc32c": self.encoded(crc)}
        head = (
            f"--{boundary}\r\nContent-Type: application/json\r\n\r\n{json.dumps(described)}\r\n"
            f"--{boundary}\r\nContent-Type: {_BINARY}\r\n\r\n"
        )
        body = [memoryview(head.encode()), *views, memoryview(f"\r\n--{boundary}--".encode())]
        kind = f"multipart/related; boundary={boundary}"

        def send() -> None:
            self.count_sent(views)
            answer = self._try(path, "POST", url, {"uploadType": "multipart"}, body, kind)
            if isinstance(answer, Refusal):
                raise damaged_on_the_way() if _is_mismatch(answer) else self._failure(path, answer)
            if answer.get("crc32c") != described["crc32c"]:
                raise damaged_on_the_way()

        self.attempt(path, send)
        return ""

    def commit(self, path: str, upload: Upload, receipts: Sequence[PartReceipt], crc: int) -> None:
        def join(sources: list[str], target: str) -> None:
            self.attempt(path, partial(self._compose, path, upload, sources, target, {}, {}))

        levels = _levels(path, upload)
        for below, above in pairwise(levels):
            groups = [below[at : at + _MOST_SOURCES] for at in range(0, len(below), _MOST_SOURCES)]
            self.each(lambda pair: join(*pair), zip(groups, above, strict=True))
        described = {"crc32c": self.encoded(crc), "metadata": {MARK: upload.id}}
        condition = self._condition(path, upload)
        self.settle(
            path,
            upload,
            partial(self._compose, path, upload, levels[-1], path, described, condition),
        )
        try:
            self.abort(path, upload)
        except Exception as error:
            log.warning("%s is saved, but its parts are left over: %s", self.name(path), error)

    def _condition(self, path: str, upload: Upload) -> dict[str, Any]:
        """A commit must work only once, or a retry could put back an index that has no shards."""
        try:
            old = self._describe(path) if upload.overwrite else {}
        except PermissionError:
            return {}
        return {"ifGenerationMatch": old.get("generation", 0)}

    def _compose(
        self,
        path: str,
        upload: Upload,
        sources: list[str],
        target: str,
        described: Mapping[str, Any],
        query: Mapping[str, Any],
    ) -> None:
        request = {
            "sourceObjects": [{"name": _split(source)[1]} for source in sources],
            "destination": {"contentType": _BINARY, **described},
        }
        body = [memoryview(json.dumps(request).encode())]
        answer = self._try(path, "POST", f"{self._url(target)}/compose", query, body)
        if not isinstance(answer, Refusal):
            return
        if answer.status == 412 and upload.overwrite:
            raise ShardloadError(
                f"{self.name(path)} does not hold this save: another saver replaced it at the same "
                "moment. Look at what it holds now, and save again if you need to."
            )
        if answer.status == 412:
            raise already_exists(self.name(path))
        if answer.status == 404:
            self.require_free(path, upload)
            raise upload_is_gone(self.name(path))
        if _is_mismatch(answer):
            raise wrong_as_a_whole(self.name(path))
        raise self._failure(path, answer)

    def abort(self, path: str, upload: Upload) -> None:
        if upload.store_id:
            pieces = [piece for level in _levels(path, upload) for piece in level]
            self.each(self.remove, pieces, threads=64)

    def _describe(self, path: str, expected: Sequence[int] = (404,)) -> dict[str, Any]:
        answer = self._call(path, "GET", self._url(path), expected)
        return {} if isinstance(answer, Refusal) else answer

    def exists(self, path: str) -> bool:
        # Without the right to list, a missing object is a 403. The commit's condition still holds.
        return bool(_split(path)[1] and self._describe(path, (403, 404)))

    def wrote(self, path: str, upload: Upload) -> bool:
        return self._describe(path).get("metadata", {}).get(MARK) == upload.id

    def remove(self, path: str) -> None:
        self.require_key(path)
        self._call(path, "DELETE", self._url(path), (404,))

    def move(self, file: File, new_path: str) -> None:
        """An object that is composed of one other is its copy, made at once."""
        source = {"name": _split(file.path)[1], "generation": file.version}
        request = {"sourceObjects": [source], "destination": {"contentType": _BINARY}}
        body, url = [memoryview(json.dumps(request).encode())], f"{self._url(new_path)}/compose"

        def copy() -> None:
            answer = self._try(new_path, "POST", url, {"ifGenerationMatch": 0}, body)
            if isinstance(answer, Refusal):
                raise self._failure(new_path, answer)

        self.attempt(new_path, copy)
        self._call(
            file.path, "DELETE", self._url(file.path), (404,), ifGenerationMatch=file.version
        )

    def _url(self, path: str) -> str:
        bucket, key = _split(path)
        return f"{self._fs.base}b/{quote(bucket)}/o/{quote(key, safe='')}"

    def _call(
        self, path: str, method: str, url: str, expected: Sequence[int], **query: Any
    ) -> Answer:
        """With retries. Returns the answer, or a refusal whose status is `expected`."""

        def call() -> Answer:
            answer = self._try(path, method, url, query)
            if isinstance(answer, Refusal) and (answer.is_passing or answer.status not in expected):
                raise self._failure(path, answer)
            return answer

        return self.attempt(path, call)

    def _try(
        self,
        path: str,
        method: str,
        url: str,
        query: Mapping[str, Any],
        body: Sequence[memoryview] = (),
        kind: str = "application/json",
    ) -> Answer:
        if payer := self._fs.requester_pays:
            query = {**query, "userProject": payer if isinstance(payer, str) else self._fs.project}
        url = f"{url}?{urlencode(query)}" if query else url

        def send(transport: Transport) -> Answer:
            headers = {"Content-Type": kind}
            with self.store.sdk.translating(path):
                self._fs.credentials.apply(headers)
            self.source.count(requests=1)
            if self.store is self.source.store:
                reply = transport.request(method, url, headers, self.timeout_s, body)
                try:
                    status, told, text = reply.status, reply.headers.items(), reply.text(MIB)
                finally:
                    reply.close()
            else:
                status, told, text = self._send_through_gcsfs(method, url, headers, body)
            if status >= 300:
                return Refusal.of(status, told, text)
            try:
                return {} if status == 204 else json.loads(text)
            except ValueError:
                raise Transient("the reply is cut or garbled") from None

        return self.store.ask(path, send)

    def _send_through_gcsfs(
        self, method: str, url: str, headers: Mapping[str, str], body: Sequence[memoryview]
    ) -> tuple[int, Any, str]:
        """Its session has the user's settings. Its own calls would retry, and hide the status."""
        data = b"".join(body)

        async def send() -> tuple[int, Any, str]:
            session, exact = await self._fs._set_session(), URL(url, encoded=True)
            async with session.request(method, exact, headers=headers, data=data) as reply:
                return reply.status, reply.headers.items(), await reply.text(errors="replace")

        try:
            return sync(self._fs.loop, send, timeout=self.timeout_s * max(1, len(data) / MIB))
        except Exception as error:
            raise Transient(self.store.sdk.scrub(f"{type(error).__name__}: {error}")) from None

    def _failure(self, path: str, refusal: Refusal) -> Exception:
        return self.failure(path, refusal, self.store.explanation(refusal))


def _split(path: str) -> tuple[str, str]:
    bucket, _, key = path.partition("/")
    return bucket, key


def _piece(path: str, upload: Upload, level: int, index: int) -> str:
    return hidden(path, f"{upload.id}-{level}-{index}")


def _levels(path: str, upload: Upload) -> list[list[str]]:
    """The parts, then the objects that join 32 of them each, and so on until 32 are left."""
    counts = [upload.parts.count]
    while counts[-1] > _MOST_SOURCES:
        counts.append(-(-counts[-1] // _MOST_SOURCES))
    return [[_piece(path, upload, level, n) for n in range(c)] for level, c in enumerate(counts)]


def _is_mismatch(refusal: Refusal) -> bool:
    return refusal.status == 400 and "crc32c" in refusal.text.lower()

"""Range requests over HTTP, each checked against the pinned version.

The version is compared on each reply, not sent as If-Match: that works on every store, and
needs no right beyond reading the object.
"""

import base64
import math
import posixpath
import re
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit

from shardload._base.errors import ShardloadError, UnsupportedFormatError
from shardload._base.text import printable
from shardload._storage.http.connection import DEFAULT_PORTS
from shardload._storage.http.refusal import Refusal
from shardload._storage.http.transport import Reply, Transport, endpoint_of
from shardload._storage.secrets import selectors, shown_uri, unsigned
from shardload._storage.store import Body, Store, Transient, changed
from shardload._types.checksum import StoredChecksum
from shardload._types.manifest import File

_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")
_GOOGLE_CRC = re.compile(r"crc32c=([A-Za-z0-9+/]{6}==)")
_MOST_REDIRECTS = 10
# The first byte takes a store longer than the rest, most of all for an object that is cold.
_LEAST_ANSWER_S = 2.0
_URL_SYNTAX = "%/:=&?~+!$,;'@()*[]#"

Span = tuple[int, int]


class Request(NamedTuple):
    url: str
    headers: Mapping[str, str]


@dataclass
class _Route:
    """How one object is asked for. All its readers share it."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    request: Request = field(default_factory=lambda: Request("", {}))
    renewals: int = -1  # the store's count when `request` was made
    good_until: float = 0.0
    redirected: Request | None = None


class WebStore(Store):
    """Plain `http://` and `https://`. Subclasses say how a path becomes a request."""

    # How long one result of `request` serves.
    request_lifetime_s = math.inf

    def __init__(self, transport: Transport, headers: Mapping[str, str] | None = None) -> None:
        self._transport, self._headers = transport, dict(headers or {})
        self._routes: dict[tuple[str, bool], _Route] = {}
        self._renewals = 0
        self._checksums: dict[File, StoredChecksum] = {}
        self._final_urls: dict[File, str] = {}
        self._lock = threading.Lock()

    @property
    def is_encrypted(self) -> bool:
        return self._transport.is_encrypted

    def request(self, path: str, *, ranged: bool) -> Request:
        return Request(quote(path, safe=_URL_SYNTAX), self._headers)

    def version(self, reply: Reply) -> str:
        headers = reply.headers
        return headers["x-goog-generation"] or headers["ETag"] or headers["Last-Modified"] or ""

    def relocate(self, refusal: Refusal) -> bool:
        """If the refusal says that the bucket is elsewhere, send later requests there."""
        return False

    def is_stale(self, refusal: Refusal) -> bool:
        """Whether a newly made request might be accepted."""
        return False

    def renew(self) -> None:
        """Called on a refusal that `is_stale`, once, before new requests are made."""

    def failure(self, path: str, refusal: Refusal) -> Exception:
        return refusal.error(self.name(path))

    def note_checksum(self, file: File, reply: Reply, *, ranged: bool) -> None:
        """Keep what the reply that pinned `file` says of its checksum."""
        # GCS sends that of the whole object with any range, through a public or signed URL too.
        if found := google_checksum(file, ",".join(reply.headers.get_all("x-goog-hash", []))):
            self._checksums[file] = found

    def checksum(self, file: File) -> StoredChecksum:
        return self._checksums.get(file) or super().checksum(file)

    def name(self, path: str) -> str:
        return shown_uri(path)

    def address(self, path: str) -> str | None:
        return unsigned(path)

    def selectors(self, file: File, patience_s: float) -> list[str]:
        if file not in self._final_urls and self.stat(file.path, 1, patience_s)[0] != file:
            raise changed(file)  # since another rank pinned it
        return selectors(file.path, self._final_urls.get(file, file.path), self._headers)

    def join(self, folder: str, name: str) -> str:
        url = urlsplit(folder)
        return url._replace(path=posixpath.join(url.path or "/", quote(name))).geturl()

    def split(self, path: str) -> tuple[str, str]:
        url = urlsplit(path)
        folder, name = posixpath.split(url.path)
        return url._replace(path=folder).geturl(), unquote(name)

    def stat(self, path: str, head_bytes: int, patience_s: float) -> tuple[File, bytes]:
        # A GET, not a HEAD: it brings the first bytes too, and a signed URL allows nothing else.
        return self._stat(path, (0, head_bytes), head_bytes, patience_s)

    def _stat(
        self, path: str, span: Span | None, head_bytes: int, patience_s: float
    ) -> tuple[File, bytes]:
        name = self.name(path)
        reply = self._get(path, span, patience_s)
        try:
            if reply.status == 416:
                return File(path, name, 0, ""), b""
            file = File(path, name, self._size(name, reply, span), self.version(reply))
            head = bytearray(min(file.size, head_bytes))
            if head:
                reply.fill(memoryview(head), patience_s)
            redirected = self._routes[path, span is not None].redirected
            self._final_urls[file] = redirected.url if redirected else path
            self.note_checksum(file, reply, ranged=span is not None)
            return file, bytes(head)
        finally:
            reply.close()

    def open(self, file: File, start: int, stop: int, patience_s: float) -> Body:
        try:
            reply = self._get(file.path, (start, stop), patience_s)
        except FileNotFoundError:
            raise changed(file, "deleted") from None
        try:
            if reply.status == 416 or self.version(reply) != file.version:
                raise changed(file)
            if self._size(file.name, reply, (start, stop)) != file.size:
                raise changed(file)
        except BaseException:
            reply.close()
            raise
        reply.position = start
        return reply

    def _size(self, name: str, reply: Reply, span: Span | None) -> int:
        """The object's size, once the reply is known to hold the range that was asked for."""
        headers, (start, stop) = reply.headers, span or (0, math.inf)
        encoding = headers["x-goog-stored-content-encoding"] or headers["Content-Encoding"]
        if encoding in ("gzip", "br", "deflate", "zstd", "compress"):
            raise UnsupportedFormatError(
                f"{name} is served with Content-Encoding: {encoding}, so it cannot be read by "
                "ranges. Upload it again without that encoding."
            )
        if reply.status == 206:
            sent = _CONTENT_RANGE.fullmatch(headers["Content-Range"] or "")
            if not sent or int(sent[1]) != start or int(sent[2]) >= stop:
                raise Transient("the server sent another range than the one asked for")
            return int(sent[3])
        length = headers["Content-Length"] or ""
        if start == 0 and length.isdecimal() and int(length) <= stop:
            return int(length)
        if headers.get_content_type() == "text/html":
            raise UnsupportedFormatError(
                f"{name} is an HTML page, not a checkpoint. Use the file's direct download link."
            )
        raise ignores_range(name)

    def _get(self, path: str, span: Span | None, patience_s: float) -> Reply:
        with self._lock:
            route = self._routes.setdefault((path, span is not None), _Route())
        first, renewals = self._first_request(path, route, span)
        request = remembered = route.redirected or first
        may_resolve = may_catch_up = True
        for _ in range(_MOST_REDIRECTS):
            answer = self._send(request, span, patience_s)
            if not isinstance(answer, Refusal):
                if request is not first and request is not remembered:
                    route.redirected = request
                return answer
            if request is first and self._relocated(answer, renewals, may_catch_up):
                first, renewals = self._first_request(path, route, span)
                request, remembered, may_catch_up = first, first, False
            elif answer.location:
                request = _follow(request, answer.location)
            elif request is remembered and request is not first and not answer.is_passing:
                # A redirect's signature expires, and may be bound to the range that earned it.
                fresh = self._resolve(route, remembered, may_resolve, patience_s)
                request, remembered, may_resolve = fresh or first, fresh or first, False
            else:
                raise self._renew_or_fail(path, answer, renewals)
        raise ShardloadError(f"{self.name(path)} redirects in a loop. Check the URL.")

    def _send(self, request: Request, span: Span | None, patience_s: float) -> Reply | Refusal:
        headers = dict(request.headers)
        if span:
            headers["Range"] = f"bytes={span[0]}-{span[1] - 1}"
        reply = self._transport.get(request.url, headers, max(patience_s, _LEAST_ANSWER_S))
        if reply.status in (200, 206, 416):
            return reply
        try:
            return Refusal.of(reply.status, reply.headers.items(), reply.text())
        finally:
            reply.close()

    def _first_request(self, path: str, route: _Route, span: Span | None) -> tuple[Request, int]:
        with route.lock:
            with self._lock:  # waits for a renewal that is under way
                renewals = self._renewals
            if route.renewals != renewals or time.monotonic() > route.good_until:
                route.request = self.request(path, ranged=span is not None)
                route.renewals = renewals
                route.good_until = time.monotonic() + self.request_lifetime_s
            return route.request, renewals

    def _resolve(
        self, route: _Route, refused: Request, may_ask: bool, patience_s: float
    ) -> Request | None:
        """A redirect that serves every range, because it was asked for with none."""
        with route.lock:
            if route.redirected is refused:  # else another reader has seen to it
                route.redirected = None
                if may_ask:
                    answer = self._send(route.request, None, patience_s)
                    if not isinstance(answer, Refusal):
                        answer.close()
                    elif answer.location:
                        route.redirected = _follow(route.request, answer.location)
            return route.redirected if may_ask else None

    def _relocated(self, refusal: Refusal, renewals: int, may_catch_up: bool) -> bool:
        """Whether the request is worth making anew at once, at no cost in retries."""
        with self._lock:
            if renewals != self._renewals:  # another reader has just moved or renewed
                return may_catch_up and not refusal.is_passing
            moved = self.relocate(refusal)
            self._renewals += moved
            return moved

    def _renew_or_fail(self, path: str, refusal: Refusal, renewals: int) -> Exception:
        with self._lock:
            if not self.is_stale(refusal):
                return self.failure(path, refusal)
            if renewals == self._renewals:
                self._renewals += 1
                self.renew()
        return Transient(refusal.cause, PermissionError)

    def warm_up(self, connections: int) -> None:
        self._transport.warm_up(connections)

    def interrupt(self) -> None:
        self._transport.interrupt()

    def close(self) -> None:
        self._transport.close()


def _follow(request: Request, location: str) -> Request:
    try:
        url = urljoin(request.url, quote(location, safe=_URL_SYNTAX, encoding="latin-1"))
        old, new = urlsplit(request.url), urlsplit(url)
        if new.scheme in DEFAULT_PORTS:
            endpoint_of(new)
    except ValueError:
        raise Transient("the server redirects to a malformed URL") from None
    if new.scheme not in ("https", old.scheme):
        raise ShardloadError(
            f"{shown_uri(request.url)} redirects to {printable(new.scheme)}://, which is not "
            "followed. Use the direct link if you trust it."
        )
    # Credentials go only to the host that they were given for.
    return Request(url, request.headers if new[:2] == old[:2] else {})


def google_checksum(file: File, hashes: str) -> StoredChecksum | None:
    """`hashes` is spelled as in `x-goog-hash`."""
    if not (found := _GOOGLE_CRC.search(hashes)):
        return None
    return StoredChecksum.whole("GCS", "CRC-32C", file.size, base64.b64decode(found[1]))


def ignores_range(name: str) -> ShardloadError:
    return ShardloadError(
        f"{name}: the server ignores Range requests and sends the whole file. "
        "Use a server that supports them, or download the file and load it from disk."
    )

"""Range requests over HTTP, each checked against the pinned version.

The version is compared on each reply, not sent as If-Match: that works on every store, and
needs no right beyond reading the object.
"""

import posixpath
import re
import threading
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import quote, unquote, urljoin, urlsplit

from shardload._base.errors import ShardloadError, UnsupportedFormatError
from shardload._base.text import printable
from shardload._storage.secrets import shown_uri
from shardload._storage.store import Body, Store, Transient, changed, denied, not_found
from shardload._storage.transport import Reply, Transport
from shardload._types.manifest import File

_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")
_ERROR_CODE = re.compile(r"<Code>(\w{1,60})</Code>")
_REDIRECTS = {301, 302, 303, 307, 308}
_MOST_REDIRECTS = 10
_RETRIED_STATUSES = {408, 429, 500, 502, 503, 504, 507, 509, *range(520, 525)}
_RETRIED_CODES = {"RequestTimeout", "SlowDown", "Throttling", "RequestLimitExceeded"}
# The first byte takes a store longer than the rest, most of all for an object that is cold.
_LEAST_ANSWER_S = 2.0
_URL_SYNTAX = "%/:=&?~+!$,;'@()*[]#"


class Request(NamedTuple):
    url: str
    headers: Mapping[str, str]


class Refusal(NamedTuple):
    status: int
    code: str
    text: str  # may quote credentials: match it, never show it
    headers: Mapping[str, str]


class WebStore(Store):
    """Plain `http://` and `https://`. Subclasses say how a path becomes a request."""

    def __init__(self, transport: Transport, headers: Mapping[str, str] | None = None) -> None:
        self._transport, self._headers = transport, dict(headers or {})
        self._requests: dict[str, Request] = {}
        self._redirected: dict[str, Request] = {}
        self._lock = threading.Lock()

    def request(self, path: str) -> Request:
        return Request(quote(path, safe=_URL_SYNTAX), self._headers)

    def renew(self, refusal: Refusal) -> None:
        """Called on a refusal that `is_stale`, once, before new requests are made."""

    def is_stale(self, refusal: Refusal) -> bool:
        """Whether a newly made request might be accepted."""
        return False

    def name(self, path: str) -> str:
        return shown_uri(path)

    def join(self, folder: str, name: str) -> str:
        url = urlsplit(folder)
        return url._replace(path=posixpath.join(url.path or "/", quote(name))).geturl()

    def split(self, path: str) -> tuple[str, str]:
        url = urlsplit(path)
        folder, name = posixpath.split(url.path)
        return url._replace(path=folder).geturl(), unquote(name)

    def stat(self, path: str, head_bytes: int, patience_s: float) -> tuple[File, bytes]:
        # A GET, not a HEAD: it brings the first bytes too, and a signed URL allows nothing else.
        name = self.name(path)
        reply = self._get(path, 0, head_bytes, patience_s)
        try:
            if reply.status == 416:
                return File(path, name, 0, ""), b""
            size = self._size(name, reply, 0, head_bytes)
            head = bytearray(min(size, head_bytes))
            if head:
                reply.fill(memoryview(head), patience_s)
            return File(path, name, size, _version(reply)), bytes(head)
        finally:
            reply.close()

    def open(self, file: File, start: int, stop: int, patience_s: float) -> Body:
        try:
            reply = self._get(file.path, start, stop, patience_s)
        except FileNotFoundError:
            raise changed(file, "deleted") from None
        try:
            if reply.status == 416 or _version(reply) != file.version:
                raise changed(file)
            if self._size(file.name, reply, start, stop) != file.size:
                raise changed(file)
        except BaseException:
            reply.close()
            raise
        reply.position = start
        return reply

    def _size(self, name: str, reply: Reply, start: int, stop: int) -> int:
        """The object's size, once the reply is known to hold the range that was asked for."""
        headers = reply.headers
        encoding = headers["x-goog-stored-content-encoding"] or headers["Content-Encoding"]
        if encoding in ("gzip", "br", "deflate", "zstd", "compress"):
            raise UnsupportedFormatError(
                f"{name} is served with Content-Encoding: {encoding}, so it cannot be read by "
                "ranges. Upload it again without that encoding."
            )
        if reply.status == 206:
            span = _CONTENT_RANGE.fullmatch(headers["Content-Range"] or "")
            if not span or int(span[1]) != start or int(span[2]) >= stop:
                raise Transient("the server sent another range than the one asked for")
            return int(span[3])
        length = headers["Content-Length"] or ""
        if start == 0 and length.isdecimal() and int(length) <= stop:
            return int(length)
        if headers.get_content_type() == "text/html":
            raise UnsupportedFormatError(
                f"{name} is an HTML page, not a checkpoint. Use the file's direct download link."
            )
        raise ignores_range(name)

    def _get(self, path: str, start: int, stop: int, patience_s: float) -> Reply:
        with self._lock:
            if path not in self._requests:
                self._requests[path] = self.request(path)
            first = self._requests[path]
            remembered = self._redirected.get(path)
        request = remembered or first
        for _ in range(_MOST_REDIRECTS):
            headers = {**request.headers, "Range": f"bytes={start}-{stop - 1}"}
            reply = self._transport.get(request.url, headers, max(patience_s, _LEAST_ANSWER_S))
            if reply.status in (200, 206, 416):
                if request is not first:
                    self._redirected[path] = request
                return reply
            text = reply.text()
            reply.close()
            code = _ERROR_CODE.search(text)
            lowered = {key.lower(): value for key, value in reply.headers.items()}
            refusal = Refusal(reply.status, code[1] if code else "", text, lowered)
            if refusal.status in _REDIRECTS and "location" in lowered:
                request = _follow(request, lowered["location"])
            elif request is remembered and refusal.status not in _RETRIED_STATUSES:
                self._redirected.pop(path, None)  # a redirect's signature expires
                request = first
            else:
                raise self._failure(path, first, refusal)
        raise ShardloadError(f"{self.name(path)} redirects in a loop. Check the URL.")

    def _failure(self, path: str, request: Request, refusal: Refusal) -> Exception:
        name, cause = self.name(path), f"HTTP {refusal.status} {refusal.code}".strip()
        with self._lock:
            if self._requests.get(path) is not request and refusal.status < 500:
                return Transient(cause, PermissionError)  # another thread has just renewed it
            if self.is_stale(refusal):
                self._requests.clear()
                self.renew(refusal)
                return Transient(cause, PermissionError)
        if refusal.status in _RETRIED_STATUSES or refusal.code in _RETRIED_CODES:
            return Transient(cause)
        if refusal.status in (404, 410):
            return not_found(name)
        if refusal.status in (401, 403):
            return denied(name, cause)
        return ShardloadError(f"{name}: the store answered {cause}. Check the URI and the options.")

    def interrupt(self) -> None:
        self._transport.interrupt()

    def close(self) -> None:
        self._transport.close()


def _follow(request: Request, location: str) -> Request:
    url = urljoin(request.url, quote(location, safe=_URL_SYNTAX, encoding="latin-1"))
    old, new = urlsplit(request.url), urlsplit(url)
    if new.scheme not in ("https", old.scheme):
        raise ShardloadError(
            f"{shown_uri(request.url)} redirects to {printable(new.scheme)}://, which is not "
            "followed. Use the direct link if you trust it."
        )
    # Credentials go only to the host that they were given for.
    return Request(url, request.headers if new[:2] == old[:2] else {})


def _version(reply: Reply) -> str:
    headers = reply.headers
    return headers["x-goog-generation"] or headers["ETag"] or headers["Last-Modified"] or ""


def ignores_range(name: str) -> ShardloadError:
    return ShardloadError(
        f"{name}: the server ignores Range requests and sends the whole file. "
        "Use a server that supports them, or download the file and load it from disk."
    )

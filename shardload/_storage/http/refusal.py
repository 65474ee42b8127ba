"""An HTTP answer that holds no data, and what it means."""

import email.utils
import re
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from shardload._base.errors import ShardloadError
from shardload._storage.store import Transient, denied, not_found

_ERROR_CODE = re.compile(r"<Code>(\w{1,60})</Code>")
# As in `RateLimit: "resolvers";r=0;t=55`: no requests remain for 55 seconds.
_RATE_LIMIT = re.compile(r"\br=0\s*;\s*t=(\d{1,9})")
_REDIRECTS = {301, 302, 303, 307, 308}
_RETRIED_STATUSES = {408, 429, 500, 502, 503, 504, 507, 509, *range(520, 525)}
_RETRIED_CODES = {"RequestTimeout", "SlowDown", "Throttling", "RequestLimitExceeded"}


class Refusal(NamedTuple):
    status: int
    code: str
    text: str  # may quote credentials: scrub whatever is shown of it
    headers: Mapping[str, str]  # by names in lower case

    @classmethod
    def of(cls, status: int, headers: Iterable[tuple[str, str]], text: str) -> "Refusal":
        code = _ERROR_CODE.search(text)
        return cls(status, code[1] if code else "", text, {k.lower(): v for k, v in headers})

    @property
    def cause(self) -> str:
        return f"HTTP {self.status} {self.code}".strip()

    @property
    def location(self) -> str | None:
        return self.headers.get("location") if self.status in _REDIRECTS else None

    @property
    def is_passing(self) -> bool:
        return self.status in _RETRIED_STATUSES or self.code in _RETRIED_CODES

    def error(self, name: str, explanation: str = "") -> Exception:
        """`explanation` is the store's own, already scrubbed."""
        cause = f"{self.cause}: {explanation.rstrip('.')}" if explanation else self.cause
        if self.is_passing:
            return Transient(cause, wait_s=asked_wait_s(self.headers))
        if self.status in (404, 410):
            return not_found(name)
        if self.status in (401, 403):
            return denied(name, cause)
        return ShardloadError(f"{name}: the store answered {cause}. Check the URI and the options.")


def asked_wait_s(headers: Mapping[str, str]) -> float:
    """How long the server wants to be left alone."""
    asked = headers.get("retry-after", "").strip()
    if asked.isdecimal():
        return float(asked)
    if date := email.utils.parsedate_tz(asked):
        return max(0.0, email.utils.mktime_tz(date) - time.time())
    limit = _RATE_LIMIT.search(headers.get("ratelimit", ""))
    return float(limit[1]) if limit else 0.0

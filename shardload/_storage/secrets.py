"""Keeps credentials out of anything that is shown."""

import re
from collections.abc import Iterator, Mapping

from shardload._base.text import printable

_USERINFO = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*", re.IGNORECASE)
_HARMLESS_OPTIONS = {"endpoint_url", "region_name", "project", "verify", "signature_version"}


def shown_uri(uri: str) -> str:
    """`uri` without its password or signature."""
    if not uri.startswith("hf://"):  # there, @ starts a revision
        uri = _USERINFO.sub("", uri)
    return printable(_QUERY.sub(r"\1", uri))


def scrub(text: str, uri: str, options: Mapping[str, object]) -> str:
    """Another library's message, without any option's value or any URL's secrets."""
    hidden = [*_values(options), uri.partition("?")[2], *_USERINFO.findall(uri)]
    for secret in sorted(hidden, key=len, reverse=True):
        if len(secret) >= 4:
            text = text.replace(secret, "***")
    return shown_uri(" ".join(text.split()))[:500]


def _values(option: object) -> Iterator[str]:
    if isinstance(option, Mapping):
        for key, value in option.items():
            if key not in _HARMLESS_OPTIONS:
                yield from _values(value)
    elif isinstance(option, list | tuple):
        for value in option:
            yield from _values(value)
    elif isinstance(option, str):
        yield option
        yield option.rpartition(" ")[2]  # the token of "Bearer <token>"

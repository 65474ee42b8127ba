"""Keeps credentials out of anything that is shown."""

import re
from collections.abc import Iterator, Mapping

from shardload._base.text import printable

_USERINFO = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*", re.IGNORECASE)
_HARMLESS_OPTIONS = {"endpoint_url", "region_name", "project", "verify", "signature_version"}
_SIGNATURE = re.compile(r"(^|&)(sig|(x-amz-|x-goog-)?signature)=", re.IGNORECASE)
# What S3, GCS, CloudFront, Azure and GitHub put beside a signature.
_SIGNING = re.compile(
    r"x-amz-.*|x-goog-.*|response-.*|signature|expires|awsaccesskeyid|googleaccessid|key-pair-id"
    r"|policy|jwt|sig|s[eiprstv]|sip|spr|srt|ss|sk(oid|tid|[estv])",
    re.IGNORECASE,
)


def unsigned(url: str) -> str:
    """`url` without its password or signature. The rest of a query may say which object it is."""
    base, _, query = _USERINFO.sub("", url).partition("?")
    if _SIGNATURE.search(query):
        kept = (pair for pair in query.split("&") if not _SIGNING.fullmatch(pair.split("=")[0]))
        query = "&".join(kept)
    return f"{base}?{query}" if query else base


def selectors(url: str, final_url: str, sent: Mapping[str, object]) -> list[str]:
    """What a web server may choose an object by: who asks, and where it redirects them to."""
    redirect = {unsigned(final_url)} - {unsigned(url)}
    return [*_USERINFO.findall(url), *redirect, *map(repr, sorted(sent.items()))]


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

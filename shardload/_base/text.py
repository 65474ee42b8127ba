"""Text for people: sizes, and names that came out of a checkpoint."""

import difflib
import heapq
import re
from collections.abc import Collection, Iterable
from itertools import islice

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot drive a terminal or forge a log line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def quoted(name: object) -> str:
    text = str(name)
    return f"'{printable(text[:200])}{'...' * (len(text) > 200)}'"


def listed(names: Collection[object], most: int = 8) -> str:
    shown = ", ".join(map(quoted, islice(names, most)))
    return shown + (f" and {len(names) - most} more" if len(names) > most else "")


def nearest(name: str, known: Iterable[str], count: int = 3) -> list[str]:
    # difflib is too slow for 100,000 names, so shortlist by shared dotted parts first.
    parts = set(name.split("."))
    shortlist = heapq.nlargest(500, known, key=lambda k: len(parts.intersection(k.split("."))))
    return difflib.get_close_matches(name[:200], [k[:200] for k in shortlist], count, cutoff=0.0)


def format_size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if nbytes < 1024 or unit == "TiB":
            break
        nbytes /= 1024
    return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"


def parse_size(text: str) -> int:
    """Bytes in "4096", "16MiB" (powers of 1024) or "16 MB" (powers of 1000)."""
    match = _SIZE.fullmatch(" ".join(text.split()))
    if not match:
        raise ValueError(f"{quoted(text)} is not a size; write it like 4096, 16MiB or 16 MB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)

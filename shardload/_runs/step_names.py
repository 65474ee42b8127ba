"""The names that trainers give their steps."""

import re

_OWN = re.compile(r"step-(0|[1-9][0-9]{0,17})(\.pt|/)")


def own_name(number: int) -> str:
    return f"step-{number}.pt"


def own_number(name: str) -> int | None:
    """Of "step-N.pt" or "step-N/", as a listing gives them."""
    return int(match[1]) if (match := _OWN.fullmatch(name)) else None

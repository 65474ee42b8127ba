"""Which entry of one checkpoint `diff` compares with which of the other."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from shardload._base.errors import MismatchError
from shardload._base.text import listed, nearest, quoted
from shardload._planning.name_filter import NameFilter
from shardload._planning.selection import Selection

# The sides that the prefixes may be meant for. On both, they only shorten what is reported.
_CHOICES = ((True, True), (True, False), (False, True))


class SavedNames(NamedTuple):
    """One checkpoint's names."""

    uri: str
    tensors: Collection[str]
    extras: Collection[str]


class Chosen(NamedTuple):
    """One checkpoint's saved names, by the names under which they are compared."""

    tensors: dict[str, str]
    extras: dict[str, str]
    is_renamed: bool


def choose(a: SavedNames, b: SavedNames, selection: Selection) -> list[Chosen]:
    """An export's names have lost the prefix already, and may begin with it all the same.

    So it is applied to both checkpoints or to one, whichever matches the most tensors.
    """
    rule, sides = _Rule(selection, (a, b)), (a, b)

    def matches(choice: tuple[bool, bool]) -> int:
        ours, theirs = rule.pairs(a.tensors, b.tensors, choice)
        return len(dict(ours).keys() & dict(theirs).keys())

    has_prefix = bool(selection.strip_prefix or selection.add_prefix)
    choice = max(_CHOICES, key=matches) if has_prefix else _CHOICES[0]
    tensors = rule.pairs(a.tensors, b.tensors, choice)
    extras = rule.pairs(a.extras, b.extras, choice)
    return [
        Chosen(_unique(side.uri, own), _unique(side.uri, others), has_prefix and is_renamed)
        for side, own, others, is_renamed in zip(sides, tensors, extras, choice, strict=True)
    ]


class _Rule:
    def __init__(self, selection: Selection, sides: Sequence[SavedNames]) -> None:
        self._strip, self._add = selection.strip_prefix, selection.add_prefix
        self._has_include = selection.include is not None
        self._is_included = _filter("include", selection.include or (), sides)
        self._is_excluded = _filter("exclude", selection.exclude, sides)

    def pairs(
        self, a: Collection[str], b: Collection[str], choice: tuple[bool, bool]
    ) -> list[list[tuple[str, str]]]:
        """For each side, (compared name, saved name) of what passes the filters."""
        return [
            [(self._renamed(name), name) for name in own if self._passes([name])]
            if is_renamed
            else [(name, name) for name in self._following(other, own)]
            for own, other, is_renamed in ((a, b, choice[0]), (b, a, choice[1]))
        ]

    def _renamed(self, name: str) -> str:
        return self._add + name.removeprefix(self._strip)

    def _passes(self, aliases: Sequence[str]) -> bool:
        is_included = not self._has_include or any(map(self._is_included, aliases))
        return is_included and not all(map(self._is_excluded, aliases))

    def _following(self, renamed: Collection[str], names: Iterable[str]) -> Iterable[str]:
        """The filters speak of the renamed side's saved names, so these go by their origins."""
        origins: dict[str, list[str]] = {}
        for name in renamed:
            origins.setdefault(self._renamed(name), []).append(name)
        for name in names:
            if name in origins:
                if any(self._passes([origin]) for origin in origins[name]):
                    yield name
            elif self._passes([self._strip + name.removeprefix(self._add), name]):
                yield name


def _filter(role: str, globs: Iterable[str], sides: Sequence[SavedNames]) -> Callable[[str], bool]:
    name_filter = NameFilter(globs)
    names = [name for side in sides for name in (*side.tensors, *side.extras)]
    for name in names if name_filter.unused() else ():
        name_filter.matches(name)
    for glob in name_filter.unused():
        raise MismatchError(
            f"{role}={quoted(glob)} matches nothing in {sides[0].uri} or {sides[1].uri}. Filters "
            f"apply to the saved names; the nearest are {listed(nearest(glob, set(names)))}."
        )
    return name_filter.matches


def _unique(uri: str, pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    found: dict[str, str] = {}
    for name, saved in pairs:
        if found.setdefault(name, saved) != saved:
            raise MismatchError(
                f"{uri}: after strip_prefix and add_prefix, {quoted(found[name])} and "
                f"{quoted(saved)} collide as {quoted(name)}. Leave one out with exclude=."
            )
    return found

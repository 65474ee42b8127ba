"""Matches names against many globs, in time that grows with their sum and not their product."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

_LITERAL_HEAD = re.compile(r"[^*?[]*")


class NameFilter:
    """A glob matches a name, or a container that the name is in. So does the literal text."""

    def __init__(self, globs: Iterable[str]) -> None:
        self._globs = dict.fromkeys(globs)
        self._used: set[str] = set()
        self._longest = max(map(len, self._globs), default=0)
        self._containers: dict[str, bool] = {}
        # Only names that start with a pattern's literal head are tried against it.
        self._patterns: dict[str, list[str]] = defaultdict(list)
        self._compiled: dict[str, re.Pattern[str]] = {}
        for glob in self._globs:
            if "*" in glob or "?" in glob or "[" in glob:
                head = _LITERAL_HEAD.findall(glob)[0]
                if glob != f"{head}*" or not head.endswith("."):  # else it names a container
                    self._patterns[head].append(glob)
        self._head_lengths = sorted(set(map(len, self._patterns)))

    def matches(self, name: str) -> bool:
        container = name[: name.rfind(".", 0, self._longest + 1) + 1]
        if (found := self._containers.get(container)) is None:
            named = self._globs.keys() & _ways_to_name(container)
            self._used |= named
            found = self._containers[container] = bool(named)
        if name in self._globs:
            self._used.add(name)
            found = True
        for length in self._head_lengths:
            for glob in self._patterns.get(name[:length], ()):
                if not (found and glob in self._used) and self._regex(glob).match(name):
                    self._used.add(glob)
                    found = True
        return found

    def unused(self) -> list[str]:
        """The globs that have matched no name so far."""
        return [glob for glob in self._globs if glob not in self._used]

    def _regex(self, glob: str) -> re.Pattern[str]:
        if glob not in self._compiled:
            forms = glob, glob.removesuffix(".") + ".*"
            self._compiled[glob] = re.compile("|".join(map(fnmatch.translate, forms)))
        return self._compiled[glob]


def _ways_to_name(container: str) -> Iterator[str]:
    """For "a.b.": "a", "a.", "a.*", "a.b", "a.b." and "a.b.*"."""
    at = -1
    while (at := container.find(".", at + 1)) >= 0:
        yield from (container[:at], container[: at + 1], container[: at + 1] + "*")

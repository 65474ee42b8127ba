"""How far a rank's bytes were checked, with what, and why not further. Those of ranks unite."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from shardload._base.text import listed
from shardload._types.checksum import ObjectCheck, uncovered


@dataclass
class Findings:
    statuses: set[str] = field(default_factory=set)
    checked_with: set[str] = field(default_factory=set)
    # Each an object's name, its status, and the checksum that it has or why it has none.
    unverified: set[tuple[str, str, str]] = field(default_factory=set)

    @classmethod
    def union(cls, all_findings: Iterable["Findings"]) -> "Findings":
        united = cls()
        for findings in all_findings:
            united.statuses |= findings.statuses
            united.checked_with |= findings.checked_with
            united.unverified |= findings.unverified
        return united

    def add_verified(self, checksum: str) -> None:
        self.statuses.add("verified")
        self.checked_with.add(checksum)

    def add_partial(self, name: str, checksum: str) -> None:
        self.statuses.add("partial")
        self.unverified.add((name, "partial", checksum))

    def add_unavailable(self, name: str, check: ObjectCheck | str) -> None:
        if isinstance(check, ObjectCheck):
            check = f"{check.stored} takes a pass in order, as verify and checksum='required' make"
        self.statuses.add("unavailable")
        self.unverified.add((name, "unavailable", check))

    @property
    def reasons(self) -> list[str]:
        names = defaultdict(list)
        for name, status, detail in sorted(self.unverified):
            names[status, detail].append(name)
        return [
            uncovered(found, detail)
            if status == "unavailable"
            else f"In {listed(found, 3)}, {detail} also covers bytes that the load skips. "
            "checksum='required' reads those too."
            for (status, detail), found in names.items()
        ]

"""How far a rank's bytes were checked, with what, and why not further. Those of ranks unite."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from shardload._base.text import listed
from shardload._types.checksum import ObjectCheck, uncovered


class _Gap(NamedTuple):
    """Any status but "verified" is one of these, so none goes without its reason."""

    status: str
    reason: str  # with a file: the checksum that it has, or why it has none; else a sentence
    file: str = ""


@dataclass
class Findings:
    is_any_verified: bool = False
    checked_with: set[str] = field(default_factory=set)
    gaps: set[_Gap] = field(default_factory=set)

    @classmethod
    def off(cls) -> "Findings":
        return cls(gaps={_Gap("off", "Checksums were off. Pass checksum=True to check them.")})

    @classmethod
    def union(cls, all_findings: Iterable["Findings"]) -> "Findings":
        united = cls()
        for findings in all_findings:
            united.is_any_verified |= findings.is_any_verified
            united.checked_with |= findings.checked_with
            united.gaps |= findings.gaps
        return united

    def add_verified(self, checksum: str) -> None:
        self.is_any_verified = True
        self.checked_with.add(checksum)

    def add_partial(self, name: str, checksum: str) -> None:
        self.gaps.add(_Gap("partial", checksum, name))

    def add_unavailable(self, name: str, check: ObjectCheck | str) -> None:
        if isinstance(check, ObjectCheck):
            check = f"{check.stored} takes a pass in order, as verify and checksum='required' make"
        self.gaps.add(_Gap("unavailable", check, name))

    def add_cached(self, status: str) -> None:
        if status == "verified":
            self.is_any_verified = True
        else:
            reason = (
                f"Some tensors came from the cache, and their own load's checksum was {status}."
            )
            self.gaps.add(_Gap(status, reason))

    @property
    def status(self) -> str:
        """One word for many records, which claims no more than was checked."""
        statuses = {gap.status for gap in self.gaps} | {*["verified"] * self.is_any_verified}
        if "off" in statuses:
            return "off"
        return "partial" if len(statuses) > 1 else next(iter(statuses), "unavailable")

    @property
    def reasons(self) -> list[str]:
        if not (self.gaps or self.is_any_verified):
            return ["No tensor data was read, so there was none to check."]
        files = defaultdict(list)
        for status, reason, file in sorted(self.gaps, key=lambda gap: (gap.file, gap)):
            files[status, reason].append(file)
        return [_sentence(*gap, names) for gap, names in files.items()]


def _sentence(status: str, reason: str, files: list[str]) -> str:
    if not any(files):
        return reason
    if status == "unavailable":
        return uncovered(files, reason)
    return (
        f"In {listed(files, 3)}, {reason} also covers bytes that the load skips. "
        "checksum='required' reads those too."
    )

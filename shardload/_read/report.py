"""What a load read, who read it, and how far it was checked."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from shardload._base.text import format_size
from shardload._types.work import ReadTrace
from shardload._verify.findings import Findings

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class RankReport:
    """One rank's work. The four `_s` times overlap; those of reader threads are summed."""

    rank: int
    node: str
    device: str
    bytes_read: int
    requests: int
    retries: int
    seconds: float
    read_s: float
    check_s: float
    place_s: float
    exchange_s: float
    bytes_from_cache: int = 0
    bytes_written: int = 0


@dataclass(frozen=True)
class Report:
    """`checksum` is "verified", "partial", "unavailable" or "off".

    `checked_with` names the checksums that matched, and whose they are.
    `unchecked` says, in sentences, what was not checked. Only "verified" can go without one.
    `bytes_from_cache` is the part of `bytes_read` that the disk cache gave, and not the store.
    Of a save, `checksum` is "written", and `bytes_written` is what the ranks sent to the store.
    """

    uri: str
    checksum: str
    bytes_read: int
    requests: int
    retries: int
    seconds: float
    ranks: tuple[RankReport, ...] = field(repr=False)
    _traces: tuple[list[ReadTrace], ...] = field(repr=False, compare=False)
    unchecked: tuple[str, ...] = field(default=(), repr=False)
    checked_with: tuple[str, ...] = field(default=(), repr=False)
    _findings: Findings = field(default_factory=Findings, repr=False, compare=False)

    @property
    def bytes_from_cache(self) -> int:
        return sum(rank.bytes_from_cache for rank in self.ranks)

    @property
    def bytes_written(self) -> int:
        return sum(rank.bytes_written for rank in self.ranks)

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON values."""
        totals = ("uri", "checksum", "bytes_read", "requests", "retries", "seconds")
        return {
            "format_version": _FORMAT_VERSION,
            **{name: getattr(self, name) for name in totals},
            "bytes_from_cache": self.bytes_from_cache,
            "bytes_written": self.bytes_written,
            "checked_with": list(self.checked_with),
            "unchecked": list(self.unchecked),
            "ranks": [asdict(rank) for rank in self.ranks],
        }

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the reads as a Chrome trace, which Perfetto and chrome://tracing open.

        Args:
            path: The file to write. Of a load by many ranks it holds at most 65,536 reads, the
                slowest of each rank.
        """
        zero = min((read.began for reads in self._traces for read in reads), default=0.0)
        events: list[dict[str, Any]] = []
        for rank, reads in zip(self.ranks, self._traces, strict=True):
            label = {"name": f"rank {rank.rank} ({rank.node}, {rank.device})"}
            events.append({"ph": "M", "name": "process_name", "pid": rank.rank, "args": label})
            lanes: dict[int, int] = {}
            events += (
                {
                    "ph": "X",
                    "name": f"read {format_size(read.nbytes)}",
                    "pid": rank.rank,
                    "tid": lanes.setdefault(read.thread, len(lanes)),
                    "ts": (read.began - zero) * 1e6,
                    "dur": read.seconds * 1e6,
                    "args": {"bytes": read.nbytes, "read_s": read.read_s, "check_s": read.check_s},
                }
                for read in reads
            )
        Path(path).write_text(json.dumps({"traceEvents": events}), encoding="utf-8")

    def __str__(self) -> str:
        moved = "written" if self.checksum == "written" else "read"
        rows = [("rank", "node", "device", moved, "requests", "retries", "seconds", "MB/s")]
        rows += (
            (
                *(str(r.rank), r.node, r.device, format_size(_moved(r))),
                *(str(r.requests), str(r.retries), f"{r.seconds:.2f}", _rate(r)),
            )
            for r in self.ranks
        )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        headline = (
            f"{self.uri}: {format_size(_moved(self))} in {self.seconds:.2f} s "
            f"({_rate(self)} MB/s), {self.requests} requests, {self.retries} retries, "
            f"checksum {self.checksum}"
        )
        headline += f" ({', '.join(self.checked_with)})" if self.checked_with else ""
        if self.bytes_from_cache:
            headline += f", {format_size(self.bytes_from_cache)} from the disk cache"
        table = ("  ".join(map(str.rjust, row, widths)) for row in rows)
        slowest = _slowest(max(self.ranks, key=lambda r: r.seconds))
        return "\n".join([headline, *table, slowest, *(f"unchecked: {s}" for s in self.unchecked)])


def _moved(work: Report | RankReport) -> int:
    return work.bytes_read + work.bytes_written


def _rate(work: Report | RankReport) -> str:
    return f"{_moved(work) / max(work.seconds, 1e-9) / 1e6:.0f}"


def _slowest(rank: RankReport) -> str:
    spent = {
        "reading": rank.read_s,
        "checking": rank.check_s,
        "placing": rank.place_s,
        "exchanging": rank.exchange_s,
    }
    total = sum(spent.values())
    shares = ", ".join(
        f"{seconds / total:.0%} {what}" for what, seconds in spent.items() if seconds
    )
    return f"slowest: rank {rank.rank}, {rank.seconds:.2f} s" + (f" ({shares})" if total else "")


def total_of(passes: Sequence[RankReport]) -> RankReport:
    """One rank's work over several loads. It has the rank, node and device of the last."""
    counts = (f.name for f in fields(RankReport) if f.name not in ("rank", "node", "device"))
    sums: dict[str, Any] = {name: sum(getattr(done, name) for done in passes) for name in counts}
    return replace(passes[-1], **sums)


def make_report(
    uri: str,
    findings: Findings,
    ranks: Sequence[RankReport],
    traces: Sequence[list[ReadTrace]],
    *,
    seconds: float,
    notes: Sequence[str],
) -> Report:
    """`notes` say what no checksum covers although the records have them."""
    return Report(
        uri,
        findings.status,
        sum(rank.bytes_read for rank in ranks),
        sum(rank.requests for rank in ranks),
        sum(rank.retries for rank in ranks),
        seconds,
        tuple(ranks),
        tuple(traces),
        tuple(dict.fromkeys((*notes, *findings.reasons))),
        tuple(sorted(findings.checked_with)),
        findings,
    )


def joined(first: Report, last: Report) -> Report:
    """One report, under the name of `last`, for two reads that the same call made in turn."""
    reasons = {*first._findings.reasons, *last._findings.reasons}
    report = make_report(
        last.uri,
        Findings.union([first._findings, last._findings]),
        [total_of(passes) for passes in zip(first.ranks, last.ranks, strict=True)],
        [[*a, *b] for a, b in zip(first._traces, last._traces, strict=True)],
        seconds=first.seconds + last.seconds,
        notes=[note for note in (*last.unchecked, *first.unchecked) if note not in reasons],
    )
    return replace(report, retries=first.retries + last.retries)

"""Joins the CRCs that parts have of their records, and writes them into the gaps."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from zlib_ng import zlib_ng

from shardload._storage.source import Interrupted
from shardload._types.file_layout import Gap
from shardload._write.plan import Part, Plan

PartCrcs = dict[int, int]  # by record, the CRC of its bytes within the part


class Crcs:
    """A part's owner posts them before it writes the part. `ask` gets those of another rank."""

    def __init__(self, plan: Plan, ask: Callable[[int, list[int]], list[PartCrcs]]) -> None:
        self._plan, self._ask = plan, ask
        self._posted: dict[int, PartCrcs] = {}
        self._changed, self._is_closed = threading.Condition(), False

    def post(self, part: int, crcs: PartCrcs) -> bool:
        """Whether they are the same as any that were posted before."""
        with self._changed:
            self._changed.notify_all()
            return self._posted.setdefault(part, crcs) == crcs

    def wait_for(self, parts: Sequence[int]) -> list[PartCrcs]:
        with self._changed:
            for part in parts:
                while part not in self._posted:
                    if self._is_closed:
                        raise Interrupted
                    self._changed.wait()
            return [self._posted[part] for part in parts]

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def needed_by(self, part: Part) -> set[int]:
        """The parts whose CRCs go into the gaps of this one."""
        gaps = self._plan.gaps_in(part)
        records = {record for gap in gaps for _, record in self._slots(part, gap)}
        return {under for record in records for under in self._under(part.file, record)}

    def filled_gaps(self, part: Part) -> Iterator[tuple[int, memoryview]]:
        """Those of a part, each with its offset. It waits for the CRCs."""
        by_owner, known = defaultdict(list), dict[int, PartCrcs]()
        for needed in sorted(self.needed_by(part)):
            by_owner[self._plan.owners[needed]].append(needed)
        for owner, parts in by_owner.items():
            known.update(zip(parts, self._ask(owner, parts), strict=True))
        for gap in self._plan.gaps_in(part):
            start = max(gap.start, part.start)
            data = memoryview(gap.data)[start - gap.start : part.stop - gap.start]
            if slots := self._slots(part, gap):
                data = memoryview(bytearray(data))
            for at, record in slots:
                text = self._plan.files[part.file].spell_crc(self._joined(part, record, known))
                low, high = max(at, start), min(at + len(text), part.stop)
                data[low - start : high - start] = text[low - at : high - at]
            yield start, data

    def _slots(self, part: Part, gap: Gap) -> list[tuple[int, int]]:
        """Those that reach into the part, by offset in the file."""
        width = len(self._plan.files[part.file].spell_crc(0))
        slots = ((gap.start + at, record) for at, record in gap.crcs)
        return [(at, record) for at, record in slots if part.start - width < at < part.stop]

    def _under(self, file: int, record: int) -> range:
        _, start, nbytes = self._plan.files[file].records[record]
        return self._plan.parts_under(file, start, start + nbytes)

    def _joined(self, part: Part, record: int, known: dict[int, PartCrcs]) -> int:
        _, start, nbytes = self._plan.files[part.file].records[record]
        crc = 0
        for under in self._under(part.file, record):
            *_, low, high = self._plan.parts[under]
            length = min(high, start + nbytes) - max(low, start)
            crc = zlib_ng.crc32_combine(crc, known[under][record], length)
        return crc

"""The errors of validation, each with the file, the record and the tensors that it hits."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from shardload._base.errors import (
    CorruptCheckpointError,
    IncompleteLoadError,
    damaged,
    damaged_or_changed,
)
from shardload._base.text import listed, quoted
from shardload._types.geometry import SpanIndex
from shardload._types.manifest import Manifest
from shardload._types.restart import Restart
from shardload._types.tree import pieces_of
from shardload._types.work import Chunk
from shardload._verify.checks import ObjectParts
from shardload._verify.scanning import Scan

_ADVICE = "Nothing of it was handed over. Load it again, and report this if it recurs."
_UNSTEADY_ADVICE = "Check the network and this machine's memory, or raise Config.retries."

FileSpan = tuple[int, int, int]


class Diagnosis:
    def __init__(self, manifest: Manifest, parts: ObjectParts, rank: int) -> None:
        self._manifest, self._records = manifest, manifest.records
        self._parts, self._rank = parts, rank

    def damage(self, problems: Mapping[int, str]) -> Exception:
        """For checks, by number, that failed although their bytes read the same twice."""
        if not (of_records := {n: p for n, p in problems.items() if n < len(self._records)}):
            # The checksum itself may have arrived damaged.
            parts = [self._parts.part(number) for number in problems]
            return Restart(self._damaged_parts(sorted(problems)), parts=parts)
        error = self._damaged_records(of_records)
        # So may a saved CRC, since a zip's directory has no checksum.
        restart = Restart(error, [self._records[index] for index in of_records])
        return error if self._manifest.store.is_local and not restart.is_mispredicted else restart

    def _damaged_records(self, damage: Mapping[int, str]) -> CorruptCheckpointError:
        index, problem = min(damage.items())
        record, names = self._records[index], self._tensors_on(damage)
        cause = f"record {quoted(record.name)} {problem}"
        if len(damage) > 1:
            cause += f", and {len(damage) - 1} more records are bad"
        if all(self._records[i].crc == 0 for i in damage):
            cause += " (a CRC of 0 means that it was saved under skip_data, with no weights)"
        hit = f"; this hits {listed(names)}" if names else ""
        describe = damaged_or_changed if record.is_crc_in_metadata else damaged
        error = describe(self._manifest.files[record.file].name, cause + hit)
        error.tensors = tuple(names)
        return error

    def unsteady(self, number: int, chunks: Sequence[Chunk], reads: int) -> IncompleteLoadError:
        if number < len(self._records):
            chunk = next(chunk for chunk in chunks if chunk.record == number)
            problem = f"failed its check, and was not the same twice in {reads} reads"
            return self.incomplete(chunk, problem, _UNSTEADY_ADVICE)
        file, start, stop, _, _ = self._parts.checks[number]
        return IncompleteLoadError(
            f"{self._manifest.files[file].name}: its bytes {start}-{stop} do not match "
            f"{self._parts.stored[file]}, and were not the same twice in {reads} reads. "
            f"{_UNSTEADY_ADVICE}"
        )

    def incomplete(self, chunk: Chunk, problem: str, advice: str = _ADVICE) -> IncompleteLoadError:
        uri, where = self._place_of(chunk.record)
        return IncompleteLoadError(
            f"{uri}: the chunk at bytes {chunk.start}-{chunk.stop} of {where}, on rank "
            f"{self._rank}, {problem}. {advice}"
        )

    def untiled(self, index: int, nbytes: int) -> IncompleteLoadError:
        uri, where = self._place_of(index)
        return IncompleteLoadError(
            f"{uri}: of {where}, a part is missing or overlaps another rank's: the ranks read "
            f"{nbytes} bytes of its {self._records[index].nbytes}. {_ADVICE}"
        )

    def _damaged_parts(self, bad: Sequence[int]) -> CorruptCheckpointError:
        stored = self._parts.stored[file := self._parts.checks[bad[0]].file]
        part = self._parts.part(bad[0])
        where = f"its bytes {part.start}-{part.stop}" if len(stored.parts) > 1 else "its bytes"
        names = self._tensors_in([self._parts.checks[number][:3] for number in bad])
        cause = f"{where} do not match {stored}, {part.digest.hex()}"
        if len(bad) > 1:
            cause += f", and {len(bad) - 1} more parts or objects are bad"
        hit = f"; this may hit any of {listed(names)}" if names else ""
        error = damaged(self._manifest.files[file].name, cause + hit)
        error.tensors = tuple(names)
        return error

    def misread(self, is_header: Mapping[Scan, bool]) -> Exception:
        """For bytes of a sound object that were wrong when they were parsed or handed over."""
        for scan in (scan for scan, found in is_header.items() if found):
            error = IncompleteLoadError(
                f"{self._manifest.files[scan.file].name}: its header was damaged on the way, so "
                "tensors may have the wrong names, shapes or values. Discard what was loaded, and "
                "load it again."
            )
            return Restart(error, is_misread=True)
        spans = [(scan.file, scan.start, scan.stop) for scan in is_header]
        return IncompleteLoadError(
            f"{self._manifest.files[spans[0][0]].name}: bytes were damaged on the way, in one or "
            f"more of {listed(self._tensors_in(spans))}, which the stream has already handed over. "
            "The stored object is sound. Discard them, and load it again."
        )

    def unverified(self, reasons: Sequence[str]) -> IncompleteLoadError:
        return IncompleteLoadError(
            f"{self._manifest.uri}: checksum='required', but not all bytes could be matched with a "
            f"checksum. {' '.join(reasons)} Pass checksum=True to load it all the same."
        )

    def _tensors_in(self, spans: Sequence[FileSpan]) -> list[str]:
        by_file = defaultdict(list)
        for file, start, stop in spans:
            by_file[file].append(Chunk(file, start, stop))
        indexes = {file: SpanIndex(found) for file, found in by_file.items()}
        return self._tensors_on(
            {
                index
                for index, r in enumerate(self._records)
                if r.nbytes and r.file in indexes
                if indexes[r.file].overlapping(r.offset, r.offset + r.nbytes)
            }
        )

    def _place_of(self, index: int) -> tuple[str, str]:
        if not 0 <= index < len(self._records):
            return self._manifest.uri, f"an unknown record ({index})"
        record, tensors = self._records[index], listed(self._tensors_on({index}), 3)
        return self._manifest.files[record.file].name, (
            f"record {quoted(record.name)} (tensor {tensors})"
        )

    def _tensors_on(self, records: Collection[int]) -> list[str]:
        return [
            name
            for name, info in self._manifest.tensors.items()
            if any(p.view.record in records for part in info.parts for p in pieces_of(part))
        ]

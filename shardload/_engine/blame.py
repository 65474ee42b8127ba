"""The errors of validation, each with the file, the record and the tensors that it hits."""

from collections.abc import Collection, Mapping, Sequence

from shardload._base.errors import CorruptCheckpointError, IncompleteLoadError, damaged
from shardload._base.text import listed, quoted
from shardload._types.manifest import Manifest, Record
from shardload._types.tree import pieces_of
from shardload._types.work import Chunk

_ADVICE = "Nothing of it was handed over. Load it again, and report this if it recurs."


class Blame:
    def __init__(self, manifest: Manifest, records: Sequence[Record], rank: int) -> None:
        self._manifest, self._records, self._rank = manifest, records, rank

    def corruption(self, damage: Mapping[int, str]) -> CorruptCheckpointError:
        index, problem = min(damage.items())
        record, names = self._records[index], self._tensors_on(damage)
        cause = f"record {quoted(record.name)} {problem}"
        if len(damage) > 1:
            cause += f", and {len(damage) - 1} more records are bad"
        if all(self._records[i].crc == 0 for i in damage):
            cause += " (a CRC of 0 means that it was saved under skip_data, with no weights)"
        error = damaged(
            self._manifest.files[record.file].name, f"{cause}; this hits {listed(names)}"
        )
        error.tensors = tuple(names)
        return error

    def unsteady(self, chunk: Chunk, reads: int) -> IncompleteLoadError:
        problem = f"failed its check, and was not the same twice in {reads} reads"
        advice = "Check the network and this machine's memory, or raise Config.retries."
        return self.incomplete(chunk, problem, advice)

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

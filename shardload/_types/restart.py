"""The one signal to start a load again, from the reading of its manifest."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from shardload._base.errors import ShardloadError
from shardload._types.checksum import ObjectCheck, ObjectPart
from shardload._types.manifest import Manifest, Record


class Restart(Exception):
    """The manifest may be wrong. No caller sees this: it gets `error` if the load cannot go on.

    Args:
        error: What to raise then.
        records: Those that failed their checks. If a new manifest describes them alike, the fault
            is the file's.
        parts: The same, for parts of objects and their store's checksums.
        is_misread: The manifest is known to be wrong, and tensors may have been read by it.
        crcs: Of each range that was read of a description that makes no sense.
    """

    def __init__(
        self,
        error: ShardloadError,
        records: Sequence[Record] = (),
        parts: Sequence[ObjectPart] = (),
        is_misread: bool = False,
        crcs: Mapping[Any, int] | None = None,
    ) -> None:
        super().__init__(error, records, parts, is_misread, crcs)
        self.error, self.records, self.parts, self.is_misread = error, records, parts, is_misread
        self.crcs = crcs or {}

    def repeats(self, earlier: "Restart") -> bool:
        """The words alone would not show it: two flipped bits can have the same effect."""
        are_alike = all(earlier.crcs.get(span, crc) == crc for span, crc in self.crcs.items())
        return are_alike and str(self.error) == str(earlier.error)

    def is_confirmed_by(self, manifest: Manifest) -> bool:
        checks = (c for c in manifest.object_checks.values() if isinstance(c, ObjectCheck))
        described = chain(manifest.records, *(check.stored.parts for check in checks))
        failed = {*self.records, *self.parts}
        return bool(failed) and failed.issubset(described)

    @property
    def is_mispredicted(self) -> bool:
        return any(record.is_predicted for record in self.records)

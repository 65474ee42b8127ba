"""The steps that a run saved or descends from. They are the only ones that it may remove."""

import secrets

from shardload._base.errors import (
    CorruptCheckpointError,
    LimitError,
    MismatchError,
    UnsafeCheckpointError,
    UnsupportedFormatError,
)
from shardload._runs import step_names
from shardload._runs.file_versions import Version, look_up
from shardload._runs.step_file import Header, read_header
from shardload._storage.source import Source

_NOT_A_STEP = (
    *(CorruptCheckpointError, LimitError, MismatchError),
    *(UnsafeCheckpointError, UnsupportedFormatError),
)


class Lineage:
    """A number proves nothing, since another job may have used it. The id in the file does."""

    def __init__(self, restored: Header | None = None) -> None:
        self.id = secrets.token_hex(16)
        self.ancestors = {**restored.ancestors, restored.id: restored.step} if restored else {}
        self._ours: set[Version] = set()
        self._others: set[int] = set()

    def beyond(self, source: Source, numbers: list[int], keep: int) -> list[int]:
        """Those before the newest `keep` that are complete, oldest first.

        `numbers` are the folder's steps, up to the one that has just been saved.
        """
        if len(numbers) <= keep:
            return []
        ours = [n for n in numbers if n not in self._others and self.has(source, n)]
        if numbers[-1] not in ours:
            raise MismatchError(f"step {numbers[-1]} is no longer as it was saved")
        return ours[:-keep]

    def forget_removed(self, numbers: list[int]) -> None:
        """`numbers` are the steps that are left."""
        oldest = min((number for number in numbers if number not in self._others), default=0)
        self.ancestors = {job: last for job, last in self.ancestors.items() if last >= oldest}
        self._ours = {version for version in self._ours if version.step >= oldest}

    def has(self, source: Source, number: int) -> bool:
        """Whether the file of that number is complete, and is one of this run's."""
        try:
            _, version = look_up(source, number)
            if version not in self._ours and not self._wrote(source, number):
                self._others.add(number)
                return False
        except FileNotFoundError:
            return False
        self._ours.add(version)
        return True

    def _wrote(self, source: Source, number: int) -> bool:
        try:
            header = read_header(source.location.child(step_names.own_name(number)), source.config)
        except _NOT_A_STEP:
            return False
        is_inherited = number <= self.ancestors.get(header.id, -1)
        return header.step == number and (header.id == self.id or is_inherited)

"""The steps that a run saved or descends from. They are the only ones that it may remove."""

from collections.abc import Collection

from shardload._base.errors import CorruptCheckpointError, MismatchError, UnsupportedFormatError
from shardload._runs import step_names
from shardload._runs.file_versions import Version, look_up
from shardload._runs.step_file import Header, read_header
from shardload._storage.source import Source


class Lineage:
    """A number proves nothing, since another job may have used it. The id in the file does."""

    def __init__(self, restored: Header | None = None) -> None:
        self.steps: dict[str, int] = {}  # by id
        self._ids: dict[Version, str] = {}
        if restored:
            self.steps = {**restored.ancestors, restored.id: restored.step}

    @property
    def numbers(self) -> list[int]:
        return sorted(set(self.steps.values()))

    def add(self, header: Header) -> None:
        self.steps[header.id] = header.step

    def forget(self, numbers: Collection[int]) -> None:
        self.steps = {key: step for key, step in self.steps.items() if step not in numbers}
        self._ids = {key: own for key, own in self._ids.items() if key.step not in numbers}

    def beyond(self, source: Source, keep: int) -> list[int]:
        """Those before the newest `keep` that are complete, oldest first."""
        if len(numbers := self.numbers) <= keep:
            return []
        ours = [number for number in numbers if self.has(source, number)]
        if numbers[-1] not in ours:
            raise MismatchError(f"step {numbers[-1]} is no longer as it was saved")
        return ours[:-keep]

    def has(self, source: Source, number: int) -> bool:
        """Whether the file of that number is complete, and is one of this run's."""
        try:
            _, version = look_up(source, number)
            if version not in self._ids:
                self._ids[version] = _id_of(source, number)
        except FileNotFoundError:
            return False
        return self.steps.get(self._ids[version]) == number


def _id_of(source: Source, number: int) -> str:
    try:
        return read_header(source.location.child(step_names.own_name(number)), source.config).id
    except (CorruptCheckpointError, MismatchError, UnsupportedFormatError):
        return ""

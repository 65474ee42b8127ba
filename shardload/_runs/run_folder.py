"""A manager's folder: which steps it has, and which of them are this run's."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from shardload._base.config import KIB, Config
from shardload._base.errors import (
    CorruptCheckpointError,
    MismatchError,
    UnsupportedFormatError,
)
from shardload._base.text import listed
from shardload._runs import completeness, listing, step_file, step_names
from shardload._runs.listing import Step
from shardload._runs.step_file import Header
from shardload._storage.location import Location
from shardload._storage.sink import Sink
from shardload._storage.source import Source
from shardload._storage.store import version_of
from shardload._storage.uploads.uploader import name_behind
from shardload._types.manifest import File

_HEAD_BYTES = 4 * KIB  # a step's id is in them


class Version(NamedTuple):
    """It tells two files of one name apart, even in a store that keeps no versions."""

    of_store: str
    head: bytes


class RunFolder:
    """Every call acts in this process alone, and only rank 0 makes those that change the folder."""

    def __init__(self, location: Location, config: Config, keep: int | None) -> None:
        self.location, self._config, self._keep = location, config, keep
        # The steps that this run saved or descends from: their numbers, by id.
        self.ancestors: dict[str, int] = {}
        self.damaged: dict[int, Version] = {}  # as `restore` found them
        self.warnings: list[str] = []  # from the background, for the caller's thread
        self._ids: dict[tuple[int, Version], str | None] = {}
        self._complete: dict[tuple[int, Version], bool] = {}
        self._known: set[str] = set()  # the names that need no warning

    def file_of(self, number: int) -> Location:
        return self.location.child(step_names.own_name(number))

    def begin(self) -> list[int]:
        """Forget the run so far. Returns the folder's steps, newest first."""
        with Source(self.location, self._config) as source:
            names = listing.names_in(source)
            numbers = _numbers(names)
            if not numbers and (others := _other_trainers(source, names)):
                raise MismatchError(
                    f"{self.location.name} holds {listed(others, 3)}, which no CheckpointManager "
                    "wrote. Load the newest with load_into(model, shardload.latest(folder)), and "
                    "give the manager a folder of its own."
                )
        self.ancestors, self._known = {}, set(map(step_names.own_name, numbers))
        return numbers[::-1]

    def version(self, number: int) -> Version:
        with Source(self.location, self._config) as source:
            return _stat(source, number)[1]

    def complete_steps(self) -> list[int]:
        with Source(self.location, self._config) as source:
            numbers = _numbers(listing.names_in(source))
            return [number for number in numbers if self._is_complete(source, number)]

    def _is_complete(self, source: Source, number: int) -> bool:
        try:
            key = number, _stat(source, number)[1]
        except FileNotFoundError:
            return False
        if key not in self._complete:
            step = Step(number, step_names.own_name(number), False)
            try:
                self._complete[key] = completeness.why_incomplete(source, step) is None
            except UnsupportedFormatError:
                self._complete[key] = False
        return self._complete[key] and self.damaged.get(number) != key[1]

    def before_upload(self, header: Header) -> None:
        # Even if the save seems to fail, its commit may have been made.
        self.ancestors[header.id] = header.step
        if header.step in self.damaged:
            with self._opened() as (source, sink):
                self._set_aside(source, sink, header.step)

    def after_commit(self, header: Header) -> None:
        """It never raises, since the step is saved. What fails is tried again after the next."""
        with self._warning("could not be tidied"), self._opened() as (source, sink):
            names = listing.names_in(source)
            present = _numbers(names)
            self.ancestors = {key: n for key, n in self.ancestors.items() if n in present}
            self.ancestors[header.id] = header.step
            for number in [number for number in self.damaged if number < header.step]:
                with self._warning(f"still has its damaged step {number}"):
                    self._set_aside(source, sink, number)
            with self._warning("still has parts of unfinished saves"):
                self._remove_unfinished(sink, names, header.step)
            self._note_strangers(names, header.step)
            self._remove_old(source, sink, header)

    def _set_aside(self, source: Source, sink: Sink, number: int) -> None:
        try:
            file, version = _stat(source, number)
        except FileNotFoundError:
            pass
        else:
            if version == self.damaged[number]:  # or another job has saved a sound one since
                sink.move(file, f"{step_names.own_name(number)}.damaged-{secrets.token_hex(4)}")
        del self.damaged[number]

    def _remove_unfinished(self, sink: Sink, names: list[str], newest: int) -> None:
        """An upload to a name that this run has taken can never be committed."""
        taken = {step_names.own_name(number) for number in self.ancestors.values()}
        sink.each(sink.remove, [name for name in names if name_behind(name) in taken])
        sink.abort_all(step_names.own_name(newest))

    def _note_strangers(self, names: list[str], newest: int) -> None:
        self._known.update(map(step_names.own_name, self.ancestors.values()))
        steps = [n for n in map(step_names.own_name, _numbers(names)) if n not in self._known]
        if steps:
            self.warnings.append(
                f"{self.location.name}: another job has saved {listed(steps, 3)}. A restore takes "
                "the newest step of either job, so give each a folder of its own."
            )
        targets = {name: name_behind(name) or "" for name in names if name not in self._known}
        unfinished = [
            name
            for name, target in targets.items()
            if (number := step_names.own_number(target)) is not None
            if number < newest and number not in self.ancestors.values()
        ]
        if unfinished:
            self.warnings.append(
                f"{self.location.name}: a save that was killed, or another job's, has left "
                f"{listed(unfinished, 3)}. If no other job is running, remove them."
            )
        self._known.update(steps, unfinished)

    def _remove_old(self, source: Source, sink: Sink, newest: Header) -> None:
        numbers = sorted(set(self.ancestors.values()))
        if self._keep is None or len(numbers) <= self._keep:
            return
        ours = [number for number in numbers if self._is_ours(source, number)]
        if newest.step not in ours:
            raise MismatchError(f"step {newest.step} is no longer as it was saved")
        for number in ours[: -self._keep]:
            with self._warning(f"still has its old step {number}"):
                if self._is_ours(source, number):  # the others may have taken long
                    sink.remove(step_names.own_name(number))
                self.ancestors = {key: n for key, n in self.ancestors.items() if n != number}

    def _is_ours(self, source: Source, number: int) -> bool:
        """Whether the file is complete, and has the id of one of this run's steps."""
        try:
            key = number, _stat(source, number)[1]
            if key not in self._ids:
                self._ids[key] = self._id_of(number)
        except FileNotFoundError:
            return False
        return self.ancestors.get(self._ids[key] or "") == number

    def _id_of(self, number: int) -> str | None:
        try:
            return step_file.read_header(self.file_of(number), self._config).id
        except (CorruptCheckpointError, MismatchError, UnsupportedFormatError):
            return None

    @contextmanager
    def _opened(self) -> Iterator[tuple[Source, Sink]]:
        with (
            Source(self.location, self._config) as source,
            Sink(self.location, self._config) as sink,
        ):
            yield source, sink

    @contextmanager
    def _warning(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.warnings.append(f"{self.location.name} {what}: {error}")


def _numbers(names: list[str]) -> list[int]:
    return [step.number for step in listing.own_steps(names) if not step.is_folder]


def _other_trainers(source: Source, names: list[str]) -> list[str]:
    return [step.name for step in listing.own_steps(names) if step.is_folder]


def _stat(source: Source, number: int) -> tuple[File, Version]:
    path = source.store.join(source.location.path, step_names.own_name(number))
    file, head = source.stat(path, _HEAD_BYTES)
    if not file.version:
        head = bytes(source.read(file, 0, min(file.size, _HEAD_BYTES)))
    return file, Version(version_of(file), b"" if file.version else head)

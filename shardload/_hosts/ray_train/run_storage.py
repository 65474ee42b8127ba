"""A manager's steps in the folder of a Ray Train run. Every call acts in this process alone.

Each save has a folder of its own, `step-N_DATE`, whose name is never used again. Ray deletes by
name, so an old entry on its list can then never stand for a newer file.
"""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from ray.train import Checkpoint

from shardload._base.config import Config, config_of
from shardload._base.errors import (
    CorruptCheckpointError,
    MismatchError,
    ShardloadError,
    UnsupportedFormatError,
)
from shardload._base.text import listed
from shardload._hosts.ray_train import reports
from shardload._ray import internals
from shardload._runs import completeness, listing, step_file, step_names
from shardload._runs.step import Step
from shardload._storage.location import Location
from shardload._storage.sink import Sink
from shardload._storage.source import Source
from shardload._storage.uploads.uploader import TEMPORARY_SUFFIX

log = logging.getLogger("shardload")


@dataclass(frozen=True, order=True)
class StepFolder:
    number: int
    name: str
    is_reported: bool = False

    @classmethod
    def new(cls, number: int) -> "StepFolder":
        return cls(number, f"step-{number}_{datetime.now(UTC):%Y-%m-%d_%H-%M-%S.%f}")

    @property
    def file(self) -> str:
        return f"{self.name}/{step_names.own_name(self.number)}"


@dataclass(frozen=True)
class Contents:
    """Each list is newest first."""

    saved: list[StepFolder] = field(default_factory=list)  # reported, or at least committed
    unfinished: list[StepFolder] = field(default_factory=list)
    damaged: list[StepFolder] = field(default_factory=list)  # as an earlier restore found
    others: list[str] = field(default_factory=list)  # the user's reports, the plain manager's steps


class RunStorage:
    def __init__(self, storage_options: Mapping[str, Any] | None, config: Config | None) -> None:
        self.config = config_of(config)
        self._filesystem, self._path = internals.train_storage()
        self.location = Location.of(Checkpoint(self._path, self._filesystem), storage_options)

    def file_of(self, step: StepFolder) -> Location:
        return self.location.child(step.file)

    def check(self, rank: int, world_size: int) -> None:
        if self.location.scheme == "file":
            internals.require_shared_train_storage()
        elif self.location.scheme == "arrow" and rank == 0 and world_size > 1:
            log.warning(
                "Only pyarrow can reach %s, so rank 0 uploads each step alone. If it is on S3 or "
                "GCS, give RunConfig an s3fs or gcsfs filesystem, wrapped in a PyFileSystem.",
                self.location.name,
            )

    def contents(self) -> Contents:
        reported = {f"{name}/" for name in reports.registered()}
        found = Contents(others=sorted(name[:-1] for name in reported if _number(name) is None))
        with Source(self.location, self.config) as source:
            top = listing.names_in(source)
            found.others.extend(step.name for step in listing.own_steps(set(top) - reported))
            numbers = {name: _number(name) for name in (*top, *reported)}
            steps = [
                StepFolder(number, name[:-1], name in reported)
                for name, number in numbers.items()
                if number is not None
            ]
            for step in sorted(steps, reverse=True):
                names = [] if step.is_reported else _names_in(source, step)
                if step_names.DAMAGED in names:
                    found.damaged.append(step)
                elif step.is_reported or step_names.own_name(step.number) in names:
                    found.saved.append(step)
                else:
                    found.unfinished.append(step)
        return found

    def require_new(self, found: Contents) -> None:
        """A run that has no step to restore must not start again over what it once had."""
        if found.damaged:
            raise CorruptCheckpointError(
                f"{self.location.name} has no sound checkpoint, only the damaged "
                f"{listed([step.name for step in found.damaged], 3)}. Nothing was removed. Give a "
                "new RunConfig(name=) to start again."
            )
        if found.others:
            raise MismatchError(
                f"{self.location.name} has no step of a shardload.train.CheckpointManager, but it "
                f"has {listed(found.others, 3)}. To go on from such a checkpoint, give a new "
                "RunConfig(name=) and a LoadCallback with its URI."
            )

    def complete_steps(self) -> list[int]:
        saved = self.contents().saved
        with Source(self.location, self.config) as source:
            return sorted({step.number for step in saved if _is_complete(source, step)})

    def why_incomplete(self, name: str) -> str | None:
        """Of any reported checkpoint. None also if it is in a format that nobody here knows."""
        with Source(self.location, self.config) as source, suppress(UnsupportedFormatError):
            return completeness.why_incomplete(source, Step(-1, name, True, is_recorded=True))
        return None

    def begin(self, step: StepFolder) -> None:
        """S3 shows nothing of an upload until it ends. By its folder, a killed one is found."""
        if self.location.scheme == "s3":
            with suppress(OSError):  # then the upload says what is wrong
                self._filesystem.create_dir(f"{self._path}/{step.name}")

    def metrics_of(self, steps: Sequence[StepFolder]) -> list[tuple[StepFolder, str]]:
        """Those that are damaged are marked, and left out."""
        found = []
        for step in steps:
            try:
                header = step_file.read_header(self.file_of(step), self.config)
            except (CorruptCheckpointError, UnsupportedFormatError) as error:
                log.warning("%s is not reported to Ray Train: %s", step.name, error)
                self.mark_damaged([step])
            else:
                found.append((step, header.extra.get("metrics", "{}")))
        return found

    def mark_damaged(self, steps: Sequence[StepFolder]) -> None:
        """So that neither a restore nor `latest` takes them, and nothing removes them."""
        text = b"A restore found this step damaged. The folder can be removed.\n"
        with Sink(self.location, self.config) as sink:
            for step in steps:
                if any(sink.names(step.name)):
                    sink.put(f"{step.name}/{step_names.DAMAGED}", text, overwrite=True)

    def remove_unfinished(self, steps: Sequence[StepFolder]) -> None:
        """Those that still hold nothing but a save's temporary files. Only Ray deletes a step.

        It never raises. What stays is tried again by the next restore.
        """
        for step in steps:
            try:
                with Source(self.location, self.config) as source:
                    if not all(name.endswith(TEMPORARY_SUFFIX) for name in _names_in(source, step)):
                        continue
                with Sink(self.location, self.config) as sink, suppress(PermissionError):
                    sink.abort_all(step.file)  # which takes a right of its own
                self._filesystem.delete_dir(f"{self._path}/{step.name}")
            except FileNotFoundError:
                pass
            except (OSError, ShardloadError) as error:
                log.warning("%s is left over in %s: %s", step.name, self.location.name, error)


def _number(name: str) -> int | None:
    found = step_names.parse(name)
    return found.number if found and found.family == step_names.OWN and found.date else None


def _names_in(source: Source, step: StepFolder) -> list[str]:
    try:
        return source.names_in(source.store.join(source.location.path, step.name)) or []
    except FileNotFoundError:
        return []


def _is_complete(source: Source, step: StepFolder) -> bool:
    try:
        return completeness.why_incomplete(source, Step(step.number, step.file, False)) is None
    except UnsupportedFormatError:
        return False

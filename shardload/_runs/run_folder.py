"""A manager's folder: the steps that it has, and what is tidied around each save."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from shardload._base.config import Config
from shardload._base.errors import MismatchError, UnsupportedFormatError
from shardload._base.text import listed
from shardload._runs import completeness, listing
from shardload._runs.file_versions import Version, look_up
from shardload._runs.lineage import Lineage
from shardload._runs.step import Step
from shardload._runs.step_file import Header
from shardload._runs.step_names import own_name, own_number
from shardload._storage.location import Location
from shardload._storage.sink import Sink
from shardload._storage.source import Source
from shardload._storage.uploads.uploader import name_behind

_NAMES_IN_A_PAGE = 1000


class RunFolder:
    """Every call acts in this process alone, and only rank 0 makes those that change the folder."""

    def __init__(self, location: Location, config: Config, keep: int | None) -> None:
        self.location, self._config, self._keep = location, config, keep
        self.lineage = Lineage()
        self.damaged: dict[int, Version] = {}  # as a restore found them
        self.warnings: list[str] = []  # from the background, for the caller's thread
        self._complete: dict[Version, bool] = {}
        self._known: set[str] = set()  # the names that need no warning
        self._saves = 0

    def file_of(self, number: int) -> Location:
        return self.location.child(own_name(number))

    def candidates(self) -> list[int]:
        """The steps to restore from, newest first. Empty only if the run is new."""
        with Source(self.location, self._config) as source:
            names = listing.names_in(source)
            steps = _own_files(names)
            if not steps and (others := listing.steps_among(source, names)):
                raise MismatchError(
                    f"{self.location.name} holds {listed([step.name for step in others], 3)}, "
                    "which a CheckpointManager did not write there. Load the newest with "
                    "load_into(model, shardload.latest(folder)), and give the manager a new folder."
                )
        self._known = {step.name for step in steps}
        return [step.number for step in reversed(steps)]

    def version(self, number: int) -> Version:
        with Source(self.location, self._config) as source:
            return look_up(source, number)[1]

    def complete_steps(self) -> list[int]:
        with Source(self.location, self._config) as source:
            steps = _own_files(listing.names_in(source))
            return [step.number for step in steps if self._is_complete(source, step)]

    def _is_complete(self, source: Source, step: Step) -> bool:
        try:
            _, version = look_up(source, step.number)
            if version not in self._complete:
                self._complete[version] = completeness.why_incomplete(source, step) is None
        except (FileNotFoundError, UnsupportedFormatError):
            return False
        return self._complete[version] and self.damaged.get(step.number) != version

    def before_upload(self, header: Header) -> None:
        self._known.add(own_name(header.step))  # a save that seems to fail may have been committed
        if header.step not in self.damaged:
            return
        try:
            with self._opened() as (source, sink):
                self._set_aside(source, sink, header.step)
        except Exception as error:
            error.add_note(f"The damaged {own_name(header.step)} could not be moved aside.")
            raise

    def after_commit(self, header: Header) -> None:
        """It never raises, since the step is saved. What fails is tried again after the next."""
        with self._warning("keeps its old steps for now"), self._opened() as (source, sink):
            for number in [number for number in self.damaged if number < header.step]:
                with self._warning(f"still has its damaged step {number}"):
                    self._set_aside(source, sink, number)
            with self._warning("still has parts of unfinished saves"):
                sink.abort_all(own_name(header.step))
            self._saves += 1
            # Where all steps stay, listing them takes about one request a save, however many.
            if self._keep or not self._saves % (len(self._known) // _NAMES_IN_A_PAGE + 1):
                self._tidy(source, sink, header.step)

    def _tidy(self, source: Source, sink: Sink, newest: int) -> None:
        names, lineage = listing.names_in(source), self.lineage
        numbers = [*(step.number for step in _own_files(names) if step.number < newest), newest]
        # A step is never overwritten, so an upload to a name that is taken is dead.
        taken = set(map(own_name, numbers))
        with self._warning("still has parts of unfinished saves"):
            sink.each(sink.remove, [name for name in names if name_behind(name) in taken])
        self._note_strangers([name for name in names if name_behind(name) not in taken], newest)
        removed = set()
        for number in lineage.beyond(source, numbers, self._keep) if self._keep else ():
            with self._warning(f"still has its old step {number}"):
                if lineage.has(source, number):  # again, since the others may have taken long
                    sink.remove(own_name(number))
                    removed.add(number)
        lineage.forget_removed([number for number in numbers if number not in removed])

    def _set_aside(self, source: Source, sink: Sink, number: int) -> None:
        try:
            file, version = look_up(source, number)
        except FileNotFoundError:
            pass
        else:
            if version == self.damaged[number]:  # or else another job has saved a sound one
                sink.move(file, f"{own_name(number)}.damaged-{secrets.token_hex(4)}")
        del self.damaged[number]

    def _note_strangers(self, names: list[str], newest: int) -> None:
        new = [name for name in names if name not in self._known]
        if steps := [step.name for step in _own_files(new)]:
            self.warnings.append(
                f"{self.location.name}: another job has saved {listed(steps, 3)}. A restore takes "
                "the newest step of either job, so give each a folder of its own."
            )
        targets = {name: own_number(name_behind(name) or "") for name in new}
        if left := [name for name, n in targets.items() if n is not None and n < newest]:
            self.warnings.append(
                f"{self.location.name}: a save that was killed, or another job's, has left "
                f"{listed(left, 3)}. If no other job is running, remove what it left."
            )
        self._known = {own_name(newest), *steps, *left, *self._known.intersection(names)}

    @contextmanager
    def _opened(self) -> Iterator[tuple[Source, Sink]]:
        location, config = self.location, self._config
        with Source(location, config) as source, Sink(location, config) as sink:
            yield source, sink

    @contextmanager
    def _warning(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.warnings.append(f"{self.location.name} {what}: {error}")


def _own_files(names: list[str]) -> list[Step]:
    return [step for step in listing.own_steps(names) if not step.is_folder]

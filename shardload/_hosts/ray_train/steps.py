"""Saves and restores a Ray Train run's steps, and keeps Ray's list true to what is stored."""

from contextlib import suppress
from functools import partial
from typing import Any

from shardload._distributed.channel import Channel
from shardload._distributed.process_groups import channel_for
from shardload._hosts.ray_train import fallback, reports
from shardload._hosts.ray_train.run_storage import Contents, RunStorage, StepFolder
from shardload._runs.step_restoring import restore_step
from shardload._runs.step_saving import PendingStep, next_step, save_step
from shardload._runs.training_state import TrainingState

# Ray asks for reports every 2 s. After an error, a worker holds back its failure this long at most.
_LAST_REPORT_S = 30


class Steps:
    def __init__(self, held: TrainingState, storage: RunStorage) -> None:
        self.held, self.storage = held, storage
        self._last: int | None = None  # -1 in a new run; None until the storage has been looked at
        self._pending: PendingStep | None = None

    def restore(self) -> int | None:
        channel, storage = self._channel(), self.storage
        channel.together(self.wait)
        self._last = None
        found = self._look(channel)
        if not found.saved:
            storage.require_new(found)
            channel.from_leader(lambda: storage.remove_unfinished(found.unfinished))
            self._last = -1
            return None
        steps = {step.name: step for step in found.saved}

        def load(name: str) -> None:
            file, number = storage.file_of(steps[name]), steps[name].number
            restore_step(self.held, file, config=storage.config, step=number)

        names = list(steps)
        at, _ = fallback.load_newest(channel, storage, names, load)
        # The mark comes first: without one, a step that Ray does not list counts as sound.
        channel.from_leader(lambda: storage.mark_damaged(found.saved[:at]))
        reports.withdraw(channel, names[:at], names[at])
        self._catch_up(channel, found.saved[at:])
        channel.from_leader(lambda: storage.remove_unfinished(found.unfinished))
        self._last = found.saved[at].number
        return self._last

    def _catch_up(self, channel: Channel, saved: list[StepFolder]) -> None:
        """Report the newest saves, where a kill prevented that."""
        storage = self.storage
        unheard = next((at for at, step in enumerate(saved) if step.is_reported), len(saved))
        for step, metrics in channel.from_leader(lambda: storage.metrics_of(saved[:unheard][::-1])):
            reports.report(step.name, metrics)
        if unheard:
            reports.registered()

    def save(self, step: int, metrics: Any) -> None:
        channel, storage = self._channel(), self.storage

        def prepare() -> tuple[int | None, str]:
            # Or saves could outrun Ray's polls, and pile up beyond `num_to_keep`.
            self.wait(until_listed=channel.rank == 0)
            text = reports.metrics_text(metrics)
            return next_step(step, self._last, storage.location.name, channel), text

        number, text = channel.together(prepare)
        if number is None:
            return
        if self._last is None:
            if (found := self._look(channel)).saved:
                raise FileExistsError(
                    f"{storage.location.name} already has step {found.saved[0].number}, and this "
                    "run has restored none. Call restore() first, or give a new RunConfig(name=)."
                )
            self._last = -1
        folder = channel.broadcast(StepFolder.new(number))
        self._pending = pending = save_step(
            self.held,
            storage.file_of(folder),
            number,
            config=storage.config,
            extra={"metrics": text},
            before_upload=lambda _: storage.begin(folder),
        )
        reports.report(folder.name, text, pending.wait)

    def wait(self, error: BaseException | None = None, *, until_listed: bool = True) -> None:
        """Until the last save is whole, and on Ray's list. It needs no call on another rank."""
        if (pending := self._pending) is None:
            return
        self._pending = None
        if error is None:
            pending.wait()
            self._last = pending.header.step
            if until_listed:
                reports.registered()
        elif pending.wait_after(error):
            self._last = pending.header.step
            with suppress(Exception):  # `error` came first, and a restore reports the step
                reports.registered(_LAST_REPORT_S)

    def _channel(self) -> Channel:
        return channel_for(None, self.held.device or "auto")

    def _look(self, channel: Channel) -> Contents:
        channel.together(partial(self.storage.check, channel.rank, channel.size))
        return channel.from_leader(self.storage.contents)

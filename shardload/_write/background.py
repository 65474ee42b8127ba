"""Sees to it that the process waits for its background saves, and that no failure goes unseen."""

import contextlib
import importlib
import logging
import os
import sys
import threading
import traceback
from concurrent.futures import Future

from shardload._read.report import Report

log = logging.getLogger("shardload")


class Outcome(Future[Report]):
    """A future that knows whether anyone has asked how it ended."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()  # one rank cannot cancel what all have begun
        self.uri, self.is_seen = "", False
        self._has_ended, self._pid = threading.Event(), os.getpid()
        self._ender: threading.Thread | None = None

    def result(self, timeout: float | None = None) -> Report:
        self.exception(timeout)
        return super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_seen = True
        return error

    def succeed(self, report: Report) -> None:
        self._ender = threading.current_thread()
        try:
            self.set_result(report)
        finally:
            self._has_ended.set()

    def fail(self, error: BaseException) -> None:
        self._ender = threading.current_thread()
        try:
            if not self.is_seen:
                log.error("%s was not saved: %s", self.uri, error)
            self.set_exception(error)
        finally:
            self._has_ended.set()

    def wait_for_end(self) -> bool:
        """And for its callbacks, unless this is one of them. Returns whether they have run."""
        if self._pid == os.getpid() and self._ender is not threading.current_thread():
            self._has_ended.wait()
        return self._has_ended.is_set()

    @property
    def unseen_error(self) -> BaseException | None:
        is_ours = self._pid == os.getpid() and self.done() and not self.is_seen
        return super().exception() if is_ours else None

    def raise_if_unseen(self) -> None:
        if error := self.unseen_error:
            self.is_seen = True
            error.add_note(f"This ended the earlier async_save to {self.uri}. No new save began.")
            raise error


_watched: set[Outcome] = set()


def watch(outcome: Outcome) -> None:
    _watched.add(outcome)


def wait_for_all() -> None:
    """Also for those that their callbacks begin."""
    waited: set[Outcome] = set()
    while others := _watched.copy() - waited:
        waited |= others
        for outcome in others:
            if outcome.wait_for_end() and not outcome.unseen_error:
                _watched.discard(outcome)


class _FailingExit:
    """No exit handler can set the status. This does, when modules go, after all have run."""

    def __del__(self, exit_now: object = os._exit) -> None:
        exit_now(1)  # type: ignore[operator]


_failing: list[_FailingExit] = []


def _at_exit() -> None:
    wait_for_all()
    for outcome in _watched.copy():
        if error := outcome.unseen_error:
            outcome.is_seen = True
            print(f"shardload: async_save to {outcome.uri} failed:", file=sys.stderr)
            traceback.print_exception(error)
            _failing.append(_FailingExit())


# Not `atexit`, which a child of `multiprocessing` skips, and which runs after executors have shut
# down. These hooks run in reverse, so this one precedes theirs, and a store's client still works.
with contextlib.suppress(RuntimeError):  # first imported by an exit handler
    importlib.import_module("concurrent.futures.thread")
    threading._register_atexit(_at_exit)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_watched.clear)

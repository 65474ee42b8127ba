"""Starts a save. It runs on a thread of its own, whether or not the caller waits for it.

So there is one path for both, and Ctrl-C cannot stop a rank between two steps that belong together.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from shardload._base.errors import release_frames
from shardload._distributed.channel import MEETING_S, Channel
from shardload._distributed.devices import Device
from shardload._distributed.group_channel import GroupChannel
from shardload._distributed.process_groups import channel_for
from shardload._read.report import Report
from shardload._write import background, host_copy
from shardload._write.background import Outcome
from shardload._write.host_copy import HostMemory
from shardload._write.memory import Queues
from shardload._write.session import Job, Session, interrupted

__all__ = ["Job", "save", "save_in_background"]


class _History:
    """What a process keeps from one save of a group to the next."""

    def __init__(self) -> None:
        self.last: Outcome | None = None
        self.memory: list[HostMemory] = []  # empty while a save uses it


_histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()
_alone = _History()


def save(prepare: Callable[[], Job], group: Any, device: Device = "auto") -> Report:
    """`prepare` runs on this thread, and what it raises is raised on all ranks."""
    return _Save(channel_for(group, device, saving=True), False).start(prepare).result()


def save_in_background(
    prepare: Callable[[], Job], group: Any, device: Device = "auto"
) -> Future[Report]:
    """It returns once every rank has a copy of its shares."""
    return _Save(channel_for(group, device, saving=True), True).start(prepare)


class _Save:
    def __init__(self, channel: Channel, is_background: bool) -> None:
        self._channel, self._is_background = channel, is_background
        self._history = _alone
        if isinstance(channel, GroupChannel):
            self._history = _histories.setdefault(channel.path, _History())
        self._outcome, self._stop = Outcome(), threading.Event()
        self._may_return, self._has_begun = threading.Event(), False
        self._is_launched = threading.Lock()
        self._session: Session | None = None
        self._failure: BaseException | None = None
        self._memory: HostMemory | None = None
        # Saves that are made alone, and waited for, have nothing to do with each other.
        self._takes_turn = is_background or channel.size > 1
        self._previous = self._history.last

    def start(self, prepare: Callable[[], Job]) -> Outcome:
        try:
            try:
                self._prepare(prepare)
            except Exception as error:
                self._failure = error
            self._launch()
            while not self._may_return.wait(MEETING_S):
                pass  # a signal that went to another thread does not end a wait
        except BaseException:
            # The other ranks must hear of it, and the upload must be aborted.
            self._stop.set()
            self._outcome.is_seen = True
            if not self._is_launched.locked():
                self._launch()
            self._outcome.wait_for_end()
            raise
        if not (self._is_background and self._has_begun):
            if self._history.last is self._outcome:  # its error would keep the object alive
                self._history.last = None
            self._outcome.result()
        return self._outcome

    def _launch(self) -> None:
        threading.Thread(target=self._run, name="shardload-save", daemon=True).start()
        if self._takes_turn:
            self._history.last = self._outcome

    def _prepare(self, prepare: Callable[[], Job]) -> None:
        background.wait_for_all()
        if previous := self._history.last:  # by now it may be one that a callback began
            previous.wait_for_end()
        self._previous = None
        if previous:
            previous.raise_if_unseen()
        job = prepare()
        self._outcome.uri, contents = job.location.name, job.contents
        queues = Queues(contents.shares.values())
        if self._is_background:
            nbytes, kept = host_copy.room_for(contents.shares), self._history.memory
            with contextlib.suppress(IndexError):
                self._memory = kept.pop()
            if not (self._memory and self._memory.fits(nbytes, queues.pinned_for)):
                self._memory = None  # before the new one is made
                self._memory = HostMemory(job.location.name, nbytes, queues.pinned_for)
            contents.shares = host_copy.copied(contents.shares, self._memory, queues)
            queues = Queues(contents.shares.values())
        self._session = Session(job, self._channel, queues, self._stop)

    def _run(self) -> None:
        if not self._is_launched.acquire(blocking=False):  # Ctrl-C came while it was starting
            return
        outcome = self._outcome
        try:
            report = self._meet_and_write()
        except BaseException as error:
            release_frames(error)
            outcome.is_seen |= not (self._is_background and self._has_begun)
            self._let_go()
            outcome.fail(error)
        else:
            self._let_go()
            outcome.succeed(report)
        finally:
            self._may_return.set()

    def _meet_and_write(self) -> Report:
        if self._previous:  # the caller was interrupted while it waited
            self._previous.wait_for_end()
        # The caller waits for this step, since a group's first makes the links by its collectives.
        session = self._channel.together(self._prepared)
        self._has_begun = True
        if self._is_background:
            background.watch(self._outcome)
            self._may_return.set()
        return session.run()

    def _prepared(self) -> Session:
        if self._failure:
            raise self._failure
        if self._stop.is_set() or not self._session:
            raise interrupted(self._channel.rank)
        return self._session

    def _let_go(self) -> None:
        if self._memory:
            self._history.memory[:] = [self._memory]
        self._session = self._failure = self._memory = self._previous = None

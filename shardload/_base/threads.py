"""A pool of threads that starts and ends quickly beside a thread that hogs the interpreter."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_Task = tuple[Future[Any], Callable[[], Any]]


class ThreadPool:
    """Tasks start in order, on up to `limit` threads. Always `close`.

    ThreadPoolExecutor starts, wakes and ends its threads one after another, and beside a busy
    thread each step waits 5 ms for the interpreter lock. Here many take that step at once.
    No thread starts before the first task, so Ctrl-C cannot leave one that nobody will close.
    """

    def __init__(self, limit: int, name: str) -> None:
        self.limit, self._name = limit, name
        self._tasks: deque[_Task] = deque()
        self._workers: list[threading.Thread] = []
        self._sleepers: list[SimpleQueue[None]] = []
        self._unfinished = self._spare = 0
        self._is_closed = False
        self._lock = threading.Lock()
        # So that `submit` never waits for a thread to start.
        self._needs_workers: SimpleQueue[bool] = SimpleQueue()
        self._starter: threading.Thread | None = None

    def submit(self, task: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._is_closed:
                raise RuntimeError("the pool is closed")
            self._tasks.append((future, task))
            self._unfinished += 1
            if self._sleepers and self._awake < self.limit:
                self._sleepers.pop().put(None)
            elif len(self._workers) < self.limit:
                self._needs_workers.put(True)
            if self._starter is None:
                self._starter = threading.Thread(None, self._start_workers, self._name, daemon=True)
                self._starter.start()
        return future

    def start_all(self, first: Callable[[], T]) -> Future[T]:
        """Submit a task, and start `limit` threads for those to come. The limit may then fall."""
        self._spare = self.limit
        return self.submit(first)

    @property
    def _awake(self) -> int:
        return len(self._workers) - len(self._sleepers)

    def _start_workers(self) -> None:
        while self._needs_workers.get():
            while self._start_worker():
                pass
            if self._tasks and not self._workers:  # the system has no thread to spare
                self._work()

    def _start_worker(self) -> bool:
        with self._lock:
            wanted = min(self.limit, max(self._unfinished, self._spare))
            if self._is_closed or len(self._workers) >= wanted:
                return False
            worker = threading.Thread(target=self._work, name=self._name, daemon=True)
            self._workers.append(worker)
        try:
            worker.start()
        except RuntimeError:  # the threads that exist do the work
            with self._lock:
                self._workers.remove(worker)
            return False
        return True

    def _work(self) -> None:
        self._start_worker()
        alarm: SimpleQueue[None] = SimpleQueue()
        while self._run_next(alarm):
            pass

    def _run_next(self, alarm: SimpleQueue[None]) -> bool:
        """A call of its own, so that a sleeping thread holds on to no task's tensors."""
        with self._lock:
            if self._is_closed:
                return False
            may_run = self._tasks and self._awake <= self.limit
            if not (next_task := self._tasks.popleft() if may_run else None):
                self._sleepers.append(alarm)
        if next_task is None:
            alarm.get()
            return True
        future, task = next_task
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(task())
            except BaseException as error:
                future.set_exception(error)
        del future, task, next_task  # an error refers to this frame, and would close a cycle
        with self._lock:
            self._unfinished -= 1
        return True

    def cancel(self) -> None:
        """Drop the tasks that have not started, and take no more."""
        with self._lock:
            self._is_closed = True
            dropped, self._tasks = self._tasks, deque()
            while self._sleepers:
                self._sleepers.pop().put(None)
        self._needs_workers.put(False)
        for future, _ in dropped:
            future.cancel()

    def close(self) -> None:
        """Cancel, and wait for the tasks that are running."""
        self.cancel()
        join(self._starter)
        # Each is started by one before it, so it has started by the time that it is joined.
        for worker in self._workers.copy():
            join(worker)


def join(thread: threading.Thread | None) -> None:
    """Ctrl-C may have come before it started."""
    if thread is not None and thread.is_alive():
        thread.join()


def in_thread(action: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="shardload-task", daemon=True).start()
    return future

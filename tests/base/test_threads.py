import gc
import threading
import time
import weakref
from contextlib import closing

import pytest

from integration.support.workers import wait_until
from shardload._base.threads import ThreadPool

pytestmark = pytest.mark.timeout(60)


def running():
    return [thread for thread in threading.enumerate() if thread.name == "pool"]


def test_as_many_tasks_run_at_once_as_the_limit_allows():
    with closing(ThreadPool(12, "pool")) as pool:
        for _ in range(3):  # new threads first, then sleeping ones
            together = threading.Barrier(12)
            places = [future.result() for future in [pool.submit(together.wait) for _ in range(24)]]
            assert sorted(places) == sorted([*range(12)] * 2)
        assert len(running()) == 12 + 1
    assert not running()


def test_tasks_start_in_order_and_errors_reach_their_futures():
    with closing(ThreadPool(1, "pool")) as pool:
        order = []
        for number in range(50):
            pool.submit(lambda number=number: order.append(number))
        assert isinstance(pool.submit(lambda: 1 / 0).exception(), ZeroDivisionError)
    assert order == [*range(50)]


def test_closing_drops_waiting_tasks_and_waits_for_running_ones():
    pool, began, may_end = ThreadPool(1, "pool"), threading.Event(), threading.Event()
    first, second = pool.submit(lambda: began.set() or may_end.wait()), pool.submit(int)
    second.add_done_callback(lambda _: may_end.set())
    began.wait()
    pool.close()
    assert (first.result(0), second.cancelled(), running()) == (True, True, [])
    with pytest.raises(RuntimeError, match="closed"):
        pool.submit(int)


def test_a_sleeping_thread_keeps_no_result_alive():
    with closing(ThreadPool(1, "pool")) as pool:
        result = weakref.ref(pool.submit(threading.Event).result())
        while not pool._sleepers:
            threading.Event().wait(0.01)
        gc.collect()
        assert result() is None


def test_work_gets_done_when_no_more_threads_can_start(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    def start_one_only(thread):
        monkeypatch.setattr(threading.Thread, "start", refuse)
        start(thread)

    start = threading.Thread.start
    with closing(ThreadPool(4, "pool")) as pool:
        monkeypatch.setattr(threading.Thread, "start", start_one_only)
        assert [pool.submit(lambda n=n: n).result() for n in range(5)] == [*range(5)]


def test_threads_that_were_started_ahead_keep_to_a_lower_limit():
    def task():
        running.append(1)
        counts.append(len(running))
        time.sleep(0.002)
        running.pop()

    pool, running, counts = ThreadPool(12, "shardload-test"), [], []
    pool.start_all(lambda: None).result()
    wait_until(lambda: len(pool._sleepers) == 12)
    pool.limit = 3
    for future in [pool.submit(task) for _ in range(60)]:
        future.result()
    pool.close()
    assert (len(counts), max(counts) <= 3) == (60, True)

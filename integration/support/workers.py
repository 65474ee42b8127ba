"""Ways to see and to kill the actors that a load starts."""

import threading
import time

import psutil
import ray


def worker_processes():
    """Only this test run's: its Ray is a child of this process."""
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            if "ShardloadWorker" in " ".join(process.cmdline()):
                found.append(process)
        except psutil.Error:
            continue
    return found


def wait_until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def assert_nothing_left():
    wait_until(lambda: not worker_processes())
    wait_until(
        lambda: {g["state"] for g in ray.util.placement_group_table().values()} <= {"REMOVED"}
    )
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("shardload")]


def once_under_way(action):
    """A progress callback that calls `action` once, when the first bytes have been read."""
    pending = [action]

    def progress(done, total):
        if pending and 0 < done < total:
            pending.pop()()

    return progress

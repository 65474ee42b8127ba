"""A background save holds the values at the call, and its end cannot be missed."""

import contextlib
import subprocess
import sys
import threading
import time
from concurrent.futures import wait
from unittest import mock

import pytest
import torch

import shardload
from shardload._storage.sink import Sink
from shardload._write import saving
from tests.support.compare import assert_same
from tests.support.saved_layouts import by_rows
from tests.support.simulated import outcomes_of_ranks, run_ranks

WHOLE = torch.arange(64 * 48.0).view(64, 48)


@contextlib.contextmanager
def held_back():
    """No save gets past its first step until the event is set."""
    run, gate = saving.Session.run, threading.Event()
    with mock.patch.object(saving.Session, "run", lambda own: gate.wait(30) and run(own)):
        try:
            yield gate
        finally:
            gate.set()


def test_the_file_has_the_values_at_the_call_while_the_group_is_in_use(tmp_path):
    torch.save({"w": -WHOLE}, tmp_path / "other.pt")
    all_changed = threading.Barrier(3)

    def train(group):
        shard, plain = by_rows(WHOLE, 3, group.rank(), dim=1), WHOLE.clone()
        state = {"w": shard, "view": plain[1:], "log": [1], f"own{group.rank()}": {"seen": 5}}
        future = shardload.async_save(state, tmp_path / "a.pt", group=group)
        shard.to_local().neg_(), plain.zero_(), state["log"].append(2)
        state[f"own{group.rank()}"]["seen"] += 1
        shardload.load_into({"w": shard}, tmp_path / "other.pt", group=group)
        assert not (future.done() or future.cancel() or (tmp_path / "a.pt").exists())
        all_changed.wait(30)
        used = group.collectives.copy()
        with mock.patch.object(group, "_meet", side_effect=AssertionError):
            gate.set()
            assert (future.result().checksum, group.collectives) == ("written", used)

    with held_back() as gate:
        run_ranks(3, train)
    own = {f"own{rank}": {"seen": 5} for rank in range(3)}
    want = {"w": WHOLE, "view": WHOLE.clone()[1:], "log": [1], **own}
    assert_same(torch.load(tmp_path / "a.pt"), want)


@pytest.mark.parametrize("second", [shardload.save, shardload.async_save])
def test_a_second_save_waits_for_the_first(second, tmp_path):
    class Witness:
        def __reduce__(self):
            return bool, (first.done(),)

    with held_back() as gate:
        first = shardload.async_save(WHOLE, tmp_path / "a.pt")
        threading.Timer(0.1, gate.set).start()
        second([Witness(), -WHOLE], tmp_path / "b.pt")
        shardload.save(None, tmp_path / "c.pt")
    assert_same(torch.load(tmp_path / "a.pt"), WHOLE)
    assert_same(torch.load(tmp_path / "b.pt", weights_only=False), [True, -WHOLE])


def test_the_next_save_uses_the_same_memory_if_it_fits(tmp_path):
    def kept_after(tensor):
        shardload.async_save(tensor, tmp_path / "a.pt", overwrite=True).result()
        assert_same(torch.load(tmp_path / "a.pt"), tensor)
        return saving._alone.memory[0]

    saving._alone.memory.clear()
    with torch.inference_mode():
        first = kept_after(WHOLE)
    assert kept_after(-WHOLE) is kept_after(torch.ones(3)) is first
    assert len(kept_after(WHOLE.double()).bytes) == 2 * len(first.bytes)


def test_a_failure_that_nobody_took_is_logged_and_raised_once_by_the_next_save(tmp_path, caplog):
    (tmp_path / "a.pt").touch()
    wait([shardload.async_save(1, tmp_path / "a.pt")])
    assert "a.pt was not saved" in caplog.text
    with pytest.raises(FileExistsError, match="earlier async_save"):
        shardload.async_save(2, tmp_path / "b.pt")
    assert isinstance(shardload.async_save(1, tmp_path / "a.pt").exception(), FileExistsError)
    shardload.save(3, tmp_path / "b.pt")


def test_ranks_stay_in_step_if_only_some_took_the_failure(tmp_path):
    def run(group):
        future = shardload.async_save(WHOLE, tmp_path / "full.pt", group=group)
        assert group.rank() or future.exception()
        with pytest.raises(OSError, match="full"):
            shardload.async_save(WHOLE, tmp_path / "a.pt", group=group)
        shardload.async_save(WHOLE, tmp_path / "a.pt", group=group).result()

    def begin(sink, *arguments, real=Sink.begin, **keywords):
        if sink.location.name.endswith("full.pt"):
            raise OSError("full")
        return real(sink, *arguments, **keywords)

    with mock.patch.object(Sink, "begin", begin):
        run_ranks(2, run)


def test_what_one_rank_cannot_copy_is_raised_at_the_call_on_all(tmp_path):
    def run(group):
        shardload.async_save(group.rank() and threading.Lock(), tmp_path / "a.pt", group=group)

    assert list(map(type, outcomes_of_ranks(2, run))) == [TypeError] * 2


def test_a_callback_may_save_again(tmp_path):
    with held_back() as gate:
        future = shardload.async_save(1, tmp_path / "a.pt")
        future.add_done_callback(lambda _: shardload.save(2, tmp_path / "b.pt"))
        gate.set()
        shardload.save(3, tmp_path / "c.pt")
    assert [torch.load(tmp_path / f"{name}.pt") for name in "abc"] == [1, 2, 3]


def test_the_next_save_waits_for_one_that_a_callback_began(tmp_path):
    """Two saves at once would mix their messages between the ranks."""
    run = saving.Session.run

    class Witness:
        def __reduce__(self):
            return bool, ((tmp_path / "b.pt").exists(),)

    with mock.patch.object(saving.Session, "run", lambda own: time.sleep(0.1) or run(own)):
        future = shardload.async_save(1, tmp_path / "a.pt")
        future.add_done_callback(lambda _: shardload.async_save(2, tmp_path / "b.pt"))
        shardload.save(Witness(), tmp_path / "c.pt")
    assert torch.load(tmp_path / "c.pt", weights_only=False) is True


EXITS = """
import atexit, multiprocessing, sys, threading, time, shardload
from concurrent.futures import ThreadPoolExecutor
from shardload._write.session import Session

def late(session, run=Session.run):
    while not threading._SHUTTING_DOWN:
        time.sleep(0.01)
    return ThreadPoolExecutor(1).submit(run, session).result()  # as a store's client may

Session.run = late
atexit.register(print, "handlers ran")
shardload.async_save("new", sys.argv[1])
child = multiprocessing.get_context("fork").Process(target=int)  # as a data loader's worker
child.start()
child.join()
"""


@pytest.mark.parametrize("exists", [False, True])
def test_exit_waits_and_its_status_tells_of_a_failure(exists, tmp_path):
    if exists:
        torch.save("old", tmp_path / "a.pt")
    command = sys.executable, "-c", EXITS, tmp_path / "a.pt"
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (exists, "handlers ran\n"), done.stderr
    assert ("FileExistsError" in done.stderr) == exists
    assert torch.load(tmp_path / "a.pt") == ("old" if exists else "new")

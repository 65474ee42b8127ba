"""After a failure on any rank, all raise, and the name holds what it held before."""

import contextlib
import errno
import itertools
import os
import signal
import threading
from unittest import mock

import pytest
import torch

import shardload
from shardload._distributed import peers
from shardload._storage.sink import Sink
from shardload._write import assembly, supply
from tests.support.compare import assert_same
from tests.support.saved_layouts import assert_sound, by_rows
from tests.support.simulated import outcomes_of_ranks

TINY = shardload.Config(chunk_bytes=1024)
WHOLE = torch.arange(64 * 48.0).view(64, 48)


@pytest.fixture
def path(tmp_path):
    torch.save("old", tmp_path / "a.pt")
    return tmp_path / "a.pt"


def assert_as_before(path):
    assert (torch.load(path), list(path.parent.iterdir())) == ("old", [path])


def save(group, path, dim=1, **extra):
    obj = {"w": by_rows(WHOLE, 3, group.rank(), dim), **extra}
    return shardload.save(obj, path, group=group, overwrite=True, config=TINY)


def failing(owner, name, error, after=0):
    """A patch under which one call raises."""
    real, calls = getattr(owner, name), itertools.count()

    def call(*arguments, **keywords):
        if next(calls) == after:
            raise error
        return real(*arguments, **keywords)

    return mock.patch.object(owner, name, call)


@pytest.mark.parametrize(
    ("owner", "name", "after"),
    [
        (Sink, "__init__", 1),
        (Sink, "parts", 0),
        (Sink, "begin", 0),
        (Sink, "write", 0),
        (Sink, "write", 9),
        (Sink, "commit", 0),
        (assembly.Assembly, "finish", 4),
        (supply.Supply, "read", 20),
    ],
)
def test_one_ranks_failure_is_raised_on_all_and_they_can_save_again(owner, name, after, path):
    def twice(group):
        with pytest.raises((RuntimeError, shardload.ShardloadError), match="no luck"):
            save(group, path)
        assert_as_before(path)
        save(group, path)

    with failing(owner, name, RuntimeError("no luck"), after):
        assert outcomes_of_ranks(3, twice) == [None] * 3
    assert_same(torch.load(path), {"w": WHOLE})


def test_an_error_of_the_store_keeps_its_type(path):
    with failing(Sink, "write", OSError(errno.ENOSPC, "full"), 3):
        errors = outcomes_of_ranks(3, lambda group: save(group, path))
    assert [error.errno for error in errors] == [errno.ENOSPC] * 3
    assert_as_before(path)


def test_what_one_rank_cannot_pickle(path):
    errors = outcomes_of_ranks(3, lambda g: save(g, path, it=g.rank() == 2 and threading.Lock()))
    assert all("cannot pickle" in str(error) for error in errors)
    assert_as_before(path)


def test_ctrl_c_on_one_rank(path):
    class Impatient:
        def __reduce__(self):
            raise KeyboardInterrupt

    errors = outcomes_of_ranks(3, lambda g: save(g, path, it=g.rank() == 1 and Impatient()))
    assert list(map(type, errors)) == [
        shardload.WorldError,
        KeyboardInterrupt,
        shardload.WorldError,
    ]
    assert_as_before(path)


def test_ctrl_c_while_parts_are_written(path, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    write, interrupt, is_stopped = Sink.write, Sink.interrupt, threading.Event()

    def slow(sink, upload, index, views):
        if index == 5:
            os.kill(os.getpid(), signal.SIGINT)
            assert is_stopped.wait(30)
        return write(sink, upload, index, views)

    with (
        mock.patch.object(Sink, "write", slow),
        mock.patch.object(Sink, "interrupt", lambda sink: (interrupt(sink), is_stopped.set())),
        pytest.raises(KeyboardInterrupt),
    ):
        shardload.save(WHOLE, path, overwrite=True, config=TINY)
    assert_as_before(path)


def spoiling_the_wire(spoil, times):
    send, calls = peers.Connection.send_bytes, itertools.count()

    def spoilt(connection, data):
        send(connection, spoil(data) if next(calls) < times else data)

    return mock.patch.object(peers.Connection, "send_bytes", spoilt)


def flipped(data):
    return bytes([data[0] ^ 1]) + data[1:]


def cut_short(data):
    raise ConnectionResetError


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("spoil", [flipped, cut_short])
def test_bytes_that_are_spoilt_between_ranks_are_fetched_again(spoil, dim, path):
    with spoiling_the_wire(spoil, 1):
        reports = outcomes_of_ranks(3, lambda group: save(group, path, dim))
    assert [report.retries for report in reports] == [1] * 3
    assert_same(torch.load(path), {"w": WHOLE})
    assert_sound(path)


@pytest.mark.parametrize(("spoil", "cause"), [(flipped, "holder had"), (cut_short, "cannot reach")])
def test_but_not_for_ever(spoil, cause, path):
    with spoiling_the_wire(spoil, 10**6):
        errors = outcomes_of_ranks(3, lambda group: save(group, path))
    assert all(cause in str(error) and "a.pt" in str(error) for error in errors)
    assert_as_before(path)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("step", ["_place", "finish"])
def test_a_bit_that_flips_at_the_owner_never_passes_for_sound(step, dim, path):
    real = getattr(assembly.Assembly, step)

    def spoilt(self, *arguments):
        result = real(self, *arguments)
        if self._buffer:
            self._buffer.tensor.add_(1)
        return result

    with mock.patch.object(assembly.Assembly, step, spoilt):
        outcomes_of_ranks(3, lambda group: save(group, path, dim))
    with contextlib.suppress(shardload.CorruptCheckpointError):
        assert shardload.load(path) == "old"

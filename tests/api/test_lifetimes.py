"""Nothing hangs or stays behind, however a load or a stream ends."""

import gc
import io
import subprocess
import sys
import textwrap
import threading
import weakref

import pytest
import torch

import shardload
from integration.support.workers import wait_until
from shardload import Config
from shardload._memory import allocator
from shardload._native import arena
from tests.support.cases import flip, save
from tests.support.compare import raw

SAVED = {f"t{n}": torch.full((1 << 18,), n + 0.5) for n in range(16)}


def own_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("shardload")}


@pytest.fixture
def path(tmp_path):
    torch.save(SAVED, tmp_path / "x.pt")
    return tmp_path / "x.pt"


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_stream_in_a_cycle_may_be_collected_by_its_own_reader(path, no_collector):
    before, is_dropped, was_collected = own_threads(), threading.Event(), threading.Event()

    class Collecting(io.FileIO):
        def read(self, size=-1):
            if threading.current_thread().name == "shardload-reader" and not was_collected.is_set():
                is_dropped.wait(30)
                gc.collect()
                was_collected.set()
            return super().read(size)

    with Collecting(path) as file:
        cycle = [shardload.stream(file)]
        cycle.append(cycle)
        del cycle
        is_dropped.set()
        assert was_collected.wait(30)
        wait_until(lambda: own_threads() <= before, timeout_s=30)


def test_a_forked_child_is_refused_and_leaves_the_parents_stream_alone(bucket):
    bucket.put("x.pt", SAVED)
    script = """
        import os, signal, sys
        import shardload

        tensors = shardload.stream(sys.argv[1], config=shardload.Config(stream_bytes="2MiB"))
        if (child := os.fork()) == 0:
            signal.alarm(30)
            try:
                next(tensors)
            except shardload.WorldError as error:
                print("forked" in str(error), flush=True)
            del tensors
            sys.exit()
        status = os.waitpid(child, 0)[1]
        print(status, sum(tensor[0].item() for _, tensor in tensors), tensors.report.retries)
    """
    command = [sys.executable, "-c", textwrap.dedent(script), bucket.at("x.pt", "http")["uri"]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.split()[:3] == ["True", "0", "128.0"], done.stderr


@pytest.mark.parametrize("call", [shardload.load, lambda *a, **k: list(shardload.stream(*a, **k))])
def test_ctrl_c_while_any_thread_starts_leaves_none(call, tmp_path, monkeypatch):
    def interrupted(thread):
        start(thread)
        if threading.current_thread() is threading.main_thread():
            started.append(thread)
            if len(started) == moment:
                raise KeyboardInterrupt

    monkeypatch.setattr("shardload._read.head_start._LEAST_BYTES", 1)
    torch.save(SAVED, tmp_path / "x.pt")
    start, before, moment = threading.Thread.start, own_threads(), 0
    monkeypatch.setattr(threading.Thread, "start", interrupted)
    while True:
        moment, started = moment + 1, []
        try:
            call(tmp_path / "x.pt")
            break
        except KeyboardInterrupt:
            assert own_threads() <= before
    assert moment > 1


@pytest.mark.parametrize("fault", ["damage", "a failed read", "the caller's progress function"])
@pytest.mark.parametrize("call", [shardload.load, shardload.load_shard])
def test_a_failed_loads_tensors_are_freed_while_its_error_lives(
    call, fault, path, monkeypatch, no_collector
):
    """So that a fallback in the `except` block has the room."""

    def watched(*arguments, **keywords):
        targets = allocate(*arguments, **keywords)
        made.extend(map(weakref.ref, targets))
        return targets

    def fail(*_):
        raise OSError("no luck")

    made, allocate, options = [], allocator.allocate, {}
    monkeypatch.setattr(allocator, "allocate", watched)
    if fault == "damage":
        path.write_bytes(flip(save(SAVED), raw(SAVED["t7"][:64])))
    elif fault == "a failed read":
        monkeypatch.setattr("shardload._read.reader.ChunkReader._issue", None)
    else:
        options["progress"] = fail
    with pytest.raises((shardload.CorruptCheckpointError, TypeError, OSError)) as caught:
        call(path, **options)
    assert caught.value.__traceback__ is not None
    assert len(made) == len(SAVED)
    assert [ref() for ref in made] == [None] * len(made)


@pytest.mark.parametrize("elements", [1 << 14, 1 << 19])
def test_kept_results_use_a_bounded_number_of_arenas(elements, tmp_path, monkeypatch):
    torch.save({"x": torch.ones(elements)}, tmp_path / "x.pt")
    gc.collect()
    before = len(arena._live_maps)
    monkeypatch.setattr(arena, "_MOST_ARENAS", before + 3)
    kept = [shardload.load(tmp_path / "x.pt") for _ in range(8)]
    assert all(loaded["x"].eq(1).all() for loaded in kept)
    assert len(arena._live_maps) - before == (3 if elements > 1 << 14 else 0)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("dtype", [None, torch.half])
def test_interleaved_views_are_streamed_within_the_budget(legacy, dtype):
    fused = torch.randn(512, 1024)
    saved = {f"c{n}": part for n, part in enumerate(fused.chunk(32, dim=1))} | {"b": torch.ones(3)}
    config = Config(stream_bytes=256 << 10)
    with shardload.stream(io.BytesIO(save(saved, legacy)), config=config, dtype=dtype) as tensors:
        found = dict(tensors)
    assert found.keys() == saved.keys()
    for name, tensor in found.items():
        assert torch.equal(tensor, saved[name].to(dtype))
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
    assert legacy or tensors.report.checksum == "verified"


def test_a_load_to_the_cpu_never_asks_about_cuda(path, monkeypatch):
    """Once it has been asked, a forked child cannot use it."""
    calls = shardload.load, shardload.stream, shardload.load_shard, shardload.load_into
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("CUDA was asked"))
    load, stream, load_shard, load_into = calls
    assert len(load(path)) == len(list(stream(path))) == len(load_shard(path, device="cpu"))
    load_into({name: torch.empty_like(t) for name, t in SAVED.items()}, path, device="cpu")

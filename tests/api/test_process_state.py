"""A load leaves the rest of the process as it found it, and does not depend on it afterwards."""

import argparse
import gc
import os
import pickle
import sys
import threading

import pytest
import torch

import shardload
from integration.support.workers import wait_until
from shardload import dcp
from shardload._base.pausing import gc_paused
from shardload._read.reader import ChunkReader
from shardload._storage.source import Source
from tests.support import samples


@pytest.fixture
def path(tmp_path):
    torch.save({"w": torch.ones(1000), "args": argparse.Namespace(lr=1)}, tmp_path / "x.pt")
    return tmp_path / "x.pt"


def test_the_collector_runs_while_a_load_waits_for_its_reads(path, monkeypatch):
    run, seen = ChunkReader.run, []

    def slow_run(self):
        wait_until(gc.isenabled, timeout_s=10)
        return run(self)

    monkeypatch.setattr(ChunkReader, "run", slow_run)
    shardload.load(path, weights_only=False, progress=lambda *_: seen.append(gc.isenabled()))
    assert seen == [True] * len(seen) != []


def test_a_child_forked_during_a_pause_has_its_collector():
    with gc_paused():
        if (child := os.fork()) == 0:
            os._exit(gc.isenabled())
        assert not gc.isenabled()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_a_collector_that_the_caller_turned_off_stays_off(path):
    gc.disable()
    try:
        shardload.load(path, weights_only=False)
        assert not gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.parametrize("has_frozen", [False, True])
def test_a_long_pause_costs_no_scan_and_leaves_a_callers_freeze_alone(has_frozen):
    (gc.freeze if has_frozen else gc.unfreeze)()
    try:
        with gc_paused():
            made = [[] for _ in range(60_000)]
        assert (gc.get_freeze_count() > 0) == has_frozen
        assert has_frozen or any(found is made for found in gc.get_objects(generation=2))
    finally:
        gc.unfreeze()


@pytest.mark.parametrize(
    "kind", ["torch", "legacy", "safetensors-shards", "dcp", "zero3", "paddle"]
)
def test_no_setting_is_changed_while_the_store_is_waited_for(kind, tmp_path, monkeypatch):
    def attempt(self, name, action):
        if threading.current_thread() is threading.main_thread():
            seen.add((gc.isenabled(), sys.getswitchinterval()))
        return real(self, name, action)

    path, real, seen = samples.write(kind, tmp_path), Source.attempt, set()
    monkeypatch.setattr(Source, "attempt", attempt)
    shardload.load(path)
    dcp.Reader(path).read_metadata()
    assert seen == {(True, sys.getswitchinterval())}


def test_extra_is_built_under_the_allow_list_of_the_call(path):
    with torch.serialization.safe_globals([argparse.Namespace]):
        shard = shardload.load_shard(path)
    assert shard.extra["args"].lr == 1


def test_torchs_own_keywords(path, tmp_path):
    assert shardload.load(f=path, weights_only=False)["w"].sum() == 1000
    for arguments in ({}, {"uri": path, "f": path}):
        with pytest.raises(TypeError, match="one checkpoint"):
            shardload.load(**arguments)
    torch.save({"name": "abcd"}, old := tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    python_2_string = pickle.BINSTRING + b"\4\0\0\0ab\xff\xfe"
    old.write_bytes(old.read_bytes().replace(b"X\4\0\0\0abcd", python_2_string))
    expected = torch.load(old, weights_only=False, errors="replace")
    assert shardload.load(old, errors="replace") == expected == {"name": "ab\ufffd\ufffd"}

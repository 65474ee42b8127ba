"""A refusal names all that it takes to load the file, and concerns only what the load builds."""

import argparse
import fractions
import io
import pathlib
import pydoc
import re

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp

import shardload
from shardload.dcp import Reader
from tests.support import samples
from tests.support.cases import save
from tests.support.compare import assert_same

WEIGHTS = {"w": torch.arange(4.0)}
SAVED = {"model": WEIGHTS, "args": argparse.Namespace(lr=1), "step": 3, "log": [{1: range(2)}]}


def named_by(call):
    with pytest.raises(shardload.UnsafeCheckpointError) as caught:
        call()
    return re.findall(r"'([\w.]+)'", str(caught.value).partition("refers to")[2])


def test_allowing_what_one_refusal_names_is_enough():
    saved = {"rng": numpy.arange(3, dtype="u4"), "best": numpy.float64(0.5), **WEIGHTS}
    data = save(saved | {"args": argparse.Namespace()})
    names = named_by(lambda: shardload.load(io.BytesIO(data)))
    with torch.serialization.safe_globals(list(map(pydoc.locate, names))):
        assert shardload.load(io.BytesIO(data))["best"] == 0.5
        assert torch.load(io.BytesIO(data))["best"] == 0.5


def test_the_classes_of_all_files_are_named_at_once(tmp_path):
    saved = {"a": argparse.Namespace(), "b": fractions.Fraction(1), "c": pathlib.PurePosixPath()}
    path = samples.write("dcp", tmp_path, saved | WEIGHTS)
    expected = ["argparse.Namespace", "fractions.Fraction", "pathlib.PurePosixPath"]
    assert named_by(lambda: shardload.load(path)) == expected


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("filters", [{"include": "model"}, {"exclude": ["args", "log"]}])
def test_what_a_filter_leaves_out_is_not_refused(filters, legacy):
    data = save(SAVED, legacy)
    assert_same(shardload.load(io.BytesIO(data), **filters), {"model": WEIGHTS, "step": 3})
    assert shardload.load_shard(io.BytesIO(data), **filters).extra == {"step": 3}
    shardload.verify(io.BytesIO(data), **filters)
    tensors = {"w": torch.zeros(4)}
    assert shardload.load_into(tensors, io.BytesIO(data), **filters).extra == {"step": 3}
    assert_same(tensors, WEIGHTS)


def test_what_a_filter_keeps_is_still_refused():
    for filters in ({"exclude": "log"}, {"include": ["model", "args"]}):
        for call in (shardload.load, shardload.load_shard, shardload.verify):
            with pytest.raises(shardload.UnsafeCheckpointError, match=r"'argparse\.Namespace', w"):
                call(io.BytesIO(save(SAVED)), **filters)


def test_a_stream_builds_only_tensors():
    assert_same(dict(shardload.stream(io.BytesIO(save(SAVED)))), {"model.w": WEIGHTS["w"]})
    (noted := torch.ones(1)).args = argparse.Namespace()
    with pytest.raises(shardload.UnsafeCheckpointError, match="Namespace"):
        shardload.stream(io.BytesIO(save({"w": noted})))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("kind", ["dcp", "torch"])
def test_dcp_load_builds_only_what_it_asks_for(kind, tmp_path):
    path, state = samples.write(kind, tmp_path, SAVED), {"model": {"w": torch.zeros(4)}, "step": 0}
    dcp.load(state, storage_reader=Reader(path))
    assert_same(state, {"model": WEIGHTS, "step": 3})

"""`dcp.load` on two gloo ranks from the throttled store, with our reader and with torch's."""

import functools
import shutil

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

from benchmarks import contenders, sharded
from benchmarks.measuring import take_turns
from benchmarks.sections import Section

_URI = "s3://bucket/dcp"


def _ours(model, source):
    from shardload.dcp import Reader

    contenders.shardload_load(source)  # imports s3fs, as making the peers' readers does
    reader = Reader(_URI, storage_options=source.options)
    return lambda: dcp.load(model.state_dict(), storage_reader=reader)


def _fsspec(model, source):
    reader = FsspecReader(_URI, **source.options)
    return lambda: dcp.load(model.state_dict(), storage_reader=reader)


CONTENDERS = {
    "Reader (shardload.dcp)": _ours,
    "FsspecReader, its fastest cache": sharded._dcp,
    "FsspecReader, defaults": _fsspec,
}


def run(stage, repeats):
    source, folder = stage.source("s3", "1gb.pt"), stage.bucket.folder / "dcp"
    shutil.rmtree(folder, ignore_errors=True)
    sharded.on_two_ranks(stage, None, sharded._convert, stage.bucket.folder / "1gb.pt")
    stage.callback(shutil.rmtree, folder, ignore_errors=True)

    def once(contender, checkout):
        stage.take_counts("s3")
        arguments = contender, source, stage.digests["1gb.pt"]
        by_rank = sharded.on_two_ranks(stage, checkout, sharded._trial, *arguments)
        worst = {key: max(figures[key] for figures in by_rank) for key in by_rank[0]}
        worst["cpu_s"] = sum(figures["cpu_s"] for figures in by_rank)
        return {**worst, **stage.take_counts("s3"), "size": source.size}

    turns = {label: functools.partial(once, each) for label, each in CONTENDERS.items()}
    return take_turns(stage, repeats, turns)


SECTIONS = [Section("dcp", "dcp.load on 2 ranks, throttled HTTP", run, place=25)]

"""Suites in which one process loads one file."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks import contenders as by
from benchmarks.contenders import MIB
from benchmarks.measuring import trial


class Entry(NamedTuple):
    label: str
    contender: Callable
    file: str = "1gb.pt"
    settings: tuple[dict, ...] = ({},)  # each is tried once, and the fastest is kept


SAFE = "1gb.safetensors"
OURS = Entry("shardload", by.shardload_load)
TORCH = Entry("torch.load", by.torch_load)
LOCAL = [
    OURS,
    TORCH,
    Entry("safetensors", by.safetensors_load, SAFE, ({}, {"backend": "pread"})),
    Entry("Run:ai Model Streamer", by.runai_load, SAFE, ({}, {"FS_STRATEGY": "sync_buffered"})),
]
MAPPED = [
    Entry("shardload, mmap", by.shardload_load, settings=({"mmap": True},)),
    Entry("torch.load, mmap", by.torch_load, settings=({"mmap": True},)),
]
REMOTE = [
    OURS,
    TORCH._replace(settings=({}, {"block_size": 256 * MIB})),
    Entry(
        "bare sockets", by.bare_sockets, settings=tuple({"connections": n} for n in (2, 8, 32, 96))
    ),
]
S3 = [
    *REMOTE,
    Entry("safetensors", by.safetensors_load, SAFE),
    Entry(
        "s3torchconnector",
        by.s3torchconnector_load,
        settings=({}, {"throughput_target_gbps": 100}, {"part_size": 32 * MIB}),
    ),
    Entry(
        "Run:ai Model Streamer",
        by.runai_load,
        SAFE,
        (
            {},
            {"OBJ_CONCURRENCY": 2},
            {"CHUNK_BYTESIZE": 32 * MIB},
            {"OBJ_CONCURRENCY": 2, "CHUNK_BYTESIZE": 32 * MIB},
        ),
    ),
]
LARGE = [
    OURS._replace(label="shardload, 1 GB"),
    Entry("shardload, 10 GB", by.shardload_load, "10gb.pt"),
    Entry("shardload verify, 10 GB", by.shardload_verify, "10gb.pt"),
]
MANY = [
    OURS._replace(file="many.pt"),
    TORCH._replace(file="many.pt"),
    Entry("shardload plan, 1,024 ranks", by.shardload_plan, "many.pt"),
]
BIG_ENDIAN = Entry("shardload, big-endian", by.shardload_load, "big-endian.pt")

SUITES = {
    "disk": ("disk", [*LOCAL, BIG_ENDIAN, *MAPPED]),
    "cold-disk": ("cold disk", LOCAL),
    "s3": ("s3", [*S3, BIG_ENDIAN]),
    "gcs": ("gs", REMOTE),
    "minio": ("minio", S3),
    "minio-tls": ("minio-tls", S3),
    "many": ("disk", MANY),
    "many-s3": ("s3", MANY[:1]),
    "large": ("s3", LARGE),
}


def run(stage, suite, repeats):
    store, entries = SUITES[suite]
    if suite.endswith("disk"):  # these trials are short, so one hiccup of the machine doubles them
        repeats *= 3

    def once(entry, settings):
        source = stage.source(store, entry.file)
        stage.set_cache(store, entry.file)
        stage.take_counts(store)
        figures = trial(entry.contender, source, settings, stage.digests[entry.file])
        print(f"{suite}: {entry.label} {settings or ''} {figures['seconds']:.3f} s", flush=True)
        return {**figures, **stage.take_counts(store), "size": source.size, "settings": settings}

    def best(entry):
        if len(entry.settings) == 1:
            return entry.settings[0]
        return min(entry.settings, key=lambda settings: once(entry, settings)["seconds"])

    chosen = [(entry, best(entry)) for entry in entries]
    results = {entry.label: [] for entry in entries}
    for _ in range(repeats):
        for entry, settings in chosen:
            results[entry.label].append(once(entry, settings))
    return results

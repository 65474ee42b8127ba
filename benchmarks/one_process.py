"""Sections in which one process loads one file."""

import functools
import shutil
from collections.abc import Callable
from typing import NamedTuple

from benchmarks import contenders as by
from benchmarks import prototypes
from benchmarks.contenders import MIB
from benchmarks.measuring import take_turns, trial
from benchmarks.sections import Section

RUNAI, BUSY = "Run:ai Model Streamer", ", beside a busy thread"
LATER, STREAM, PROTOTYPE = ", a later load", "shardload stream", "prototype"
NATIVE, PLAIN_NATIVE = "tuned native loop", "plain native loop"
SAFE = "1gb.safetensors"


class Entry(NamedTuple):
    label: str
    contender: Callable
    file: str = "1gb.pt"
    settings: tuple[dict, ...] = ({},)  # the first won when `--tune` last tried them all
    busy: bool = False
    later: bool = False


def beside_busy_thread(entry):
    return entry._replace(label=entry.label + BUSY, busy=True)


def later(entry):
    return entry._replace(label=entry.label + LATER, later=True)


def native(first, label=NATIVE, **settings):
    counts = dict.fromkeys((first, 2, 8, 32, 96))
    return Entry(
        label, by.native_loop, settings=tuple({"connections": n, **settings} for n in counts)
    )


def best_first(first, others):
    return first, *(settings for settings in others if settings != first)


def runai(first, others, contender=by.runai_load):
    return Entry(RUNAI, contender, SAFE, best_first(first, others))


def prototype(contender, threads, label=PROTOTYPE, **settings):
    counts = best_first(threads, (2, 4, 8, 16))
    return Entry(label, contender, settings=tuple({"threads": n, **settings} for n in counts))


FEW, LARGE_CHUNKS = {"OBJ_CONCURRENCY": 2}, {"CHUNK_BYTESIZE": 32 * MIB}
RUNAI_REMOTE = ({}, FEW, LARGE_CHUNKS, FEW | LARGE_CHUNKS)
BUFFERED, TWO_THREADS = {"FS_STRATEGY": "sync_buffered"}, {"CONCURRENCY": 2}
RUNAI_LOCAL = ({}, BUFFERED, BUFFERED | TWO_THREADS, {"FS_STRATEGY": "io_uring_buffered"})
# Under a limit the streamer uses its buffers again, which suits a consumer that keeps no tensor.
LIMITS = ({}, {"MEMORY_LIMIT": 256 * MIB}, {"MEMORY_LIMIT": 128 * MIB})
RUNAI_LOCAL_INTO = [settings | limit for settings in RUNAI_LOCAL[:3] for limit in LIMITS]
RUNAI_REMOTE_INTO = [settings | limit for settings in RUNAI_REMOTE for limit in LIMITS[:2]]
MAPPED, PREAD = {"mmap": True}, {"backend": "pread"}

OURS = Entry("shardload", by.shardload_load)
BIG_ENDIAN = Entry("shardload, big-endian", by.shardload_load, "big-endian.pt")
TORCH = Entry("torch.load", by.torch_load)
REMOTE_TORCH = TORCH._replace(settings=({}, {"block_size": 256 * MIB}))
SAFETENSORS = Entry("safetensors", by.safetensors_load, SAFE)
CONNECTOR = Entry(
    "s3torchconnector",
    by.s3torchconnector_load,
    settings=({}, {"throughput_target_gbps": 100}, {"part_size": 32 * MIB}),
)

OURS_INTO = Entry("shardload", by.shardload_into)
OURS_STREAM = Entry(STREAM, by.shardload_stream_into)
COLD_INTO = [
    OURS_INTO,
    OURS_STREAM,
    runai({}, RUNAI_LOCAL_INTO, by.runai_into),
    Entry("safetensors", by.safetensors_into, SAFE, ({}, PREAD)),
    Entry("torch.load", by.torch_into, settings=(MAPPED, {})),
    prototype(prototypes.into_model, 8, direct=True),
    prototype(prototypes.into_nothing, 8, f"{PROTOTYPE}, no copy", direct=True),
    prototype(prototypes.streamed, 8, f"{PROTOTYPE} of a stream", direct=True),
]
WARM_INTO = [
    OURS_INTO,
    OURS_STREAM,
    runai(BUFFERED | LIMITS[1], RUNAI_LOCAL_INTO, by.runai_into),
    Entry("safetensors", by.safetensors_into, SAFE, ({}, PREAD)),
    Entry("torch.load", by.torch_into, settings=(MAPPED, {})),
    prototype(prototypes.into_model, 2),
    prototype(prototypes.into_nothing, 2, f"{PROTOTYPE}, no copy"),
    prototype(prototypes.streamed, 2, f"{PROTOTYPE} of a stream"),
]
REMOTE_INTO = [OURS_INTO, runai(LARGE_CHUNKS | LIMITS[1], RUNAI_REMOTE_INTO, by.runai_into)]
HTTPS_INTO = [
    *REMOTE_INTO,
    *map(later, REMOTE_INTO),
    OURS_STREAM,
    REMOTE_TORCH._replace(contender=by.torch_into),
]
HTTPS = [
    OURS,
    runai(FEW, RUNAI_REMOTE),
    later(OURS),
    later(runai(FEW, RUNAI_REMOTE)),
    native(32, PLAIN_NATIVE, tuned=False),
    native(32),
    beside_busy_thread(OURS),
    beside_busy_thread(runai(FEW, RUNAI_REMOTE)),
    *(REMOTE_TORCH, SAFETENSORS, CONNECTOR),
]
MINIO_TLS = [OURS, runai(FEW | LARGE_CHUNKS, RUNAI_REMOTE), native(8), REMOTE_TORCH]
MINIO = [OURS, runai(FEW | LARGE_CHUNKS, RUNAI_REMOTE), native(2)]
S3 = [OURS, runai(FEW, RUNAI_REMOTE), native(96), BIG_ENDIAN]
WARM = [
    OURS,
    runai(BUFFERED | TWO_THREADS, RUNAI_LOCAL),
    TORCH,
    SAFETENSORS._replace(settings=({}, PREAD)),
    prototype(prototypes.into_new_memory, 2),
]
COLD = [
    OURS,
    runai({}, RUNAI_LOCAL),
    TORCH,
    SAFETENSORS._replace(settings=(PREAD, {})),
    prototype(prototypes.into_new_memory, 8, direct=True),
]
VARIANTS = [
    BIG_ENDIAN,
    Entry("shardload, mmap", by.shardload_load, settings=({"mmap": True},)),
    Entry("torch.load, mmap", by.torch_load, settings=({"mmap": True},)),
]
MANY = [
    OURS._replace(file="many.pt"),
    TORCH._replace(file="many.pt"),
    Entry("shardload plan, 1,024 ranks", by.shardload_plan, "many.pt"),
]
LARGE = [
    Entry("shardload", by.shardload_load, "10gb.pt"),
    Entry("shardload verify", by.shardload_verify, "10gb.pt"),
]


def run(store, entries, stage, repeats):
    def once(entry, settings, checkout=None):
        source = stage.source(store, entry.file)
        stage.set_cache(store, entry.file)
        stage.take_counts(store)
        expected = stage.digests[entry.file]
        how = {"busy": entry.busy, "later": entry.later, "checkout": checkout}
        figures = trial(entry.contender, source, settings, expected, **how)
        counts = {} if entry.later else stage.take_counts(store)  # they would be of both loads
        return {**figures, **counts, "size": source.size, "settings": settings}

    def seconds(entry, settings):
        found = min(once(entry, settings)["seconds"] for _ in range(2))
        print(f"{entry.label} with {settings}: {found:.3f} s", flush=True)
        return found

    def best(entry):
        if stage.tunes and len(entry.settings) > 1 and stage.wants(entry.label):
            return min(entry.settings, key=functools.partial(seconds, entry))
        return entry.settings[0]

    entries = [e for e in entries if e.contender is not by.native_loop or shutil.which("cc")]
    turns = {entry.label: functools.partial(once, entry, best(entry)) for entry in entries}
    return take_turns(stage, repeats, turns)


def section(name, title, store, entries, repeats, place):
    needs = {"https": ("nginx",), "minio": ("minio",), "minio-tls": ("minio",)}.get(store, ())
    return Section(name, title, functools.partial(run, store, entries), repeats, needs, place)


SECTIONS = [
    section("into-cold", "Into a model, cold disk", "cold disk", COLD_INTO, 5, 0),
    section("into-warm", "Into a model, warm disk", "disk", WARM_INTO, 5, 0),
    section("into-https", "Into a model, throttled HTTPS", "https", HTTPS_INTO, 5, 0),
    section("https", "Throttled HTTPS", "https", HTTPS, 5, 1),
    section("minio-tls", "MinIO over HTTPS", "minio-tls", MINIO_TLS, 5, 2),
    section("cold-disk", "Local disk, cold", "cold disk", COLD, 5, 3),
    section("disk", "Local disk, warm", "disk", WARM, 5, 4),
    section("disk-variants", "Local disk, warm: big-endian and mapped", "disk", VARIANTS, 3, 5),
    section("s3", "Throttled HTTP, as S3", "s3", S3, 3, 10),
    section("gcs", "Throttled HTTP, as GCS", "gs", [OURS, native(96)], 3, 11),
    section("minio", "MinIO over HTTP", "minio", MINIO, 3, 12),
    section("many", "100,000 tensors of 1 KiB, warm disk", "disk", MANY, 2, 30),
    section("many-s3", "100,000 tensors of 1 KiB, throttled HTTP", "s3", MANY[:1], 2, 31),
    section("large", "10 GB, throttled HTTP", "s3", LARGE, 2, 90),
]

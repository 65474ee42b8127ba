"""A model's folder from a bucket onto the disk: `snapshot`, against boto3's download."""

import functools
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measuring import in_fresh_process, measure, take_turns, warm_memory
from benchmarks.sections import Section

_MIB = 1 << 20
_WEIGHTS, _SMALL_FILES = "1gb.safetensors", {"config.json": 1000, "tokenizer.json": 2 * _MIB}
# The fastest of `_TRIED`, which --tune goes through.
_BEST = {"max_concurrency": 16, "multipart_chunksize": 32 * _MIB, "io_chunksize": 4 * _MIB}
_TRIED = [
    {"max_concurrency": threads, "multipart_chunksize": part * _MIB, "io_chunksize": block}
    for threads, part in ((16, 32), (32, 16), (32, 32), (64, 16))
    for block in (_MIB, 4 * _MIB, 8 * _MIB)
]


def _shardload(options, folder, *, is_there=False):
    import s3fs  # noqa: F401 - no contender's imports are timed

    import shardload

    config = shardload.Config(cache_dir=folder)
    take = functools.partial(
        shardload.snapshot, "s3://bucket/model", storage_options=options, config=config
    )
    if is_there:
        take()
    return take


def _boto3(options, folder, *, syncs=False, **settings):
    import boto3
    from boto3.s3.transfer import TransferConfig
    from botocore.config import Config

    def download():
        client = boto3.client(
            "s3",
            endpoint_url=options["endpoint_url"],
            aws_access_key_id=options["key"],
            aws_secret_access_key=options["secret"],
            config=Config(max_pool_connections=settings["max_concurrency"] + 8),
            **options["client_kwargs"],
        )
        # Its CRT client takes no endpoint, so it cannot be measured here.
        transfer = TransferConfig(preferred_transfer_client="classic", **settings)

        def fetch(listed):
            path = folder / listed["Key"].removeprefix("model/")
            client.download_file("bucket", listed["Key"], str(path), Config=transfer)
            if syncs:
                with path.open("rb") as file:
                    os.fsync(file.fileno())

        listing = client.list_objects_v2(Bucket="bucket", Prefix="model/")
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(fetch, listing["Contents"]))
        return folder

    return download


def _trial(contender, options, original, settings, began):
    from shardload._snapshot.inventory import crc_of

    with tempfile.TemporaryDirectory(dir=original.parents[1]) as folder:
        call = contender(options, Path(folder), **settings)
        warm_memory(1200 * _MIB, began)
        copy, figures = measure(call)
        if any(crc_of(path) != crc_of(copy / path.name) for path in original.iterdir()):
            raise AssertionError("a contender got a file wrong")
    os.sync()  # or the next trial would share the disk with this one's writes
    return figures | {"size": sum(path.stat().st_size for path in original.iterdir())}


def _write_model(stage):
    stage.source("disk", _WEIGHTS)
    shutil.rmtree(folder := stage.bucket.folder / "model", ignore_errors=True)
    folder.mkdir()
    os.link(stage.bucket.folder / _WEIGHTS, folder / "model.safetensors")
    for name, size in _SMALL_FILES.items():
        (folder / name).write_bytes(os.urandom(size))
    objects = "".join(
        f"<Contents><Key>model/{path.name}</Key><Size>{path.stat().st_size}</Size></Contents>"
        for path in folder.iterdir()
    )
    (stage.folder / "bucket.listing").write_text(f"<ListBucketResult>{objects}</ListBucketResult>")
    stage.set_cache("https", _WEIGHTS)
    return folder


def run(stage, repeats):
    folder, options = _write_model(stage), stage.nginx.storage_options

    def once(contender, settings, checkout):
        arguments = contender, options, folder, settings, time.monotonic()
        figures = in_fresh_process(_trial, *arguments, checkout=checkout)
        counts = stage.take_counts("https")
        return figures | ({} if "is_there" in settings else counts) | {"settings": settings}

    def seconds_with(settings):
        print(settings, f"{(seconds := once(_boto3, settings, None)['seconds']):.3f} s", flush=True)
        return seconds

    best = min(_TRIED, key=seconds_with) if stage.tunes else _BEST
    contenders = {
        "shardload snapshot": (_shardload, {}),
        "boto3": (_boto3, best),
        "boto3, then fsync": (_boto3, best | {"syncs": True}),
        "shardload snapshot, already there (no load)": (_shardload, {"is_there": True}),
    }
    turns = {label: functools.partial(once, *given) for label, given in contenders.items()}
    return take_turns(stage, repeats, turns)


SECTIONS = [
    Section("snapshot", "1 GB onto the disk, throttled HTTPS", run, 5, needs=("nginx",), place=48)
]

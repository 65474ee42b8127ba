"""`shardload bench`: times settings on the user's own store."""

import time
from dataclasses import asdict, replace
from typing import Any

from shardload._api.options import load_options
from shardload._base.config import MIB, Config
from shardload._base.errors import MismatchError
from shardload._base.text import format_size
from shardload._distributed.channel import Channel
from shardload._read import checkpoint

_SIZES = (4 * MIB, 16 * MIB, 64 * MIB)
_DISK_THREADS, _CONNECTIONS = (2, 4, 8, 16), (8, 16, 32, 64, 128)
_REPEATS = 2
# A smaller gain than this is usually noise, and the automatic settings adapt to other files.
_WORTHWHILE = 1.05


def run(uri: str, sample_bytes: int, options: dict[str, Any], config: Config) -> dict[str, Any]:
    asked = load_options(
        uri, storage_options=options, byteorder=None, weights_only=False, config=config
    )
    manifest = checkpoint.run(asked, Channel(), lambda opened: opened.manifest, head_start=None)
    sample, nbytes = [], 0
    for index, record in enumerate(manifest.records):
        if nbytes < sample_bytes:
            sample.append(index)
            nbytes += record.nbytes
    if not nbytes:
        raise MismatchError(f"{manifest.uri} has no tensor data to time. Use another checkpoint.")

    def timed(opened: checkpoint.Checkpoint) -> float:
        began = time.perf_counter()
        opened.verify(sample)
        return nbytes / (time.perf_counter() - began)

    def rate(chunk_bytes: int | None, concurrency: int | None) -> float:
        tuned = replace(config, chunk_bytes=chunk_bytes, concurrency=concurrency, cache_dir=None)
        return checkpoint.run(replace(asked, config=tuned), Channel(), timed, head_start=None)

    rates: dict[tuple[int | None, int | None], float] = {}

    def best_of(settings: list[tuple[Any, Any]]) -> tuple[Any, Any]:
        for setting in settings * _REPEATS:
            rates[setting] = max(rates.get(setting, 0.0), rate(*setting))
        return max(settings, key=rates.__getitem__)

    # One setting at a time: a full grid would read the sample dozens of times.
    counts = _DISK_THREADS if manifest.store.is_local else _CONNECTIONS
    _, count = best_of([(None, count) for count in (None, *counts)])
    best = best_of([(size, count) for size in (None, *_SIZES)])
    chunk_bytes, concurrency = (
        best if rates[best] > _WORTHWHILE * rates[None, None] else (None, None)
    )
    kept = {k: v for k, v in asdict(config).items() if v != getattr(Config(), k)}
    return {
        "uri": manifest.uri,
        "sample_bytes": nbytes,
        "trials": [
            {"chunk_bytes": size, "concurrency": threads, "bytes_per_second": round(speed)}
            for (size, threads), speed in rates.items()
        ],
        "config": {**kept, "chunk_bytes": chunk_bytes, "concurrency": concurrency},
    }


def show(described: dict[str, Any]) -> None:
    """All but the settings are comments, so that the output is itself a config file."""
    print(f"# {described['uri']}: {format_size(described['sample_bytes'])} a trial, one process")
    print(f"# {'chunk_bytes':>11}  {'concurrency':>11}  {'MB/s':>6}")
    for trial in described["trials"]:
        size = format_size(trial["chunk_bytes"]) if trial["chunk_bytes"] else "auto"
        speed = trial["bytes_per_second"] / 1e6
        print(f"# {size:>11}  {trial['concurrency'] or 'auto':>11}  {speed:6.0f}")
    for name, value in described["config"].items():
        print(f"{name}: {'auto' if value is None else value}")

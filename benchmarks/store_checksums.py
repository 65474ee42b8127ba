"""What checking S3's checksum adds to a load of safetensors."""

import base64
import statistics
from pathlib import Path

import shardload
from benchmarks.measuring import in_fresh_process, measure
from benchmarks.nginx import Nginx
from benchmarks.sections import Section
from shardload._demo.store import BYTES_PER_S, LATENCY_S
from tests.support.bucket import DIGESTS

_NAME = "1gb.safetensors"


def _trial(store, checksum):
    reports = []
    options = {"storage_options": store.storage_options, "on_report": reports.append}
    _, figures = measure(
        lambda: shardload.load(f"s3://bucket/{_NAME}", checksum=checksum, **options)
    )
    assert reports[0].checksum == ("verified" if checksum else "off")
    return figures | {"requests": store.take_counts()["requests"] - reports[0].retries}


def _pairs(folder, kind, repeats):
    """Loads with and without the check, which take turns to go first."""
    digest = DIGESTS[kind](Path(folder, "bucket", _NAME).read_bytes())
    headers = {f"x-amz-checksum-{kind}": base64.b64encode(digest).decode()}
    with Nginx(folder, LATENCY_S, BYTES_PER_S, headers) as store:
        _trial(store, True)  # makes the client, and warms the memory
        turns = [(n % 2 == 0, n % 2 == 1) for n in range(repeats)]
        return [{checksum: _trial(store, checksum) for checksum in turn} for turn in turns]


def _row(kind, pairs):
    def both(key, form):
        medians = (statistics.median(pair[on][key] for pair in pairs) for on in (False, True))
        return " and ".join(format(median, form) for median in medians)

    ratios = [pair[True]["seconds"] / pair[False]["seconds"] for pair in pairs]
    return {
        "Checksum": kind,
        "Time over `checksum=False`": f"{statistics.median(ratios):.2f}",
        "Range of the pairs": f"{min(ratios):.2f} to {max(ratios):.2f}",
        "Seconds, off and on": both("seconds", ".2f"),
        "CPU seconds": both("cpu_s", ".2f"),
        "Requests, less retries": both("requests", ".0f"),
    }


def run(stage, repeats):
    stage.source("disk", _NAME)
    kinds = ("CRC64NVME", "CRC32C", "CRC32")
    return [_row(kind, in_fresh_process(_pairs, stage.folder, kind, repeats)) for kind in kinds]


SECTIONS = [
    Section("checksums", "S3's checksums, throttled HTTPS", run, 5, needs=("nginx",), place=45)
]

"""What checking S3's checksum adds to a load of safetensors."""

import base64
import functools
import statistics

from benchmarks import contenders
from benchmarks.measuring import take_turns, trial
from benchmarks.nginx import Nginx
from benchmarks.sections import Section
from shardload._demo.store import BYTES_PER_S, LATENCY_S
from tests.support.bucket import DIGESTS

_NAME, _OFF = "1gb.safetensors", "None: `checksum=False`"


def _load(source, checksum):
    import shardload

    def check(report):
        assert report.checksum == ("verified" if checksum else "off")

    contenders.shardload_load(source)
    options = {"storage_options": source.options, "checksum": checksum, "on_report": check}
    return functools.partial(shardload.load, source.uri, **options)


def run(stage, repeats):
    def serving(kind):
        digest = DIGESTS[kind]((stage.bucket.folder / _NAME).read_bytes())
        headers = {f"x-amz-checksum-{kind}": base64.b64encode(digest).decode()}
        return stage.enter_context(Nginx(stage.folder, LATENCY_S, BYTES_PER_S, headers))

    def once(store, checksum, checkout):
        there = source._replace(options=store.storage_options)
        figures = trial(
            _load, there, {"checksum": checksum}, stage.digests[_NAME], checkout=checkout
        )
        return figures | store.take_counts()

    source = stage.source("https", _NAME)
    turns = {_OFF: functools.partial(once, stage.nginx, False)}
    for kind in ("CRC64NVME", "CRC32C", "CRC32"):
        turns[kind] = functools.partial(once, serving(kind), True)
    trials = take_turns(stage, repeats, turns, all_are_ours=True)

    def median(label, figure):
        return statistics.median(one[figure] for one in trials[label])

    return [
        {
            "Checksum": label,
            "Trials": str(len(trials[label])),
            "Seconds": f"{median(label, 'seconds'):.2f}",
            "Against none": f"{median(label, 'seconds') / median(_OFF, 'seconds'):.2f}",
            "CPU seconds": f"{median(label, 'cpu_s'):.2f}",
            "Requests": f"{median(label, 'requests'):.0f}",
        }
        for label in turns
    ]


SECTIONS = [
    Section("checksums", "S3's checksums, throttled HTTPS", run, 11, needs=("nginx",), place=45)
]

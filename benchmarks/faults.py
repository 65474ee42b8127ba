"""1 GB from a throttled store that misbehaves. Every trial checks the tensors, as in all suites."""

import shardload
from benchmarks import checkpoints, contenders
from benchmarks.measuring import in_fresh_process, measure, warm_memory

FAULTS = {
    "no faults": {},
    "2% stalls": {"stall": 0.02},
    "10% stalls": {"stall": 0.1},
    "20% errors": {"error": 0.2},
    "20% cut bodies": {"cut": 0.2},
    "10% flipped bits": {"flip": 0.1},
    "5% of each": dict.fromkeys(["stall", "error", "cut", "flip"], 0.05),
}


def _trial(source, expected):
    contenders.shardload_load(source)
    warm_memory(source.size)
    reports = []
    state, figures = measure(
        lambda: shardload.load(source.uri, storage_options=source.options, on_report=reports.append)
    )
    assert (checkpoints.digest(state), reports[0].checksum) == (expected, "verified")
    return {**figures, "retries": reports[0].retries}


def run(stage, repeats):
    results = {}
    try:
        for _ in range(repeats):
            for store in ("s3", "gs"):
                for name, faults in FAULTS.items():
                    stage.bucket.faults = faults
                    source, label = stage.source(store, "1gb.pt"), f"{store}://, {name}"
                    stage.take_counts(store)
                    figures = in_fresh_process(_trial, source, stage.digests["1gb.pt"])
                    figures |= {**stage.take_counts(store), "size": source.size}
                    results.setdefault(label, []).append(figures)
                    print(f"faults: {label} {figures['seconds']:.3f} s", flush=True)
    finally:
        stage.bucket.faults = {}
    return results

"""Writes docs/results.md and its chart from the results."""

import os
from importlib.metadata import version
from pathlib import Path
from statistics import median

import matplotlib.pyplot as plt
import psutil

DOCS = Path(__file__).parents[1] / "docs"
TITLES = {
    "s3": "Throttled S3",
    "gcs": "Throttled GCS",
    "minio-tls": "MinIO over HTTPS",
    "minio": "MinIO over HTTP",
    "disk": "Local disk, warm",
    "cold-disk": "Local disk, cold",
    "sharded": "FSDP2 on 2 ranks, throttled S3",
    "ray": "2 Ray actors, throttled S3",
    "many": "100,000 tensors of 1 KiB, warm disk",
    "many-s3": "100,000 tensors of 1 KiB, throttled S3",
    "large": "10 GB, throttled S3",
    "faults": "shardload on a failing store",
}
PEERS = ("torch.load", "safetensors", "s3torchconnector", "Run:ai Model Streamer")
PACKAGES = (
    "torch",
    "ray",
    "s3fs",
    "gcsfs",
    "safetensors",
    "s3torchconnector",
    "runai-model-streamer",
)


def _median(trials, key="seconds"):
    return median(trial[key] for trial in trials)


def _table(rows):
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, ["---"] * len(headings), *([r.get(h, "") for h in headings] for r in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _row(label, trials):
    gigabytes, first = trials[0]["size"] / 1e9, trials[0]
    rates = sorted(gigabytes / trial["seconds"] for trial in trials)
    row = {"Contender": label, "Seconds": f"{_median(trials):.2f}"}
    if "no load" not in label and "plan" not in label:
        row["GB/s (range)"] = f"{median(rates):.2f} ({rates[0]:.2f} to {rates[-1]:.2f})"
    if "cpu_s" in first:
        row["CPU s/GB"] = f"{_median(trials, 'cpu_s') / gigabytes:.2f}"
        row["Peak MiB"] = f"{_median(trials, 'peak_bytes') / 2**20:,.0f}"
    if "requests" in first:
        row["Requests"] = f"{_median(trials, 'requests'):,.0f}"
        row["Served / file"] = f"{_median(trials, 'bytes') / first['size']:.3f}"
    if "retries" in first:
        row["Retries"] = f"{_median(trials, 'retries'):.0f}"
    if first.get("settings"):
        row["Settings"] = ", ".join(
            f"`{name}={value}`" for name, value in first["settings"].items()
        )
    return row


def _ratios(results):
    for suite in ("s3", "gcs", "minio-tls", "minio", "disk", "cold-disk", "many"):
        if suite not in results:
            continue
        seconds = {label: _median(trials) for label, trials in results[suite].items()}
        ours, peer = seconds["shardload"], min(seconds.keys() & PEERS, key=seconds.get)
        yield {
            "Case": TITLES[suite],
            "Against torch.load": f"{seconds['torch.load'] / ours:.1f}x",
            "Against the fastest peer": f"{seconds[peer] / ours:.2f}x ({peer})",
            "Of bare sockets": f"{seconds['bare sockets'] / ours:.0%}"
            if "bare sockets" in seconds
            else "",
        }


def _chart(results):
    suites = [suite for suite in ("s3", "minio-tls", "disk") if suite in results]
    figure, panels = plt.subplots(len(suites), figsize=(7, 1.9 * len(suites)), squeeze=False)
    for suite, [panel] in zip(suites, panels, strict=True):
        shown = {k: v for k, v in results[suite].items() if k in ("shardload", *PEERS)}
        rates = sorted((t[0]["size"] / 1e9 / _median(t), label) for label, t in shown.items())
        colours = ["#0969da" if label == "shardload" else "#afb8c1" for _, label in rates]
        bars = panel.barh([label for _, label in rates], [rate for rate, _ in rates], color=colours)
        panel.bar_label(bars, fmt="%.2f", padding=3)
        panel.set_title(f"{TITLES[suite]}, GB/s", loc="left", fontweight="bold", fontsize=10)
        panel.set_xticks([])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.tight_layout()
    figure.savefig(DOCS / "speed.png", dpi=110)


def publish(results):
    memory = psutil.virtual_memory().total / 2**30
    parts = [
        "# Benchmark results",
        "`make bench` writes this page. [Performance](performance.md) gives the method.",
        f"Machine: {os.cpu_count()} cores, shared with the servers, and {memory:.0f} GiB. "
        f"Versions: {', '.join(f'{name} {version(name)}' for name in PACKAGES)}.",
        "## Ratios",
        _table(list(_ratios(results))),
    ]
    for suite, title in TITLES.items():
        if suite in results:
            count = len(next(iter(results[suite].values())))
            rows = [_row(*pair) for pair in results[suite].items()]
            parts += [f"## {title}", f"Medians of {count} trials.", _table(rows)]
    if "model" in results:
        parts += ["## 1 TB on many ranks: a model, not a measurement", _table(results["model"])]
    (DOCS / "results.md").write_text("\n\n".join(parts) + "\n")
    if results.keys() & {"s3", "minio-tls", "disk"}:
        _chart(results)

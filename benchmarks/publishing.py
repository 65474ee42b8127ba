"""Writes docs/results.md, its chart and the README's table from the results."""

import json
import os
from importlib.metadata import version
from pathlib import Path
from statistics import median

import matplotlib.pyplot as plt
import psutil

from benchmarks import headline
from benchmarks.measuring import BASELINE
from benchmarks.one_process import BUSY, LATER, NATIVE, PLAIN_NATIVE, PROTOTYPE, RUNAI, STREAM

RESULTS = Path(__file__).with_name("results.json")
DOCS = Path(__file__).parents[1] / "docs"
README = DOCS.parent / "README.md"
CHARTED = ("into-cold", "into-warm", "https")
PEERS = ("torch.load", "safetensors", "s3torchconnector", RUNAI)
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
    row = {"Contender": label, "Trials": str(len(trials)), "Seconds": f"{_median(trials):.2f}"}
    if "no load" not in label and "plan" not in label:
        row["GB/s (range)"] = f"{median(rates):.2f} ({rates[0]:.2f} to {rates[-1]:.2f})"
    if "cpu_s" in first:
        row["CPU s/GB"] = f"{_median(trials, 'cpu_s') / gigabytes:.2f}"
        row["Peak MiB"] = f"{_median(trials, 'peak_bytes') / 2**20:,.0f}"
    if "caller_cpu_s" in first:
        row["Calling thread's CPU s/GB"] = f"{_median(trials, 'caller_cpu_s') / gigabytes:.2f}"
    if "bare_s" in first:
        row["Of bare broadcasts' time"] = f"{_median(trials) / first['bare_s']:.2f}x"
    if "requests" in first:
        row["Requests"] = f"{_median(trials, 'requests'):,.0f}"
        row["Served / file"] = f"{_median(trials, 'bytes') / first['size']:.3f}"
    if "sent_bytes" in first:
        row["Sent / file"] = f"{_median(trials, 'sent_bytes') / first['size']:.4f}"
    if "disk_bytes" in first:
        row["Read from the disk / file"] = f"{_median(trials, 'disk_bytes') / first['size']:.2f}"
    if "retries" in first:
        row["Retries"] = f"{_median(trials, 'retries'):.0f}"
    if first.get("settings"):
        row["Settings"] = ", ".join(
            f"`{name}={value}`" for name, value in first["settings"].items()
        )
    return row


def _ratios(title, trials):
    seconds = {label: _median(found) for label, found in trials.items()}
    ours, peer = seconds["shardload"], min(seconds.keys() & PEERS, key=seconds.get, default=None)
    row = {"Case": title}
    if "torch.load" in seconds:
        row["Against torch.load"] = f"{seconds['torch.load'] / ours:.1f}x"
    if peer:
        row["Against the fastest peer"] = f"{seconds[peer] / ours:.2f}x ({peer})"
        cpu = _median(trials["shardload"], "cpu_s") / _median(trials[peer], "cpu_s")
        row["CPU, of that peer's"] = f"{cpu:.2f}x"
    if {"shardload" + LATER, RUNAI + LATER} <= seconds.keys():
        row["A later load"] = f"{seconds[RUNAI + LATER] / seconds['shardload' + LATER]:.2f}x"
    if {STREAM, RUNAI} <= seconds.keys():
        row["`stream`, against the streamer"] = f"{seconds[RUNAI] / seconds[STREAM]:.2f}x"
    for label in (PROTOTYPE, PLAIN_NATIVE, NATIVE):
        if label in seconds:
            row[f"Of the {label}"] = f"{seconds[label] / ours:.0%}"
    if f"shardload{BUSY}" in seconds:
        row["Kept beside a busy thread"] = f"{ours / seconds[f'shardload{BUSY}']:.0%}"
    return row


def _compares(result):
    return isinstance(result, dict) and "shardload" in result and result.keys() & {*PEERS, NATIVE}


def section_text(section, result):
    rows = [_row(*pair) for pair in result.items()] if isinstance(result, dict) else result
    return f"## {section.title}\n\n{_table(rows)}"


def against_peers(section, result):
    """A line for each ratio of the section."""
    if _compares(result):
        _, *ratios = _ratios(section.title, result).items()
        yield from (f"  {heading}: {ratio}" for heading, ratio in ratios)


def against_baseline(result):
    """A line for each contender that also ran from the other checkout."""
    for label, ours in result.items():
        if theirs := result.get(label + BASELINE):
            line = f"  {label}: {_median(theirs) / _median(ours):.2f}x the baseline's speed"
            if "peak_bytes" in ours[0]:
                more = (_median(ours, "peak_bytes") - _median(theirs, "peak_bytes")) / 2**20
                line += f", {_median(ours, 'cpu_s') / _median(theirs, 'cpu_s'):.2f}x its CPU"
                line += f", {more:+.0f} MiB"
            yield line


def _chart(sections, results):
    suites = [suite for suite in CHARTED if suite in results]
    figure, panels = plt.subplots(len(suites), figsize=(7, 1.9 * len(suites)), squeeze=False)
    for suite, [panel] in zip(suites, panels, strict=True):
        shown = {k: v for k, v in results[suite].items() if k in ("shardload", *PEERS)}
        rates = sorted((t[0]["size"] / 1e9 / _median(t), label) for label, t in shown.items())
        colours = ["#0969da" if label == "shardload" else "#afb8c1" for _, label in rates]
        bars = panel.barh([label for _, label in rates], [rate for rate, _ in rates], color=colours)
        panel.bar_label(bars, fmt="%.2f", padding=3)
        panel.set_title(
            f"{sections[suite].title}, GB/s", loc="left", fontweight="bold", fontsize=10
        )
        panel.set_xticks([])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.tight_layout()
    figure.savefig(DOCS / "speed.png", dpi=110)


def publish(sections, name, result):
    """Replace one section's figures. The baseline's are not kept."""
    if isinstance(result, dict):
        result = {label: found for label, found in result.items() if not label.endswith(BASELINE)}
    known = {**(json.loads(RESULTS.read_text()) if RESULTS.exists() else {}), name: result}
    results = {name: known[name] for name in sections if name in known}
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
    memory = psutil.virtual_memory().total / 2**30
    parts = [
        "# Benchmark results",
        "`make bench` writes this page. [Performance](performance.md) gives the method.",
        f"Machine: {os.cpu_count()} cores, shared with the servers, and {memory:.0f} GiB. "
        f"Versions: {', '.join(f'{name} {version(name)}' for name in PACKAGES)}.",
        "## Ratios",
        _table([_ratios(sections[n].title, r) for n, r in results.items() if _compares(r)]),
        "The tables below give medians.",
        *(section_text(sections[name], result) for name, result in results.items()),
    ]
    (DOCS / "results.md").write_text("\n\n".join(parts) + "\n")
    if name in CHARTED:
        _chart(sections, results)
    README.write_text(headline.replaced(README.read_text(), _table(headline.rows(results))))

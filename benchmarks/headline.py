"""The README's table of ratios."""

import sys
from statistics import median

from benchmarks.measuring import FEWEST_QUOTED_TRIALS
from benchmarks.one_process import LATER, RUNAI, STREAM

_START, _END = "<!-- make bench writes this table -->", "<!-- end of the table -->"
_OURS = "shardload"
_PEERS = {"torch.load": "`torch.load`", "safetensors": "safetensors", RUNAI: RUNAI}
# The title, the section, our contender, and what the peers' labels end with.
_CASES = [
    ("Into a model, cold disk", "into-cold", _OURS, ""),
    ("Into a model, warm disk", "into-warm", _OURS, ""),
    ("Into a model by `stream`, cold disk", "into-cold", STREAM, ""),
    ("Into a model by `stream`, warm disk", "into-warm", STREAM, ""),
    ("Into a model, throttled HTTPS: a process's first load", "into-https", _OURS, ""),
    ("The same, a later load", "into-https", _OURS + LATER, LATER),
    ("Into an FSDP2 model on two ranks, throttled HTTP", "sharded", _OURS, " on every rank"),
    ("New tensors, throttled HTTPS: a process's first load", "https", _OURS, ""),
    ("The same, a later load", "https", _OURS + LATER, LATER),
    ("New tensors, MinIO over HTTPS: a first load", "minio-tls", _OURS, ""),
    ("New tensors, cold disk", "cold-disk", _OURS, ""),
    ("New tensors, warm disk", "disk", _OURS, ""),
    ("Two running Ray actors, throttled HTTP", "ray", f"{_OURS}, running actors", " in each actor"),
]


def _median(trials, key):
    return median(trial[key] for trial in trials)


def _row(title, trials, ours, suffix):
    row = dict.fromkeys([f"Against {name}" for name in _PEERS.values()], "")
    for peer, name in _PEERS.items():
        if not (theirs := trials.get(peer + suffix)):
            continue
        if min(len(ours), len(theirs)) < FEWEST_QUOTED_TRIALS:
            why = f"each side needs {FEWEST_QUOTED_TRIALS} trials; run that section again"
            print(f"Left out of the README: {title}, against {peer}: {why}", file=sys.stderr)
            continue
        ratio = _median(theirs, "seconds") / _median(ours, "seconds")
        row[f"Against {name}"] = f"{ratio:.{2 if ratio < 2 else 1 if ratio < 10 else 0}f}x"
        if peer == RUNAI:
            cpu = _median(ours, "cpu_s") / _median(theirs, "cpu_s")
            row["CPU per GB, of the streamer's"] = f"{cpu:.2f}x"
    return {"1 GB, checksums on": title, **row} if any(row.values()) else None


def rows(results):
    """The cases that `results` holds. A ratio that rests on too few trials is left out."""
    found = (
        _row(title, results[section], results[section][label], suffix)
        for title, section, label, suffix in _CASES
        if label in results.get(section, ())
    )
    return [row for row in found if row]


def replaced(readme, table):
    before, _, rest = readme.partition(_START)
    _, end, after = rest.partition(_END)
    if not end:
        raise ValueError(f"README.md needs the lines {_START} and {_END} around its speed table")
    return f"{before}{_START}\n\n{table}\n\n{_END}{after}"

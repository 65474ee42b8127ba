"""What a kill would leave of a trainer's folder, at each moment of its saves."""

import contextlib
import functools
import os
import shutil
import sys
import tempfile
import threading
from pathlib import Path

import torch

import shardload

_CHANGES = {"open", "os.mkdir", "os.rename", "os.remove", "os.symlink"}


def sizes(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.stat().st_size for path in files}


def watch(root):
    """From now on, copy a run's folder in `root` before this process changes anything in it."""
    busy, seen = threading.local(), {}

    def copy(path):
        if getattr(busy, "is_set", False) or not str(path).startswith(f"{root}/"):
            return
        busy.is_set, name = True, Path(path).relative_to(root).parts[0]
        with contextlib.suppress(OSError):  # another rank has renamed a file
            state = sizes(root / name), set((root / name).rglob("*"))
            if state[1] and seen.get(name) != state:
                seen[name] = state
                (kept := root / ".moments" / name).mkdir(parents=True, exist_ok=True)
                shutil.copytree(root / name, draft := f"{tempfile.mkdtemp(dir=kept)}/draft")
                os.rename(draft, Path(draft).with_name("run"))
        busy.is_set = False

    @functools.wraps(save := torch.save)
    def saving(value, file, *arguments, **keywords):  # it opens the file in C++
        copy(file)
        save(value, file, *arguments, **keywords)

    def audit(event, arguments):
        if event in _CHANGES:
            copy(arguments[0])

    torch.save = saving
    sys.addaudithook(audit)


def check_every_moment(root, run, older, newer, marks=()):
    """Until `newer` and the run's `marks` are as they end up, `older` is the latest step.

    Returns at how many moments it was.
    """
    final, count = root / run, 0

    def is_final(moment, step):
        return (moment / step).exists() and _contents(moment / step) == _contents(final / step)

    for moment in (root / ".moments" / run).glob("*/run"):
        if is_final(moment, older) and is_final(moment, newer):
            is_marked = all(is_final(moment, mark) for mark in marks)
            assert shardload.latest(moment) == str(moment / (newer if is_marked else older))
        elif is_final(moment, older) and (moment / newer).exists():
            assert shardload.latest(moment) == str(moment / older), sizes(moment)
            count += 1
    assert shardload.latest(final) == str(final / newer)
    return count


def check_every_cut(run, older, newer, unread=(), merged=()):
    """Whichever file of `newer` is missing, empty or cut short, `older` is the latest step.

    But the `merged` files, which only repeat what the step's shards hold, may be missing.
    """
    step = run / newer
    for path in [step / name for name in sizes(step)] or [step]:
        if path.name not in unread:
            whole = path.read_bytes()
            for left in (whole[: len(whole) // 2], b"", None):
                path.unlink() if left is None else path.write_bytes(left)
                wanted = newer if left is None and path.name in merged else older
                assert shardload.latest(run) == str(run / wanted), (path, left and len(left))
                assert wanted == older or shardload.load(step)
            path.write_bytes(whole)


def _contents(path):
    if path.is_file():
        return path.read_bytes()
    return {name: (path / name).read_bytes() for name in sizes(path)}

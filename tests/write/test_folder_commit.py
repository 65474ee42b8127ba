"""A folder holds one whole checkpoint after each step of a commit, whatever happens next."""

import contextlib
import itertools
import json
import shutil

import pytest
import safetensors.torch
import torch

import shardload
from shardload._formats.hugging_face.hf_shards import INDEX, LONE_FILE, ShardEntry, index
from shardload._hosts.transformers.saved_folder import SavedFolder
from shardload._storage.location import Location
from shardload._storage.sink import Sink
from shardload._write import saving
from shardload._write.tensor_files import shares_of
from tests.support.sinks import contents

pytestmark = pytest.mark.filterwarnings("ignore:.*also holds")

NAMES = ["a", "b"]
OLD, OURS, RIVALS = 1, 2, 3


def save(value, shards, uri, overwrite=True, storage_options=None, **settings):
    """The files of `save_pretrained`, which writes one shard as a lone file."""
    entries = [ShardEntry(name, torch.float32, (4,)) for name in NAMES]
    files, small = {LONE_FILE: entries}, {"config.json": b"%d" % value}
    if shards > 1:
        files = {f"model-0000{n}-of-00002.safetensors": [e] for n, e in enumerate(entries, 1)}
        small[INDEX] = index(entries, files)
    shares = shares_of("", {name: torch.full((4,), float(value)) for name in NAMES})
    folder = SavedFolder(str(uri), shares, files, small, overwrite)
    location, config = Location.of(uri, storage_options), shardload.Config(**settings)
    saving.save(lambda: saving.Job(location, config, overwrite, folder), False)


def weights_files(folder):
    """As Transformers chooses them."""
    if (folder / LONE_FILE).exists():
        return {LONE_FILE}
    if (folder / INDEX).exists():
        return set(json.loads((folder / INDEX).read_text())["weight_map"].values())
    return set()


def held(folder):
    if not (files := weights_files(folder)):
        return None
    theirs = {k: v for f in files for k, v in safetensors.torch.load_file(folder / f).items()}
    torch.testing.assert_close(dict(shardload.load(folder)), theirs)
    assert sorted(theirs) == NAMES
    [value] = torch.cat([*theirs.values()]).unique().tolist()
    return value


@contextlib.contextmanager
def at_each_step(action):
    """Calls `action` with a count before and after each change, but not within itself."""
    steps, acting = itertools.count(), []

    def act():
        acting.append(True)
        try:
            action(next(steps))
        finally:
            acting.clear()

    def watched(change):
        def call(*arguments):
            if acting:
                return change(*arguments)
            act()
            change(*arguments)
            return act()

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sink, "each", lambda _, action, items: [*map(action, items)])
        for name in "commit", "remove":
            patch.setattr(Sink, name, watched(getattr(Sink, name)))
        yield steps


def interfering(folder, before, after, interfere, overwrite=True):
    """Saves once for each step, with `interfere` at that step. Yields the save's error."""
    for due in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        if before:
            save(OLD, before, folder)
        error = None
        with at_each_step(lambda step, due=due: step == due and interfere()) as steps:
            try:
                save(OURS, after, folder, overwrite)
            except OSError as caught:
                error = caught
        if next(steps) <= due:
            return
        yield error


LAYOUTS = pytest.mark.parametrize(("before", "after"), [*itertools.product([0, 1, 2], [1, 2])])


@LAYOUTS
def test_a_kill_at_any_step_leaves_the_old_checkpoint_or_the_new(before, after, tmp_path):
    if before:
        save(OLD, before, tmp_path)
    seen = []
    with at_each_step(lambda _: seen.append(held(tmp_path))):
        save(OURS, after, tmp_path)
    assert [value for value, _ in itertools.groupby(seen)] == [OLD if before else None, OURS]
    files, weights = contents(tmp_path), weights_files(tmp_path)
    assert (files.keys() - {INDEX}, files["config.json"]) == ({*weights, "config.json"}, b"2")
    usual = {LONE_FILE, "model-00001-of-00002.safetensors"}
    assert bool(usual & weights) == (before < 2)


@LAYOUTS
def test_after_a_failure_at_any_step_it_is_as_before_or_has_the_new(before, after, tmp_path):
    def fail():
        raise OSError("the disk has gone")

    if before:
        save(OLD, before, tmp_path / "old")
    for error in interfering(folder := tmp_path / "model", before, after, fail):
        if held(folder) != OURS:
            assert "has gone" in str(error)
            assert contents(folder)["config.json"] == b"1" if before else not contents(folder)
            if (before, after) != (1, 2):  # whose index may be in place, behind the lone file
                assert contents(folder).keys() == contents(tmp_path / "old").keys()


@LAYOUTS
@pytest.mark.parametrize("rivals", [1, 2])
def test_another_save_at_any_step_leaves_one_of_the_two(before, after, rivals, tmp_path):
    def twice():  # the second removes the shards of the first
        save(RIVALS, rivals, tmp_path)
        save(RIVALS, rivals, tmp_path)

    for error in interfering(tmp_path, before, after, twice):
        assert held(tmp_path) in ([RIVALS] if error else [OURS, RIVALS])
        assert not error or (before < 2 and "another saver" in str(error))


@pytest.mark.parametrize(("ours", "rivals"), [*itertools.product([1, 2], [1, 2])])
def test_without_overwrite_one_of_two_savers_wins(ours, rivals, tmp_path):
    def rival():
        with contextlib.suppress(FileExistsError):
            save(RIVALS, rivals, tmp_path, overwrite=False)

    for error in interfering(tmp_path, 0, ours, rival, overwrite=False):
        assert held(tmp_path) == (RIVALS if error else OURS)
        assert contents(tmp_path).keys() - {INDEX} == {"config.json", *weights_files(tmp_path)}


def test_shards_stay_while_their_index_may_still_arrive(bucket):
    save(OLD, 2, **bucket.at("m", "s3"))
    bucket.writes.fault = lambda r: (
        r.key.endswith(INDEX) and r.operation in ("commit", "abort") and "error"
    )
    with pytest.raises(shardload.ShardloadError, match="cannot be asked"):
        save(OURS, 2, **bucket.at("m", "s3"), retries=0)
    assert held(folder := bucket.folder / "m") == OLD
    assert len([*folder.glob("*.safetensors")]) == 4

"""What a manager removes, what it leaves, and how its saves fail."""

import os
import shutil
import threading
from unittest import mock

import pytest
import torch

import shardload
from shardload import CheckpointManager, Config
from shardload._runs import listing
from shardload._storage.location import Location
from shardload._storage.sink import Sink
from tests.support.runs import cut, said
from tests.support.sinks import contents, write_all

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def manager(uri, **keywords):
    return CheckpointManager(uri, torch.nn.Linear(2, 2), **keywords)


def saved(steps, uri, **keywords):
    with manager(uri, **keywords) as run:
        run.restore()
        for step in steps:
            run.save(step)
    return run.steps()


def test_keep_goes_by_numbers_and_spans_restarts(tmp_path):
    (tmp_path / "notes.txt").touch()
    assert saved([8, 9, 10], tmp_path) == [8, 9, 10]
    assert saved([], tmp_path, keep=1) == [8, 9, 10]
    assert saved([11, 100], tmp_path, keep=3) == [10, 11, 100]
    assert len(os.listdir(tmp_path)) == 4


def test_a_header_does_not_grow_with_the_steps_or_with_restarts_that_are_gone(tmp_path):
    def ancestors(step):
        return list(torch.load(tmp_path / f"step-{step}.pt")["shardload"]["ancestors"].values())

    saved(range(4), tmp_path)
    saved(range(4, 8), tmp_path)
    assert (ancestors(3), ancestors(7)) == ([], [3])
    assert saved([8, 9], tmp_path, keep=2) == [8, 9]
    assert (ancestors(8), ancestors(9)) == ([3, 7], [7])


def test_a_large_folder_is_not_listed_after_every_save(tmp_path):
    saved([3000], tmp_path)
    for step in range(3000):
        (tmp_path / f"step-{step}.pt").touch()
    with manager(tmp_path) as run:
        run.restore()
        with mock.patch.object(listing, "names_in", wraps=listing.names_in) as names_in:
            for step in range(3001, 3006):
                run.save(step)
    assert names_in.call_count == 1


def test_a_job_that_branched_off_leaves_the_later_steps_of_the_first(tmp_path):
    with manager(tmp_path) as first, manager(tmp_path, keep=1) as second:
        first.save(1)
        first.steps()
        second.restore()
        first.save(2)
        first.steps()
        shutil.copy(tmp_path / "step-1.pt", tmp_path / "step-0.pt")
        second.save(3)
        with pytest.warns(UserWarning, match="another job"):
            assert second.steps() == [0, 2, 3]


def test_the_last_step_may_be_saved_again_after_the_loop(tmp_path):
    with pytest.warns(UserWarning, match="step 1 already"):
        assert saved([0, 1, 1], tmp_path) == [0, 1]
    before = contents(tmp_path)
    with pytest.warns(UserWarning, match="step 1 already"):
        saved([1], tmp_path)  # a run that had finished is started again
    assert contents(tmp_path) == before


def test_keep_leaves_what_has_only_the_number_of_one_of_its_steps(tmp_path):
    saved([1, 2], tmp_path / "other")
    with manager(folder := tmp_path / "run", keep=3) as run:
        for step in (1, 2, 3):
            run.save(step)
    shutil.copy(tmp_path / "other/step-1.pt", folder)
    torch.save({"step": 2}, folder / "step-2.pt")
    assert saved([4], folder, keep=1) == [1, 2, 4]


def test_a_step_that_was_cut_since_does_not_count_as_kept(tmp_path):
    with manager(tmp_path, keep=2) as run:
        run.save(1)
        run.save(2)
        run.steps()
        cut(tmp_path / "step-2.pt")
        run.save(3)
    assert run.steps() == [1, 3]
    assert (tmp_path / "step-2.pt").exists()


def test_nothing_is_removed_unless_the_new_step_is_whole(tmp_path):
    commit = Sink.commit

    def then_cut(*arguments):
        commit(*arguments)
        cut(tmp_path / "step-3.pt")

    saved([1, 2], tmp_path)
    with mock.patch.object(Sink, "commit", then_cut), pytest.warns(UserWarning, match="step 3"):
        assert saved([3], tmp_path, keep=1) == [1, 2]


@pytest.mark.parametrize("scheme", ["file", "s3", "gs"])
def test_two_jobs_neither_remove_nor_overwrite_each_others_steps(scheme, bucket):
    first, second = (manager(**bucket.at("run", scheme), keep=1) for _ in range(2))
    assert first.restore() is second.restore() is None
    with pytest.warns(UserWarning, match="another job has saved") as caught:
        for step, run in enumerate([first, second] * 2):
            with run:
                run.save(step)
    assert (first.steps(), len(said(caught))) == ([2, 3], 3)
    before = contents(bucket.folder)
    first.save(3)
    with pytest.raises(FileExistsError, match="Another job may be saving"):
        first.save(4)
    assert contents(bucket.folder) == before


def test_a_failed_removal_is_a_warning_and_is_made_up_for(bucket):
    with manager(**bucket.at("run"), keep=1) as run:
        run.save(0)
        bucket.writes.fail("delete", "deny")
        run.save(1)
        with pytest.warns(UserWarning, match="still has its old step 0.*access denied"):
            assert run.steps() == [0, 1]
        run.save(2)
    assert run.steps() == [2]


@pytest.mark.parametrize("call", ["save", "steps", "exit"])
def test_a_failed_save_is_raised_once_by_the_next_call_and_can_be_made_again(call, bucket):
    run = manager(**bucket.at("run"), keep=1)
    run.save(0)
    run.steps()
    bucket.writes.fail("commit", "full")
    run.save(1)
    calls = {"save": lambda: run.save(2), "steps": run.steps, "exit": lambda: None}
    with pytest.raises(shardload.ShardloadError, match="the store is full") as raised, run:
        calls[call]()
    assert "background save of step 1" in raised.value.__notes__[-1]
    assert run.steps() == [0]
    run.save(1)
    assert run.steps() == [1]


def test_an_error_in_the_block_comes_first_and_the_save_is_still_waited_for(bucket):
    with pytest.raises(KeyboardInterrupt), manager(**bucket.at("run")) as run:
        run.save(0)
        raise KeyboardInterrupt
    assert os.listdir(bucket.folder / "run") == ["step-0.pt"]
    bucket.writes.fail("commit", "full")
    with pytest.raises(ZeroDivisionError) as raised, run:
        run.save(1)
        raise ZeroDivisionError
    assert "save of step 1 failed too" in raised.value.__notes__[0]


def test_a_run_cannot_start_over_in_its_folder(tmp_path):
    saved([5], tmp_path)
    run = manager(tmp_path)
    with pytest.raises(FileExistsError, match=r"already has step 5.*Call restore\(\) first"):
        run.save(6)
    run.restore()
    for step, error in [(0, ValueError), (-1, ValueError), (6.0, TypeError)]:
        with pytest.raises(error):
            run.save(step)
    run.save(torch.tensor(6))
    assert run.steps() == [5, 6]


@pytest.mark.parametrize("scheme", ["file", "s3", "gs"])
def test_only_uploads_that_can_never_be_committed_are_removed(scheme, bucket):
    where = bucket.at("run", scheme)
    with Sink(Location.of(*where.values()), Config()) as rival:
        uploads = {name: rival.begin(name, 3) for name in ("step-1.pt", "step-10.pt", "other.pt")}
        receipts = {name: write_all(rival, upload, b"abc") for name, upload in uploads.items()}
        saved([1], **where)
        left = [*contents(bucket.folder), *(u.path.name for u in bucket.writes.uploads.values())]
        assert sorted(name.removeprefix("run/").strip(".")[:7] for name in left) == [
            *("other.p", "step-1.", "step-10")
        ]
        with pytest.raises(FileExistsError):
            rival.commit(uploads["step-1.pt"], write_all(rival, uploads.pop("step-1.pt"), b"abc"))
        for name, upload in uploads.items():
            rival.commit(upload, receipts[name])


def test_what_a_kill_left_under_a_number_that_is_skipped_gets_one_warning(tmp_path):
    with Sink(Location.of(tmp_path), Config()) as killed:
        killed.begin("step-1.pt", 3)
        with pytest.warns(UserWarning, match="a save that was killed") as caught:
            saved([2, 3], tmp_path)
        assert (len(said(caught)), len(os.listdir(tmp_path))) == (1, 3)


def test_save_returns_before_the_file_is_written(tmp_path):
    may_commit, commit = threading.Event(), Sink.commit

    def held_back(*arguments):
        assert may_commit.wait(60)
        commit(*arguments)

    with mock.patch.object(Sink, "commit", held_back), manager(tmp_path) as run:
        run.save(0)
        assert manager(tmp_path).steps() == []
        may_commit.set()
    assert os.listdir(tmp_path) == ["step-0.pt"]

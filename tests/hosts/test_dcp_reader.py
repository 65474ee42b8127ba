"""`dcp.load` with our reader in one process. Torch's own reader is the oracle."""

import argparse
import dataclasses
import io
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner

import shardload
from shardload.dcp import Reader
from tests.support import samples
from tests.support.bucket import patient
from tests.support.compare import assert_same
from tests.support.dcp_planners import OneBuffer, failure_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def blank(state):
    return {name: torch.zeros_like(tensor) for name, tensor in state.items()}


def loaded(state, reader, **options):
    dcp.load(state, storage_reader=reader, **options)
    return state


def training_state(steps):
    torch.manual_seed(steps)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1 / steps)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 5])
    for _ in range(steps):
        model(torch.randn(5, 3)).square().sum().backward()
        optimizer.step()
        scheduler.step()
    return {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
        "seen": [steps, [steps]],
        "mixed": [f"step {steps}", torch.randn(2), [torch.randn(())]],
        "pair": (torch.randn(2), steps),
        "empty": torch.zeros(0, 3),
        "a.dotted.name": torch.nn.Parameter(torch.randn(2, 2).T),
    }


@pytest.mark.parametrize("kind", samples.FORMATS)
def test_every_format(kind, bucket):
    path = samples.write(kind, bucket.folder / "saved")
    reader = Reader(**bucket.at(path.relative_to(bucket.folder)))
    want = samples.weights()
    assert_same(loaded(blank(want), reader), want)
    assert (reader.report.checksum == "verified") == (kind in samples.WITH_CHECKSUMS)


@pytest.mark.parametrize("kind", ["dcp", "dcp-no-collectives", "torch", "legacy"])
def test_nested_state_is_named_and_restored_as_torch_does(kind, tmp_path):
    theirs = dcp.FileSystemReader(samples.write("dcp", tmp_path / "oracle", training_state(2)))
    ours = Reader(samples.write(kind, tmp_path / "saved", training_state(2)))
    assert_same(loaded(training_state(1), ours), loaded(training_state(1), theirs))
    got, want = ours.read_metadata(), theirs.read_metadata()
    assert got.planner_data == want.planner_data
    assert got.state_dict_metadata.keys() == want.state_dict_metadata.keys()
    got, want = ({}, ours), ({}, theirs)
    for state, reader in (got, want):
        dcp.state_dict_loader._load_state_dict(
            state, reader, no_dist=True, planner=_EmptyStateDictLoadPlanner()
        )
    assert_same(*(samples.by_name(state) for state, _ in (got, want)))


def test_a_state_dict_that_was_saved_unflattened(tmp_path):
    saved = {"weight": torch.ones(2), "all": {"a": torch.ones(1), "b": 2}}
    dcp.save(saved, checkpoint_id=tmp_path, planner=dcp.DefaultSavePlanner(False))
    planner = dcp.DefaultLoadPlanner(False, False)
    state = loaded({"weight": torch.zeros(2), "all": None}, Reader(tmp_path), planner=planner)
    assert_same(planner.state_dict, samples.by_name(saved))
    assert state["weight"].all()


def test_tensors_are_cast_and_filled_in_place_whatever_their_strides(tmp_path):
    path = samples.write("dcp", tmp_path)

    def state():
        weight = torch.nn.Parameter(torch.zeros(3, 300, dtype=torch.bfloat16).T)
        return {"b.weight": weight, "a.weight": torch.zeros(7, 18)[:, ::2]}

    mine = state()
    loaded(dict(mine), Reader(path))
    assert_same(mine, loaded(state(), dcp.FileSystemReader(path)))


@pytest.mark.parametrize("stream_bytes", [1 << 20, 1 << 30])
def test_tied_targets_take_equal_values_and_refuse_others(stream_bytes, tmp_path):
    saved = {"a": torch.zeros(1 << 18), "b": torch.ones(1 << 18), "c": torch.ones(1 << 18)}
    tied, config = torch.empty(1 << 18), shardload.Config(stream_bytes=stream_bytes)
    reader = Reader(samples.write("torch", tmp_path, saved), config=config)
    loaded({"b": tied, "c": tied}, reader)
    assert tied.equal(saved["b"]) and reader.report.checksum == "verified"
    with pytest.raises(shardload.MismatchError, match=r"different values for 'a'.*ties"):
        raise failure_of({"a": tied, "b": tied}, reader)


@pytest.mark.parametrize("planner", [None, OneBuffer])
def test_autograd_notices_the_overwrite(planner, tmp_path):
    weight = torch.ones(7, requires_grad=True)
    loss = weight.square().sum()
    loaded(
        {"a.bias": weight}, Reader(samples.write("dcp", tmp_path)), planner=planner and planner()
    )
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize("kind", ["dcp", "torch", "safetensors-shards"])
def test_a_planner_with_one_buffer_is_served_in_turn_and_in_bounded_memory(kind, bucket):
    saved = {f"w{index:02}": torch.randn(64, 1024) for index in range(16)}
    path = samples.write(kind, bucket.folder / "saved", saved)
    served_by_commit = []
    planner = OneBuffer(lambda: served_by_commit.append(bucket.take_counts()["bytes"]))
    config = patient(stream_bytes=1 << 20)
    reader = Reader(**bucket.at(path.relative_to(bucket.folder)), config=config)
    assert_same(loaded(blank(saved), reader, planner=planner), {k: -v for k, v in saved.items()})
    assert len(served_by_commit) == 16 and served_by_commit[0] < 3 << 20
    assert reader.report.bytes_read == pytest.approx(4 << 20, rel=0.02)
    assert (reader.report.checksum == "verified") == (kind in samples.WITH_CHECKSUMS)


def test_a_wrong_prediction_commits_no_item_twice(tmp_path):
    saved = {f"w{index:02}": torch.randn(256, 256) for index in range(40)}
    saved["w39"] = saved["w39"].T  # stored as long as the others, but with other strides
    commits = []
    reader = Reader(
        samples.write("dcp", tmp_path, saved), config=shardload.Config(stream_bytes=1 << 20)
    )
    state = loaded(blank(saved), reader, planner=OneBuffer(lambda: commits.append(1)))
    assert len(commits) == 40 and all(state[name].equal(-saved[name]) for name in saved)


def test_a_planner_gets_its_own_planner_data(tmp_path):
    class Noting(dcp.DefaultSavePlanner):
        def create_global_plan(self, plans):
            plans, metadata = super().create_global_plan(plans)
            return plans, dataclasses.replace(metadata, planner_data={"layout": {"pp": 2}})

    dcp.save({"w": torch.ones(1)}, checkpoint_id=tmp_path, planner=Noting())
    assert Reader(tmp_path).read_metadata().planner_data == {"layout": {"pp": 2}}


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"storage_offsets": torch.Size([1])}, r"asks for \(7,\) at \(1,\) of 'a.bias'"),
        ({"storage_index": dcp.metadata.MetadataIndex("gone")}, "lacks 'gone'"),
    ],
)
def test_a_plan_that_does_not_fit_is_refused(wrong, words, tmp_path):
    class Astray(dcp.DefaultLoadPlanner):
        def finish_plan(self, plan):
            return dcp.LoadPlan([dataclasses.replace(item, **wrong) for item in plan.items])

    reader = Reader(samples.write("dcp", tmp_path))
    with pytest.raises(shardload.MismatchError, match=words):
        raise failure_of({"a.bias": torch.zeros(7)}, reader, planner=Astray())


def test_prefixes_fit_a_hugging_face_folder_to_a_trainers_state(tmp_path):
    path, want = samples.write("safetensors-shards", tmp_path), samples.weights()
    reader = Reader(path, strip_prefix="a.", add_prefix="model.")
    state = loaded({"model": {"weight": torch.zeros(7, 9), "b.count": torch.zeros(5)}}, reader)
    assert state["model"]["weight"].equal(want["a.weight"])
    assert state["model"]["b.count"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("kind", ["dcp", "torch"])
def test_a_value_runs_no_code_unless_the_caller_opts_in(kind, tmp_path):
    saved = {"args": argparse.Namespace(lr=0.1)}
    path = samples.write(kind, tmp_path, saved)
    with pytest.raises(shardload.UnsafeCheckpointError, match="Namespace"):
        raise failure_of({"args": None}, Reader(path))
    assert loaded({"args": None}, Reader(path, weights_only=False)) == saved
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert loaded({"args": None}, Reader(path)) == saved


def test_the_metadata_runs_no_code(tmp_path):
    class Touching:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    path = samples.write("dcp", tmp_path / "saved")
    metadata = dcp.FileSystemReader(path).read_metadata()
    metadata.planner_data = Touching()
    (path / ".metadata").write_bytes(pickle.dumps(metadata))
    assert type(failure_of({}, Reader(path))) is shardload.UnsafeCheckpointError
    assert not (tmp_path / "touched").exists()


def test_an_error_from_before_the_plan_keeps_its_class(tmp_path):
    reader = Reader(tmp_path / "saved")
    assert type(failure_of({}, reader)) is FileNotFoundError
    path = samples.write("dcp", tmp_path / "saved")
    assert_same(loaded(blank(samples.weights()), reader), samples.weights())
    (path / ".metadata").write_bytes((path / ".metadata").read_bytes()[:-40])
    assert type(failure_of({}, reader)) is shardload.CorruptCheckpointError
    assert reader.report is None


@pytest.mark.parametrize("kind", ["dcp", "torch"])
def test_a_checkpoint_replaced_after_planning_is_refused(kind, bucket):
    path = samples.write(kind, bucket.folder / "saved")

    class Overtaken(dcp.DefaultLoadPlanner):
        def finish_plan(self, plan):
            samples.write(kind, bucket.folder / "saved", {"a.bias": torch.ones(9)})
            return plan

    reader = Reader(**bucket.at(path.relative_to(bucket.folder)))
    error = failure_of({"a.bias": torch.zeros(7)}, reader, planner=Overtaken())
    assert type(error) is shardload.SourceChangedError


def test_the_metadata_of_a_distributed_checkpoint_takes_one_object(bucket):
    samples.write("dcp", bucket.folder / "saved")
    asked = set()
    bucket.intercept = lambda request: asked.add(request.path.partition("?")[0])
    Reader(**bucket.at("saved")).read_metadata()
    assert asked == {"/bucket/saved/.metadata"}


@pytest.mark.parametrize("part_bytes", [None, 100], ids=["full", "composite"])
def test_the_stores_checksum_is_asked_for_by_the_load_and_not_by_every_rank(part_bytes, bucket):
    def note(request):
        if request.headers["x-amz-checksum-mode"] or "attributes" in request.query:
            asked.append(request.path)

    saved, asked = {"w": torch.randn(500)}, []
    path = samples.write("safetensors", bucket.folder, saved)
    bucket.keep_checksums("CRC32C", part_bytes)
    bucket.intercept, reader = note, Reader(**bucket.at(path.name))
    assert list(reader.read_metadata().state_dict_metadata) == ["w"]
    assert asked == []
    assert_same(loaded(blank(saved), reader), saved)
    assert asked and reader.report.checksum == "verified"


def test_a_checkpoint_id_replaces_the_uri_and_a_file_object_serves_twice(bucket):
    bucket.put("new.pt", {"step": 2})
    reader = Reader(**bucket.at("old.pt"))
    assert loaded({"step": 0}, reader, checkpoint_id="s3://bucket/new.pt") == {"step": 2}
    reader = Reader(io.BytesIO((bucket.folder / "new.pt").read_bytes()))
    assert [loaded({"step": 0}, reader) for _ in range(2)] == [{"step": 2}] * 2
    assert "secret" not in Reader("https://me:secret@127.0.0.1/a.pt").checkpoint_id


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (torch.ones(1), "holds no dict"),
        ({"a.b": 1, "a": {"b": 2}}, "both call 'a.b'"),
        ({"a.b": torch.ones(1, device="meta")}, "no tensor's values under 'a.b'"),
    ],
)
def test_what_dcp_cannot_take_is_named(saved, words, tmp_path):
    with pytest.raises(shardload.MismatchError, match=words):
        raise failure_of({"a.b": torch.zeros(1)}, Reader(samples.write("torch", tmp_path, saved)))


def test_a_name_that_was_damaged_on_the_way_is_not_silently_left_out(bucket):
    path = samples.write("safetensors", bucket.folder)
    flip = lambda: bucket.flip_at_rest(path.name, path.read_bytes().index(b".bias") - 1)  # noqa: E731

    class Lenient(dcp.DefaultLoadPlanner):
        def finish_plan(self, plan):
            flip()
            return plan

    flip()
    planner, state = Lenient(allow_partial_load=True), {"a.bias": torch.zeros(7)}
    error = failure_of(state, Reader(**bucket.at(path.name)), planner=planner)
    assert type(error) is shardload.IncompleteLoadError

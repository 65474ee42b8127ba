"""DeepSpeed ZeRO folders, without DeepSpeed. hosts/deepspeed compares with the real one."""

import json
import random
import shutil

import pytest
import torch
from typer.testing import CliRunner

import shardload
from shardload._cli.app import app
from tests.support.bucket import patient
from tests.support.compare import assert_same
from tests.support.rank_samples import write_zero
from tests.support.samples import by_name, weights

OPTIM = "global_step2/bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt".format
MODEL = "global_step2/mp_rank_00_model_states.pt"


def edit(path, change):
    saved = torch.load(path, weights_only=False)
    change(saved)
    torch.save(saved, path)


@pytest.mark.parametrize("stage", [2, 3])
def test_any_shapes_on_any_number_of_ranks(stage, tmp_path):
    rng = random.Random(stage)
    for case in range(25):
        shapes = [[rng.randint(1, 5) for _ in range(rng.randrange(5))] for _ in range(6)]
        state = {f"p{at}": torch.rand(shape) for at, shape in enumerate(shapes)}
        (folder := tmp_path / str(case)).mkdir()
        write_zero(folder, state, stage, world=rng.choice([1, 2, 3, 7, 11]))
        assert_same(shardload.load(folder), state)


@pytest.mark.parametrize("stage", [2, 3])
def test_only_the_weights_are_served(stage, bucket):
    state = {f"layers.{n}": torch.rand(501, 523) for n in range(8)}
    (bucket.folder / "run").mkdir()
    write_zero(bucket.folder / "run", state, stage)
    nbytes = sum(tensor.nbytes for tensor in state.values())
    assert_same(shardload.load(**bucket.at("run"), config=patient()), state)
    assert bucket.take_counts()["bytes"] <= 1.15 * nbytes
    assert nbytes <= shardload.inspect(bucket.folder / "run").nbytes <= 1.001 * nbytes


def test_buffers_become_fp32_and_ties_stay_ties(tmp_path):
    scale = torch.rand(3, 2).bfloat16().t()

    def add(saved):
        saved["module"]["scale"] = scale
        saved["buffer_names"].append("scale")
        saved["shared_params"]["head"] = "a.weight"

    edit(write_zero(tmp_path, weights(), 2) / MODEL, add)
    loaded = shardload.load(tmp_path)
    assert list(loaded) == ["b.count", "scale", "a.bias", "a.weight", "b.weight", "head"]
    assert_same(loaded["scale"], scale.float(), layout=False)
    assert loaded["head"].data_ptr() == loaded["a.weight"].data_ptr()
    assert "tied to a.weight" in CliRunner().invoke(app, ["inspect", str(tmp_path)]).stdout


def test_a_tensor_that_zero_to_fp32_drops_is_named(tmp_path):
    edit(write_zero(tmp_path, weights(), 2) / MODEL, lambda s: s["module"].update(x=torch.ones(1)))
    with pytest.warns(UserWarning, match="'x' are left out.*under 'module.'"):
        assert "x" not in shardload.load(tmp_path)


@pytest.mark.parametrize(
    "text", [b"global_step2\n", b"global_step2\r\n", b"\xef\xbb\xbf global_step2/ "]
)
def test_latest_as_editors_save_it(text, tmp_path):
    (write_zero(tmp_path, weights(), 2) / "latest").write_bytes(text)
    for path in (tmp_path, tmp_path / "latest", tmp_path / "global_step2"):
        assert_same(by_name(shardload.load(path)), weights())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"", "one line of UTF-8"),
        ("global_step2".encode("utf-16"), "one line of UTF-8"),
        (b"../elsewhere", "outside its folder"),
        (b".", "holds only another"),
    ],
)
def test_a_latest_that_names_no_step(text, cause, tmp_path):
    (write_zero(tmp_path, weights(), 2) / "latest").write_bytes(text)
    with pytest.raises(shardload.ShardloadError, match=cause):
        shardload.load(tmp_path)


@pytest.mark.parametrize(
    ("stage", "name"),
    [
        (2, OPTIM(0)),
        (2, OPTIM(2)),
        (2, MODEL),
        (3, OPTIM(1)),
        (3, "global_step2/zero_pp_rank_2_mp_rank_00_model_states.pt"),
    ],
)
def test_a_missing_file_is_named(stage, name, tmp_path):
    (write_zero(tmp_path, weights(), stage) / name).unlink()
    with pytest.raises(shardload.CorruptCheckpointError, match=f"lacks '{name.split('/')[1]}'"):
        shardload.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "other", "cause"),
    [
        (OPTIM(0), {"step": 3}, "its optimizer's step"),
        (OPTIM(1), {"world": 2}, "its number of ranks is 2, but 3"),
        (OPTIM(3), {"world": 4}, "its number of ranks is 4, but 3"),
        (OPTIM(1), {"stage": 2}, "its ZeRO stage is 2, but 3"),
        (OPTIM(2), {"state": {"w": torch.ones(9)}}, "its number of elements"),
        ("global_step2/zero_pp_rank_1_mp_rank_00_model_states.pt", {"step": 3}, "its global_steps"),
    ],
)
def test_a_foreign_file_is_named(name, other, cause, tmp_path):
    (elsewhere := tmp_path / "other").mkdir()
    write_zero(elsewhere, **{"state": weights(), "stage": 3, **other})
    [source] = elsewhere.glob(f"*/{name.split('/')[1]}")
    shutil.copy(source, write_zero(tmp_path, weights(), 3) / name)
    with pytest.raises(shardload.CorruptCheckpointError, match=f"{name} does not belong.*{cause}"):
        shardload.load(tmp_path)


def test_a_file_of_a_save_in_another_precision(tmp_path):
    other = OPTIM(1).replace("bf16_", "")
    shutil.copy(write_zero(tmp_path, weights(), 2) / OPTIM(1), tmp_path / other)
    with pytest.raises(shardload.CorruptCheckpointError, match=f"{other} does not belong"):
        shardload.load(tmp_path)


def test_one_ranks_file_under_anothers_name(tmp_path):
    shutil.copy(write_zero(tmp_path, weights(), 3) / OPTIM(0), tmp_path / OPTIM(1))
    with pytest.raises(shardload.CorruptCheckpointError, match=r"rank_1.*saved as '.*rank_0"):
        shardload.load(tmp_path)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_model_file_of_another_model(stage, tmp_path):
    for path in write_zero(tmp_path, weights(), stage).glob("*/*model_states.pt"):
        edit(path, lambda saved: saved["param_shapes"][0].pop("a.weight"))
    with pytest.raises(shardload.CorruptCheckpointError, match="does not describe the weights"):
        shardload.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "change", "layout"),
    [
        ("mp_rank_01_model_states.pt", None, "tensor or pipeline parallelism"),
        ("layer_01-model_00-model_states.pt", None, "pipeline parallelism"),
        ("layer_0_expert_1_mp_rank_00_model_states.pt", None, "expert parallelism"),
        (MODEL, lambda s: s.update(mp_world_size=2), "tensor parallelism"),
        (MODEL, lambda s: s.update(checkpoint_parallel_dimensions={"pp_degree": 2}), "pipeline"),
        (MODEL, lambda s: s.update(module=None), "pipeline parallelism"),
        (MODEL, lambda s: s.update(ds_autoep_layers=[{}]), "expert parallelism"),
        (OPTIM(0), lambda s: s["optimizer_state_dict"]["partition_count"].append(1), "expert"),
        (
            OPTIM(0),
            lambda s: s.update(ds_config={"zero_optimization": {"mics_shard_size": 2}}),
            "MiCS",
        ),
    ],
)
def test_other_layouts_are_refused_by_name(name, change, layout, tmp_path):
    write_zero(tmp_path, weights(), 2)
    if change:
        edit(tmp_path / name, change)
    else:
        torch.save({}, tmp_path / "global_step2" / name)
    with pytest.raises(shardload.UnsupportedFormatError, match=f"DeepSpeed with {layout}"):
        shardload.load(tmp_path)
    report = shardload.verify(tmp_path)
    assert (report.checksum, "one by one" in report.unchecked[0]) == ("verified", True)


def test_verify_checks_the_moments_that_a_load_leaves(tmp_path):
    path = write_zero(tmp_path, weights(), 3) / OPTIM(1)
    state = torch.load(path, weights_only=False)["optimizer_state_dict"]
    moment = state["optimizer_state_dict"]["state"][0]["exp_avg"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(moment, bytes(len(moment))))
    assert_same(by_name(shardload.load(tmp_path)), weights())
    with pytest.raises(shardload.CorruptCheckpointError) as caught:
        shardload.verify(tmp_path)
    [name] = caught.value.tensors
    assert name.startswith(f"{path.name}:") and name.endswith("state.0.exp_avg")


def test_one_file_says_what_it_is_a_part_of(tmp_path):
    path = write_zero(tmp_path, weights(), 2) / OPTIM(1)
    whole = "one file of a DeepSpeed ZeRO checkpoint"
    assert f"This is {whole}" in CliRunner().invoke(app, ["inspect", str(path)]).stdout
    shown = CliRunner().invoke(app, ["inspect", str(tmp_path / MODEL), "--json"]).stdout
    assert "DeepSpeed" in json.loads(shown)["part_of"]
    with pytest.raises(shardload.UnsafeCheckpointError, match=whole):
        shardload.inspect(path)


def test_a_model_file_of_another_step(tmp_path):
    for step in (2, 500):
        write_zero(tmp_path, weights(), 2, step=step)
    assert shardload.inspect(tmp_path).unchecked == ()
    shutil.copy(tmp_path / MODEL, tmp_path / "global_step500")
    with pytest.raises(shardload.CorruptCheckpointError, match=r"global_steps is 2.*say 500"):
        shardload.load(tmp_path)
    # Without a step in the folder's name, the optimizer may just have been started anew.
    renamed = (tmp_path / "global_step500").rename(tmp_path / "best")
    assert "may be from another save" in shardload.verify(renamed).unchecked[0]


def test_steps_that_overflowed_are_no_sign_of_another_save(tmp_path):
    path = write_zero(tmp_path, weights(), 2) / MODEL
    edit(path, lambda saved: saved.update(global_steps=5, skipped_steps=3))
    assert shardload.inspect(tmp_path).unchecked == ()


def test_a_step_without_its_optimizer_files_is_unfinished(tmp_path):
    for path in write_zero(tmp_path, weights(), 2).glob("*/*optim_states.pt"):
        path.unlink()
    with pytest.raises(shardload.UnsupportedFormatError, match=r"model_states\.pt' is only one"):
        shardload.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (MODEL, lambda saved: saved.update(param_shapes=[{"a.bias": None}])),
        (MODEL, lambda saved: saved.update(buffer_names=[("b", "count")])),
        (OPTIM(1), lambda saved: saved["optimizer_state_dict"].update(partition_count=None)),
    ],
)
def test_a_sound_file_in_an_unknown_form_is_unsupported(name, change, tmp_path):
    edit(write_zero(tmp_path, weights(), 2) / name, change)
    with pytest.raises(shardload.UnsupportedFormatError, match="matches its checksum"):
        shardload.load(tmp_path)

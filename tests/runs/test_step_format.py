"""Version 1 of a run's folder is frozen. These files are made from the manual, by torch alone."""

import os
import random

import numpy
import pytest
import torch

import shardload
from shardload import CheckpointManager
from tests.support.compare import assert_same
from tests.support.runs import Box, draws, seed_all


def version_1(step, ancestors, **header):
    _, words, gauss = random.getstate()
    legacy = numpy.random.get_state(legacy=False)
    legacy["state"]["key"] = torch.from_numpy(legacy["state"]["key"])
    randoms = {
        "torch": torch.get_rng_state(),
        "numpy": legacy,
        "python": (3, torch.tensor(words), gauss),
    }
    group = torch.optim.SGD([torch.ones(1)], 0.5, 0.9).state_dict()["param_groups"][0]
    state = {"weight": {"momentum_buffer": torch.full((1, 2), 2.0)}}
    own = {"version": 1, "id": f"id-{step}", "world_size": 1, "ancestors": ancestors, "extra": {}}
    return {
        "shardload": own | header,
        "step": step,
        "model": {"weight": torch.full((1, 2), float(step))},
        "optimizers": [{"state": state, "param_groups": [group | {"params": ["weight"]}]}],
        "state": {"shared": {"value": {1: (2,)}}},
        "ranks": {0: {"state": {"own": {"value": 5}}, "random": randoms, "model": {}}},
    }


def manager(folder, **keywords):
    model, shared, own = torch.nn.Linear(2, 1, bias=False), Box(), Box()
    optimizer = torch.optim.SGD(model.parameters())
    objects = {"optimizer": optimizer, "state": {"shared": shared}, "rank_state": {"own": own}}
    return CheckpointManager(folder, model, **objects, **keywords), model, optimizer, shared, own


def test_a_folder_of_version_1_restores_and_goes_on(tmp_path):
    torch.save(version_1(2, {}), tmp_path / "step-2.pt")
    torch.save(version_1(9, {}), tmp_path / "step-9.pt")
    torch.save(version_1(10, {"id-9": 9}), tmp_path / "step-10.pt")
    want = draws()
    run, model, optimizer, shared, own = manager(tmp_path, keep=1)
    seed_all(1)
    with run:
        assert run.restore() == 10
        assert draws() == want
        assert (model.weight.tolist(), shared.value, own.value) == ([[10, 10]], {1: (2,)}, 5)
        assert optimizer.state[model.weight]["momentum_buffer"].tolist() == [[2, 2]]
        run.save(11)
    assert sorted(os.listdir(tmp_path)) == ["step-11.pt", "step-2.pt"]

    saved = torch.load(tmp_path / "step-11.pt", weights_only=True)
    ancestors = {"id-9": 9, "id-10": 10}
    expected = version_1(10, ancestors, id=saved["shardload"]["id"]) | {"step": 11}
    assert_same({**saved, "model": dict(saved["model"])}, expected, layout=False)


def test_a_newer_format_is_an_error_and_not_damage(tmp_path):
    torch.save(version_1(1, {}), tmp_path / "step-1.pt")
    torch.save({"shardload": {"version": 2}, "all": range(3)}, tmp_path / "step-2.pt")
    with pytest.raises(shardload.UnsupportedFormatError, match=r"version '2'.*Upgrade"):
        manager(tmp_path)[0].restore()


@pytest.mark.parametrize(
    "change", [{"step": "1"}, {"ranks": {}}, {"optimizers": [{}]}, {"model": None}], ids=str
)
def test_a_step_that_another_program_changed_is_refused(change, tmp_path):
    torch.save(version_1(1, {}) | change, tmp_path / "step-1.pt")
    with pytest.raises(shardload.UnsupportedFormatError, match="another program has changed it"):
        manager(tmp_path)[0].restore()


def test_a_renamed_step_is_refused(tmp_path):
    torch.save(version_1(1, {}), tmp_path / "step-5.pt")
    with pytest.raises(shardload.MismatchError, match="holds step 1, so it was renamed"):
        manager(tmp_path)[0].restore()

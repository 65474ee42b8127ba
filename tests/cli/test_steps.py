"""`shardload inspect` on a run's folder."""

import json
import os

import pytest
import torch
from typer.testing import CliRunner

from shardload._cli.app import app


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def run(tmp_path):
    for number in range(1, 14):
        (step := tmp_path / f"checkpoint-{number}").mkdir()
        torch.save({"weight": torch.ones(4)}, step / "model.pt")
    os.truncate(step / "model.pt", 100)
    (tmp_path / "checkpoint-11/model.pt").write_text("GGUF")
    return tmp_path


def test_it_lists_the_steps_and_their_state(run):
    done = inspect(run, "--json")
    described = json.loads(done.stdout)
    assert (done.exit_code, described["uri"], described["latest"]) == (0, str(run), "checkpoint-12")
    states = ["unchecked"] * 3 + ["complete"] * 7 + ["unknown", "complete", "incomplete"]
    assert [(s["number"], s["state"]) for s in described["steps"]] == list(enumerate(states, 1))
    lines = inspect(run).stdout.splitlines()
    assert lines[1:3] == ["13 steps, oldest first", "  ... 3 older (--all checks them)"]
    assert lines[-2] == "  checkpoint-12  complete, the latest"
    assert "incomplete" in lines[-1]
    assert "truncated" in lines[-1]
    assert "checkpoint-1   complete" in inspect(run, "--all").stdout


def test_a_folder_that_stands_for_a_checkpoint_only_gains_its_steps(run, tmp_path_factory):
    torch.save({"final": torch.ones(2)}, run / "pytorch_model.bin")
    alone, shown = (inspect(run / "pytorch_model.bin", *flag).stdout for flag in (["--json"], []))
    described = json.loads(inspect(run, "--json").stdout)
    assert (described.pop("latest"), len(described.pop("steps"))) == ("checkpoint-12", 13)
    assert described == json.loads(alone)
    assert inspect(run).stdout.startswith(f"{shown}13 steps")
    (run / "step-1").mkdir()  # now nothing says which is the newest
    assert inspect(run).stdout == shown


def test_without_a_complete_step_it_lists_them_and_fails(tmp_path):
    for name in ("step=1.ckpt", "\x1b]0;title\x07-step=2.ckpt"):
        (tmp_path / name).touch()
    done = inspect(tmp_path)
    assert (done.exit_code, done.stdout.count("  incomplete")) == (1, 2)
    assert "\x1b" not in done.stdout + done.stderr
    described = json.loads(inspect(tmp_path, "--json").stdout)
    assert (described["error"], described["latest"]) == ("CorruptCheckpointError", None)

import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

import shardload
from shardload._cli.app import app
from shardload._cli.arguments import storage_options
from tests.support.cases import CASES

HOSTILE = "[bold red]x[/]\x1b]0;title\x07\n"


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def path(tmp_path):
    weight = torch.arange(4096.0).view(64, 64)
    layers = [{"weight": torch.full((64, 64), n + 0.5)} for n in range(3)]
    torch.save(
        {"embed": weight, "layers": layers, "head": weight, HOSTILE: torch.ones(1)},
        tmp_path / "x.pt",
    )
    return tmp_path / "x.pt"


def test_help_needs_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "shardload", "plan", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--device-memory" in done.stdout
    assert "torch" not in done.stderr


def test_inspect_shows_a_tree_and_names_as_text(path):
    shown = run("inspect", path).stdout
    for part in (
        "torch, little-endian",
        "float32 [64, 64]",
        "16.0 KiB",
        "tied to embed",
        "0.weight",
    ):
        assert part in shown
    assert r"[bold red]x[/]\x1b]0;title\x07\n" in shown
    assert "\x1b" not in shown
    tensors = json.loads(run("inspect", path, "--json").stdout)["tensors"]
    assert [tensor["name"] for tensor in tensors][-2:] == ["head", HOSTILE]


def test_inspect_names_what_loading_would_need(tmp_path):
    (tmp_path / "x.pt").write_bytes(CASES["namespace_refused"].data)
    assert "allow 'argparse.Namespace'" in run("inspect", tmp_path / "x.pt").stdout


def test_plan_draws_bars_and_finds_the_smallest_world(path):
    assert run("plan", path, "--world", 2).stdout.count("█") > 50
    found = json.loads(run("plan", path, "--device-memory", "33KiB", "--json").stdout)
    assert found["smallest_world"] == found["world_size"] == 2
    too_small = run("plan", path, "--device-memory", "1KiB")
    assert (too_small.exit_code, "--split rows" in too_small.stderr) == (1, True)


def test_verify_names_each_damaged_tensor(path, tmp_path):
    assert "checksum verified" in run("verify", path, "--trace", tmp_path / "t.json").stdout
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    data = path.read_bytes()
    for value in (0.5, 2.5):
        data = data.replace(torch.full((4096,), value).numpy().tobytes(), bytes(16384))
    path.write_bytes(data)
    failed = run("verify", path, "--json")
    assert failed.exit_code == 1
    assert failed.stderr.splitlines()[1:] == [
        "damaged: layers.0.weight",
        "damaged: layers.2.weight",
    ]
    assert json.loads(failed.stdout)["damaged_tensors"] == ["layers.0.weight", "layers.2.weight"]


def test_bench_prints_a_config_that_can_be_read_back(path, tmp_path):
    (tmp_path / "in.yaml").write_text("retries: 3")
    (tmp_path / "out.yaml").write_text(run("bench", path, "--config", tmp_path / "in.yaml").stdout)
    assert shardload.Config.from_file(tmp_path / "out.yaml").retries == 3


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["inspect", "absent.pt"], 1, "does not exist"),
        (["verify", __file__], 1, "not a checkpoint"),
        (["plan", "x.pt"], 2, "--world"),
        (["plan", "x.pt", "--world", "0"], 2, "--world"),
        (["plan", "x.pt", "--device-memory", "big"], 2, "not a size"),
        (["inspect", "x.pt", "--config", "absent.yaml"], 2, "absent.yaml"),
        (["inspect", "x.pt", "-o", "hunter2"], 2, "KEY=VALUE"),
    ],
)
def test_errors_are_plain_lines_with_the_right_exit_code(arguments, code, message):
    done = run(*arguments)
    assert (done.exit_code, done.stdout) == (code, "")
    assert message in done.stderr
    assert "hunter2" not in done.stderr
    assert len(done.stderr.splitlines()) <= 4


def test_storage_options_are_typed_and_nested():
    given = [
        "anon=True",
        "secret=123",
        "client_kwargs.region_name=eu-west-1",
        "config_kwargs.read_timeout=5",
    ]
    assert storage_options(given) == {
        "anon": True,
        "secret": "123",
        "client_kwargs": {"region_name": "eu-west-1"},
        "config_kwargs": {"read_timeout": 5},
    }


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    monkeypatch.delitem(sys.modules, "shardload._storage.backends.gcs", raising=False)
    done = run("inspect", "gs://bucket/x.pt")
    assert (done.exit_code, "'gcs' extra" in done.stderr) == (1, True)

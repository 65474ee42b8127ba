"""Runs the examples, the demo, and the code in the README and docs/."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.rank_samples import write_zero

pytestmark = pytest.mark.manual
ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def write_llama(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(vocab_size=99, hidden_size=64, intermediate_size=64, num_hidden_layers=2)
    LlamaForCausalLM(config).save_pretrained(folder)


@pytest.fixture
def run(cluster, bucket, tmp_path):
    """Runs Python where s3:// and gs:// have bucket/model.pt, and a ZeRO folder bucket/run."""
    model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Linear(256, 64))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(64)).sum().backward()
    optimizer.step()
    bucket.put(
        "model.pt", {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}
    )
    (bucket.folder / "run").mkdir()
    write_zero(bucket.folder / "run", model.state_dict(), stage=3, step=500)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    environment = {
        **os.environ,
        "RAY_ADDRESS": cluster.get_runtime_context().gcs_address,
        "AWS_ENDPOINT_URL": bucket.url,
        "AWS_ACCESS_KEY_ID": "manual-key",
        "AWS_SECRET_ACCESS_KEY": "manual-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "STORAGE_EMULATOR_HOST": bucket.url,
    }
    # Workers do not inherit a driver's environment, so the job carries it.
    carried = {k: v for k, v in environment.items() if k.startswith(("AWS_", "STORAGE_"))}
    environment["RAY_JOB_CONFIG_JSON_ENV_VAR"] = json.dumps({"runtime_env": {"env_vars": carried}})

    def python(*arguments):
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return python


@pytest.mark.parametrize(
    ("name", "launcher", "ending"),
    [
        ("ray_train_fsdp", "", "reached step 3"),
        (
            "torchrun_ddp",
            "-m torch.distributed.run --nproc-per-node 2 --standalone --local-addr 127.0.0.1",
            "reached step 2",
        ),
        ("serve_from_actors", "", "the replicas agree: True"),
        ("refresh_actors", "", "the replicas agree: True"),
    ],
)
def test_examples(name, launcher, ending, run):
    assert ending in run(*launcher.split(), ROOT / f"examples/{name}.py", "s3://bucket/model.pt")


def test_a_refresh_of_actors_reads_each_byte_once_and_survives_a_damaged_file(run, bucket):
    for seed, name in enumerate(["good.pt", "bad.pt"]):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Linear(256, 64))
        size = bucket.put(name, {"model": model.state_dict()}).stat().st_size
    bucket.flip_at_rest("bad.pt", size // 3)
    uris = (f"s3://bucket/{name}.pt" for name in ("model", "good", "bad"))
    said = run(ROOT / "examples/refresh_actors.py", *uris)
    first, second, third = re.findall(r"the replicas agree: True, on (\S+)", said)
    assert first != second == third
    assert "The model is unchanged" in said
    assert int(re.findall(r"read (\d+) bytes", said)[1]) <= size


# Those of serving.md need other packages: make test-diffusers runs them.
@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if blocks(p, "python") and p.name != "serving.md"],
    ids=lambda p: p.name,
)
def test_the_python_in_the_manual(page, run, bucket):
    program = "\n".join([*blocks(page, "python"), "print('reached the end')"])
    if "s3://bucket/llama" in program:
        write_llama(bucket.folder / "llama")
    assert "reached the end" in run("-c", program)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "\nshardload " in p.read_text()], ids=lambda p: p.name
)
def test_the_commands_in_the_manual(page, run):
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.startswith("shardload "):
            assert run("-m", *shlex.split(line.partition(" > ")[0], comments=True))


def test_the_demo(run):
    report = json.loads(run("-m", "shardload", "demo", "--size", "16MiB", "--json"))
    assert (report["checksum"], len(report["ranks"])) == ("verified", 2)

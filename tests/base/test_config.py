import dataclasses
from pathlib import Path

import pytest
import torch
import typer
import yaml

import shardload
from shardload import Config
from shardload._cli.app import app

PROFILES = sorted((Path(__file__).parents[2] / "configs").glob("*.yaml"))
TEXT = "# tuned\nchunk_bytes: 16MiB\nconcurrency: 8\ntimeout_s: 1.5\n"


def read(tmp_path, data):
    (tmp_path / "config.yaml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return Config.from_file(tmp_path / "config.yaml")


@pytest.mark.parametrize("name", ["s3", "gcs", "minio", "nvme"])
def test_each_profile_loads_a_checkpoint(name, bucket):
    [path] = [path for path in PROFILES if path.stem == name]
    bucket.put("x.pt", torch.arange(5))
    where = bucket.at("x.pt", {"gcs": "gs", "nvme": "file"}.get(name, "s3"))
    assert shardload.load(**where, config=Config.from_file(path)).tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "data",
    [
        TEXT.replace("\n", "\r\n"),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "  \n\n").strip(),
        TEXT.replace("16MiB", '"16 mib"').replace(": 8", ": 08"),
        f"---\n{TEXT}...\n",
    ],
    ids=["crlf", "bom", "utf-16", "spaces", "quoted", "document-marks"],
)
def test_a_file_as_editors_save_it(data, tmp_path):
    assert read(tmp_path, data) == Config(chunk_bytes=16 << 20, concurrency=8, timeout_s=1.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("concurency: 8", "line 1: unknown setting 'concurency'; did you mean 'concurrency'"),
        ("retries: 1\nretries: 2", "set twice"),
        ("retries:1", "a space after"),
        ("retries:\N{NO-BREAK SPACE}1", "no-break space"),
        ("chunk_bytes: lots", "not a size"),
        ("concurrency: 0", "above 0"),
        ("retries: 1.5", "whole number"),
        ("transport: fast", "neither"),
    ],
)
def test_a_mistake_is_named(text, message, tmp_path):
    with pytest.raises(ValueError, match=f"config.yaml: .*{message}"):
        read(tmp_path, text)


def test_sizes_and_defaults(tmp_path):
    assert Config(chunk_bytes="16 MB").chunk_bytes == 16_000_000
    assert read(tmp_path, "# nothing\n") == Config()
    with pytest.raises(dataclasses.FrozenInstanceError):
        Config().retries = 1


def test_the_kuberay_job_has_a_valid_command_and_config(tmp_path):
    job, settings = yaml.safe_load_all((PROFILES[0].parent / "kuberay/job.yaml").read_text())
    assert read(tmp_path, settings["data"]["config.yaml"]).world_timeout_s == 600
    _, name, *arguments = job["spec"]["entrypoint"].split()
    parsed = typer.main.get_command(app).commands[name].make_context(name, arguments).params
    assert parsed["world"] == job["spec"]["rayClusterSpec"]["workerGroupSpecs"][0]["replicas"]


def test_the_cache_settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = Config(cache_dir=tmp_path / "here", cache_bytes=5 << 30)
    assert read(tmp_path, "cache_dir: here\ncache_bytes: 5GiB") == expected
    assert read(tmp_path, "cache_dir: null\ncache_bytes: auto") == Config()
    assert read(tmp_path, "cache_dir: ~/cache").cache_dir == "~/cache"
    for wrong in (5, True, "s3://bucket/cache"):
        with pytest.raises(ValueError, match="cache_dir: must be the path of a local folder"):
            Config(cache_dir=wrong)

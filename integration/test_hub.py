"""The Hub itself, and an emulator of its redirects and rate limits."""

import email.utils
import threading
import time

import pytest
import safetensors.torch
import torch
from huggingface_hub import constants

import shardload
from integration.support.workers import once_under_way
from shardload._storage import source
from tests.support import samples
from tests.support.bucket import patient
from tests.support.compare import assert_same
from tests.support.hub import Hub

STATE = {"w": torch.arange(300_000.0)}
IN_STEPS = patient(chunk_bytes="16KiB", concurrency=4)
both_uris = pytest.mark.parametrize("scheme", ["hf", "http"])


@pytest.mark.hub
@pytest.mark.skipif(constants.HF_HUB_OFFLINE, reason="offline")
def test_a_model_on_the_hub_is_read_by_ranges(gpt2_folder):
    reports = []
    loaded = shardload.load(
        "hf://openai-community/gpt2", include="h.0.attn.c_*", on_report=reports.append
    )
    expected = safetensors.torch.load_file(f"{gpt2_folder}/model.safetensors")
    assert len(loaded) == 4
    assert all(torch.equal(tensor, expected[name]) for name, tensor in loaded.items())
    assert reports[0].bytes_read < 10e6


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", False)
    with Hub(tmp_path) as served:
        served.put("x.pt", STATE)
        yield served


@both_uris
def test_a_file_is_not_resolved_for_each_range(scheme, hub):
    assert_same(shardload.load(**hub.at("x.pt", scheme), config=IN_STEPS), STATE)
    counts = hub.take_counts()
    assert counts["requests"] > 70
    assert counts["resolves"] <= (2 if scheme == "hf" else 12)


@both_uris
def test_the_disk_cache_outlasts_a_cdn_url_but_not_a_version(scheme, hub, tmp_path):
    where = hub.at("x.pt", scheme) | {"config": patient(cache_dir=tmp_path / "cache")}
    shardload.load(**where)
    hub.signing_key = 1
    hub.take_counts()
    assert_same(shardload.load(**where), STATE)
    assert hub.take_counts()["bytes"] <= 1
    hub.put("x.pt", other := {"w": -STATE["w"]})
    assert_same(shardload.load(**where), other)


@both_uris
def test_an_expired_cdn_url_is_resolved_again(scheme, hub):
    hub.latency_s, expire = 0.03, once_under_way(lambda: setattr(hub, "signing_key", 1))
    assert_same(shardload.load(**hub.at("x.pt", scheme), config=IN_STEPS, progress=expire), STATE)
    assert hub.signing_key == 1
    assert hub.take_counts()["resolves"] <= (3 if scheme == "hf" else 13)


def test_a_repository_of_shards(hub):
    samples.write("safetensors-shards", hub.folder)
    assert_same(shardload.load(**hub.at("")), samples.weights())
    with pytest.raises(FileNotFoundError, match=r"absent\.pt does not exist"):
        shardload.load(**hub.at("absent.pt"))


def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(shardload.ShardloadError, match="HF_HUB_OFFLINE is set"):
        shardload.load(**hub.at("x.pt"))


@both_uris
@pytest.mark.parametrize("form", ["seconds", "date", "ratelimit", "too long"])
def test_a_rate_limit_is_waited_out(form, scheme, hub, monkeypatch, caplog):
    waits = []

    class Event(threading.Event):
        def wait(self, timeout=None):
            waits.append(timeout)

    monkeypatch.setattr(source, "Event", Event)
    headers = {
        "seconds": {"Retry-After": "100"},
        "date": {"Retry-After": email.utils.formatdate(time.time() + 100, usegmt=True)},
        "ratelimit": {"RateLimit": '"resolvers";r=0;t=100'},
        "too long": {"Retry-After": "86400"},
    }
    hub.rate_limits = [headers[form]]
    assert_same(shardload.load(**hub.at("x.pt", scheme)), STATE)
    assert max(waits) == pytest.approx(300 if form == "too long" else 100, abs=50)
    assert "as the store asks" in caplog.text


def test_a_missing_repository_is_no_new_run(hub):
    hub.put("run/step-1.pt", STATE)
    options = {"storage_options": hub.at("")["storage_options"]}
    assert shardload.latest("hf://org/model/run", **options) == "hf://org/model/run/step-1.pt"
    assert shardload.latest("hf://org/model/absent", **options) is None
    with pytest.raises(FileNotFoundError, match="does not exist"):
        shardload.latest("hf://org/other/run", **options)

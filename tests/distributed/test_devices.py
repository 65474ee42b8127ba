"""Which GPU a rank picks, on a pretended machine with four."""

import pytest
import torch

import shardload
from shardload._distributed.devices import own_device


def pretend(monkeypatch, environment, current=0):
    for name in ("LOCAL_RANK", "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(
        torch.version, "hip", "7.0" if "HIP_VISIBLE_DEVICES" in environment else None
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)


@pytest.mark.parametrize(
    ("asked", "current", "environment", "ray_gpus", "expected"),
    [
        ("auto", 0, {}, None, "cuda:0"),
        ("auto", 0, {"LOCAL_RANK": "2"}, None, "cuda:2"),  # torchrun
        ("cuda", 3, {"LOCAL_RANK": "2"}, None, "cuda:3"),  # after torch.cuda.set_device
        ("cuda", 0, {"LOCAL_RANK": "1"}, None, "cuda:0"),  # after set_device(0)
        ("auto", 0, {"CUDA_VISIBLE_DEVICES": "5"}, ["5"], "cuda:0"),  # a Ray actor
        ("auto", 0, {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, ["6"], "cuda:2"),  # Ray Train
        ("auto", 0, {"HIP_VISIBLE_DEVICES": "5"}, ["5"], "cuda:0"),  # a Ray actor on AMD
        ("auto", 0, {"HIP_VISIBLE_DEVICES": "2, 3", "CUDA_VISIBLE_DEVICES": "3"}, ["3"], "cuda:1"),
        ("auto", 0, {}, ["1"], "cuda:1"),  # Ray told not to set the variable
        ("auto", 0, {}, [], "cpu"),  # an actor that owns no GPU
        ("cuda:1", 0, {"LOCAL_RANK": "2"}, None, "cuda:1"),
        ("cpu", 0, {}, ["1"], "cpu"),
    ],
)
def test_a_rank_picks_its_own_gpu(asked, current, environment, ray_gpus, expected, monkeypatch):
    pretend(monkeypatch, environment, current)
    assert own_device("x.pt", asked, ray_gpus) == torch.device(expected)


def test_a_gpu_of_rays_that_is_hidden(monkeypatch):
    pretend(monkeypatch, {"CUDA_VISIBLE_DEVICES": "0,1"})
    with pytest.raises(shardload.MismatchError, match=r"GPU 5.*only 0,1.*CUDA_VISIBLE_DEVICES"):
        own_device("x.pt", "auto", ["5"])


def test_a_device_that_does_not_exist():
    with pytest.raises(shardload.MismatchError, match=r"cuda:99.*device='cpu'"):
        own_device("x.pt", "cuda:99")
    with pytest.raises(ValueError, match="'gpu'"):
        own_device("x.pt", "gpu")

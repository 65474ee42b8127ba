"""Which GPU a rank picks, on a pretended machine with four."""

import pytest
import torch

import shardload
from shardload._distributed.devices import own_device


@pytest.mark.parametrize(
    ("asked", "current", "environment", "ray_gpus", "expected"),
    [
        ("auto", 0, {}, None, "cuda:0"),
        ("auto", 0, {"LOCAL_RANK": "2"}, None, "cuda:2"),  # torchrun
        ("cuda", 3, {"LOCAL_RANK": "2"}, None, "cuda:3"),  # after torch.cuda.set_device
        ("auto", 0, {"CUDA_VISIBLE_DEVICES": "5"}, ["5"], "cuda:0"),  # a Ray actor
        ("auto", 0, {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, ["6"], "cuda:2"),  # Ray Train
        ("auto", 0, {}, ["1"], "cuda:1"),  # Ray told not to set the variable
        ("auto", 0, {}, [], "cpu"),  # an actor that owns no GPU
        ("cuda:1", 0, {"LOCAL_RANK": "2"}, None, "cuda:1"),
        ("cpu", 0, {}, ["1"], "cpu"),
    ],
)
def test_a_rank_picks_its_own_gpu(asked, current, environment, ray_gpus, expected, monkeypatch):
    for name in ("LOCAL_RANK", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    assert own_device("x.pt", asked, ray_gpus) == torch.device(expected)


def test_a_device_that_does_not_exist():
    with pytest.raises(shardload.MismatchError, match=r"cuda:99.*device='cpu'"):
        own_device("x.pt", "cuda:99")
    with pytest.raises(ValueError, match="'gpu'"):
        own_device("x.pt", "gpu")

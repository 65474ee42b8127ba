import pytest
import safetensors.torch
import torch
from huggingface_hub import constants

import shardload

pytestmark = [pytest.mark.hub, pytest.mark.skipif(constants.HF_HUB_OFFLINE, reason="offline")]


def test_a_model_on_the_hub_is_read_by_ranges(gpt2_folder):
    reports = []
    loaded = shardload.load(
        "hf://openai-community/gpt2", include="h.0.attn.c_*", on_report=reports.append
    )
    expected = safetensors.torch.load_file(f"{gpt2_folder}/model.safetensors")
    assert len(loaded) == 4
    assert all(torch.equal(tensor, expected[name]) for name, tensor in loaded.items())
    assert reports[0].bytes_read < 10e6

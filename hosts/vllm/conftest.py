import os

import pytest
import torch.distributed as dist

os.environ.update(
    VLLM_TARGET_DEVICE="cpu", VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1"
)


@pytest.fixture(scope="session", autouse=True)
def one_rank(tmp_path_factory):
    root = tmp_path_factory.mktemp("vllm")
    os.environ.update(VLLM_CACHE_ROOT=str(root / "cache"), VLLM_CONFIG_ROOT=str(root / "cache"))
    dist.init_process_group("gloo", f"file://{root}/rendezvous", rank=0, world_size=1)

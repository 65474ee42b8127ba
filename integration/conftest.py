import contextlib

import pytest
import torch

from integration.support.ranks import Ranks
from tests.support import minio as minio_server


@pytest.fixture(scope="module")
def cluster():
    import ray

    from shardload._ray.start import start_local_ray

    start_local_ray(num_cpus=8)
    yield ray
    ray.shutdown()


@pytest.fixture(scope="module")
def actors(cluster):
    @cluster.remote(num_cpus=0)
    class Server:
        label = "mine"

    return [Server.remote() for _ in range(3)]


@pytest.fixture(scope="module")
def ranks():
    """`ranks(n)` is a gloo group of n processes. One group lives at a time."""
    with contextlib.ExitStack() as stack:
        current = []

        def of_size(size):
            if not current or current[0].size != size or current[0].is_broken:
                stack.close()
                current[:] = [stack.enter_context(Ranks(size))]
            return current[0]

        yield of_size


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    if not minio_server.is_installed():
        pytest.skip("minio is not on PATH")
    with minio_server.serve(tmp_path_factory.mktemp("minio")) as options:
        yield options


@pytest.fixture(scope="session")
def gpt2_folder():
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(
            "openai-community/gpt2", allow_patterns=["model.safetensors", "config.json"]
        )
    except Exception as error:
        pytest.skip(f"GPT-2 cannot be downloaded: {type(error).__name__}")


@pytest.fixture(scope="session")
def gpt2_file(gpt2_folder, tmp_path_factory):
    """Real weights as torch.save writes them, with the head tied to the embedding."""
    from transformers import GPT2LMHeadModel

    path = tmp_path_factory.mktemp("gpt2") / "gpt2.pt"
    torch.save(GPT2LMHeadModel.from_pretrained(gpt2_folder).state_dict(), path)
    yield path
    path.unlink()

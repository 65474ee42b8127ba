"""Every test here runs on CUDA, and with the same body on the CPU with late copies."""

import pytest
import torch

from tests.support.late_copies import like_a_gpu

_NEEDS_GPU = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.device_count(), reason="no GPU")]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=_NEEDS_GPU)])
def device(request):
    with like_a_gpu(request.param):
        yield request.param

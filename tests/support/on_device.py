"""What the tests in tests/gpu share. `device` is "cuda" or "cpu"."""

import contextlib

import torch
from torch import nn

import shardload

# Every buffer is used many times over, so one that is reused too early shows.
TIGHT = shardload.Config(staging_bytes="256KiB", stream_bytes="1MiB", concurrency=4)


@contextlib.contextmanager
def busy_stream(device):
    """Work that is queued in here starts late, on a stream that is not the default one."""
    if device == "cpu":
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)  # cycles
        yield
    torch.cuda.synchronize()


def weights():
    seeded = torch.Generator().manual_seed(0)
    state = {f"w{n}": torch.randn(301 + n, 257, generator=seeded) for n in range(8)}
    return state | {
        "half": torch.randn(1001, generator=seeded).bfloat16(),
        "odd": torch.arange(255, dtype=torch.uint8),
        "steps": torch.arange(50_000),
        "transposed": torch.randn(130, 70, generator=seeded).T,
    }


def cast(state, dtype):
    return {n: t.to(dtype) if dtype and t.is_floating_point() else t for n, t in state.items()}


def network(device):
    with torch.device(device):
        return nn.Sequential(nn.Linear(300, 401), nn.LayerNorm(401), nn.Linear(401, 203))


def trained():
    """The state of a `network` and its AdamW after one step, on the CPU."""
    torch.manual_seed(0)
    model = network("cpu")
    adam = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 300)).square().sum().backward()
    adam.step()
    return {"model": model.state_dict(), "optimizer": adam.state_dict()}


def assert_on(device, got, want):
    """`got` is on the current `device`, and has the names, dtypes and values of `want`."""
    assert sorted(got) == sorted(want)
    for name, tensor in got.items():
        assert tensor.device == torch.empty(0, device=device).device, name
        assert tensor.dtype == want[name].dtype, name
        assert torch.equal(tensor.cpu(), want[name]), name


def assert_resumed(device, model, adam, saved, cut=lambda whole: whole):
    """`cut` gives this rank's part of a saved tensor."""

    def local(tensor):
        return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()

    for number, (name, parameter) in enumerate(model.named_parameters()):
        want = {"value": saved["model"][name], **saved["optimizer"]["state"][number]}
        got = {"value": parameter, **adam.state[parameter]}
        assert got.pop("step").item() == want.pop("step").item()
        got, want = {k: local(t) for k, t in got.items()}, {k: cut(t) for k, t in want.items()}
        assert_on(device, got, want)

"""A run whose tensors and random numbers are a device's."""

import torch

import shardload
from tests.support.runs import Box, make_model, seed_all


def test_a_run_on_a_device_resumes_exactly(device, tmp_path):
    def make(seed):
        seed_all(seed)
        model, box = make_model().to(device), Box(torch.rand(3, device=device))
        optimizer = torch.optim.AdamW(model.parameters())
        run = shardload.CheckpointManager(tmp_path, model, optimizer=optimizer, state={"box": box})

        def step():
            loss = model(torch.randn(4, 8, device=device)).square().mean() * box.value.sum()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        return run, step, box

    run, step, _ = make(0)
    with run:
        step()
        run.save(0)
        want = [step() for _ in range(3)]
    run, step, box = make(1)
    assert run.restore() == 0
    assert box.value.device.type == device
    assert [step() for _ in range(3)] == want

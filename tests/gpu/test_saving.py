"""Saves of tensors that are on a device, whose bytes pass through a few staging buffers."""

from unittest import mock

import pytest
import torch

import shardload
from shardload._memory import ring
from shardload._write import saving
from shardload._write.fingerprints import fingerprint
from shardload._write.memory import Queues
from shardload._write.shares import share_of
from tests.support.compare import assert_same
from tests.support.on_device import busy_stream, weights

TIGHT = shardload.Config(staging_bytes="256KiB", chunk_bytes="200KiB")


def test_save_follows_the_callers_stream_through_bounded_staging(device, tmp_path):
    want, made, of_size = weights(), [], ring.Buffer.of_size
    state = {name: tensor.to(device).neg() for name, tensor in want.items()}
    watched = mock.Mock(of_size=lambda *arguments: made.append(of_size(*arguments)) or made[-1])
    with busy_stream(device), mock.patch.object(ring, "Buffer", watched):
        for tensor in state.values():
            tensor.neg_()
        shardload.save(state, tmp_path / "a.pt", config=TIGHT)
    assert_same(torch.load(tmp_path / "a.pt", map_location="cpu"), want)
    assert torch.load(tmp_path / "a.pt")["odd"].device == state["odd"].device
    assert 0 < sum(buffer.tensor.nbytes for buffer in made) <= TIGHT.staging_bytes
    assert device == "cpu" or all(buffer.tensor.is_pinned() for buffer in made)


def test_async_save_has_its_copy_when_it_returns(device, tmp_path):
    want = weights()
    state = {name: tensor.to(device).neg() for name, tensor in want.items()}
    with busy_stream(device):
        for tensor in state.values():
            tensor.neg_()
        future = shardload.async_save(state, tmp_path / "a.pt", config=TIGHT)
        for tensor in state.values():
            tensor.zero_()
    future.result()
    assert_same(torch.load(tmp_path / "a.pt", map_location="cpu"), want)
    assert device == "cpu" or saving._alone.memory[0].bytes.is_pinned()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_fingerprint_sees_signs_order_and_the_last_byte(dtype, device):
    def of(tensor):
        share = share_of("", "", tensor)
        return fingerprint(share.blocks[0][1], Queues([share]))

    first = torch.arange(1, 67).to(device, dtype).view(6, 11)
    last = first.clone()
    last[-1, -1] += 1
    assert of(first) == of(first.T.contiguous().T)
    assert len({of(tensor) for tensor in (first, -first, first.flip(0), last)}) == 4

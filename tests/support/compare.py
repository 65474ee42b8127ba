"""Compares a loaded object with torch.load's, bit for bit."""

import warnings

import numpy as np
import torch


def assert_same(got, want, *, layout=True):
    """With `layout`, strides and which tensors overlap in memory must match too."""
    pairs = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _compare(got, want, "", pairs, set())
    if not layout:
        return
    for ours, theirs in pairs:
        assert ours.stride() == theirs.stride()
    pairs = [pair for pair in pairs if pair[1].numel()][:200]
    for at, (a, b) in enumerate(pairs):
        for c, d in pairs[:at]:
            if _overlap(b, d):
                assert a.data_ptr() - c.data_ptr() == b.data_ptr() - d.data_ptr(), "a tie was lost"
            else:
                assert not _overlap(a, c), "separate tensors share memory"


def raw(tensor):
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    width = tensor.dtype.itemsize
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(width)
    return (tensor.view(bits) if bits else tensor).numpy().tobytes()


def _overlap(a, b):
    def end(t):
        last = sum((n - 1) * step for n, step in zip(t.shape, t.stride(), strict=True))
        return t.data_ptr() + (last + 1) * t.element_size()

    return a.data_ptr() < end(b) and b.data_ptr() < end(a)


def _compare(got, want, path, pairs, seen):
    assert type(got) is type(want), f"{path}: {type(got)} is not {type(want)}"
    if id(want) in seen:
        return
    if isinstance(want, torch.Tensor):
        _compare_tensors(got, want, path, pairs)
    elif isinstance(want, torch.storage.TypedStorage):
        assert (got.dtype, got.untyped().tolist()) == (want.dtype, want.untyped().tolist()), path
    elif isinstance(want, np.ndarray):
        assert (got.dtype, got.shape, got.tobytes()) == (want.dtype, want.shape, want.tobytes())
    elif isinstance(want, dict):
        assert list(got) == list(want), f"{path}: keys {list(got)} are not {list(want)}"
        for key in want:
            _compare(got[key], want[key], f"{path}.{key}", pairs, seen | {id(want)})
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), path
        for at, (ours, theirs) in enumerate(zip(got, want, strict=True)):
            _compare(ours, theirs, f"{path}.{at}", pairs, seen | {id(want)})
    elif isinstance(want, type) or not hasattr(want, "__dict__"):
        assert got == want or repr(got) == repr(want), f"{path}: {got!r} is not {want!r}"
    is_opaque = isinstance(want, type | torch.storage.TypedStorage)
    if hasattr(want, "__dict__") and not (is_opaque or getattr(want, "is_nested", False)):
        _compare(vars(got), vars(want), f"{path}.__dict__", pairs, seen | {id(want)})


def _compare_tensors(got, want, path, pairs):
    traits = ("dtype", "layout", "device", "requires_grad", "is_nested")
    assert [getattr(got, t) for t in traits] == [getattr(want, t) for t in traits], path
    if want.is_nested:
        assert list(map(raw, got.unbind())) == list(map(raw, want.unbind())), path
        return
    assert got.shape == want.shape, f"{path}: {got.shape} is not {want.shape}"
    if want.is_meta:
        return
    if want.is_quantized:
        assert got.qscheme() == want.qscheme(), path
        got, want = got.dequantize(), want.dequantize()
    elif want.layout != torch.strided:
        got, want = got.to_dense(), want.to_dense()
    else:
        pairs.append((got, want))
    assert raw(got) == raw(want), f"{path}: the values differ"

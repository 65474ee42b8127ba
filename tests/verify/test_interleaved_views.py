"""A stream may read the bytes under interleaved views many times, and must check each reading."""

import itertools

import pytest
import torch

import shardload
from tests.support.bucket import patient
from tests.support.cases import save
from tests.support.compare import raw

FUSED = torch.arange(600_000.0).view(500, 1200)
SAVED = dict(zip("qkv", FUSED.chunk(3, 1), strict=True))


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("reading", range(4))
def test_a_bit_flipped_in_any_reading_is_put_right(bucket, legacy, reading):
    def flip_once(request):
        first, _, last = (request.headers["Range"] or "bytes=0-0")[6:].partition("-")
        if first and int(first) <= at <= int(last) and next(readings) == reading:
            request.flip_at = at

    data, readings = save(SAVED, legacy), itertools.count()
    at = data.index(raw(FUSED[250, 400 * (reading - (not legacy)) % 1200 :][:8]))
    bucket.put("x.pt", data)
    bucket.keep_checksums()
    bucket.intercept = flip_once
    tensors = shardload.stream(**bucket.at("x.pt", "gs"), config=patient(stream_bytes="512KiB"))
    assert all(torch.equal(tensor, SAVED[name]) for name, tensor in tensors)
    assert tensors.report.checksum == "verified"

"""The validator accepts exactly one arrival of every chunk, with the saved CRC."""

import io
import zlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardload
from shardload._engine.ledger import Ledger
from shardload._types.work import Chunk, Receipt
from tests.support.cases import save

VALUES = torch.arange(256, dtype=torch.uint8)
MANIFEST = shardload.inspect(io.BytesIO(save({"layer": {"weight": VALUES}})))


def ledger_for(edges):
    chunks = [Chunk(n, 0, *span, 2) for n, span in enumerate(zip(edges, edges[1:], strict=False))]  # noqa: RUF007
    receipts = [Receipt(*c[:4], zlib.crc32(VALUES[c.start : c.stop].numpy())) for c in chunks]
    return Ledger(MANIFEST, MANIFEST.records, chunks, (), checksum=True), chunks, receipts


@settings(derandomize=True, deadline=None, database=None)
@given(st.sets(st.integers(1, 255), max_size=12), st.randoms(use_true_random=False), st.booleans())
def test_any_cut_in_any_order_passes_unless_a_crc_is_wrong(cuts, rng, spoil):
    ledger, chunks, receipts = ledger_for([0, *sorted(cuts), 256])
    rng.shuffle(receipts)
    if spoil:
        receipts[0] = receipts[0]._replace(crc=receipts[0].crc ^ 1)
    ledger.enter(2, chunks, receipts)
    assert ledger.suspects() == (chunks if spoil else [])
    assert (ledger.statuses() == {"verified"}) is not spoil


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (lambda r: r[:1], "bytes 100-256 .* is missing"),
        (lambda r: [*r, r[0]], "bytes 0-100 .* arrived twice"),
        (lambda r: [r[0]._replace(stop=101), r[1]], "bytes 0-101 .* overlaps"),
        (lambda r: [r[0]._replace(stop=90), r[1]], "bytes 0-100 .* short: only 90"),
        (lambda r: [*r, r[0]._replace(chunk=9)], "bytes 0-100 .* not planned"),
    ],
)
def test_a_wrong_arrival_names_record_tensor_range_and_rank(tamper, message):
    ledger, chunks, receipts = ledger_for([0, 100, 256])
    with pytest.raises(shardload.IncompleteLoadError, match=message) as caught:
        ledger.enter(2, chunks, tamper(receipts))
    caught.match(r"'data/0' \(tensor 'layer\.weight'\), on rank 2")


@pytest.mark.parametrize("edges", [[0, 100], [16, 256], [0, 100, 90, 256]])
def test_a_plan_that_does_not_tile_a_record_is_caught_too(edges):
    ledger, chunks, receipts = ledger_for(edges)
    kept = [n for n, chunk in enumerate(chunks) if chunk.start < chunk.stop]
    ledger = Ledger(MANIFEST, MANIFEST.records, [chunks[n] for n in kept], (), checksum=False)
    ledger.enter(2, [chunks[n] for n in kept], [receipts[n] for n in kept])
    with pytest.raises(shardload.IncompleteLoadError, match=r"missing|overlaps"):
        ledger.suspects()


def test_a_record_is_corrupt_only_once_it_reads_the_same_twice():
    ledger, chunks, [good] = ledger_for([0, 256])
    for crc, verdict in ((1, False), (2, False), (2, True)):
        ledger.enter(2, chunks, [good._replace(crc=crc)])
        assert (ledger.suspects() == [], bool(ledger.damage)) == (verdict, verdict)
    assert ledger.corruption().tensors == ("layer.weight",)


def test_a_second_rank_must_get_the_same_bytes():
    _, [chunk], [good] = ledger_for([0, 256])
    twin = Chunk(1, 0, 0, 256, 3, twin_of=0)
    ledger = Ledger(MANIFEST, MANIFEST.records, [chunk, twin], (), checksum=True)
    ledger.enter(2, [chunk], [good])
    ledger.enter(3, [twin], [good._replace(chunk=1, crc=5)])
    assert ledger.suspects() == [twin]

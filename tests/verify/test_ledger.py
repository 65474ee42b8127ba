"""The validator accepts exactly one arrival of every chunk, with the saved CRC."""

import io
import zlib
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardload
from shardload._distributed.channel import Channel
from shardload._distributed.process_groups import channel_for
from shardload._formats.manifest_builder import ParseOptions
from shardload._types.work import Chunk, Receipt
from shardload._verify.ledger import Ledger
from shardload._verify.receipts import Receipts, digest_of
from tests.support.cases import save
from tests.support.simulated import outcomes_of_ranks, run_ranks

VALUES = torch.arange(256, dtype=torch.uint8)
MANIFEST = shardload.inspect(io.BytesIO(save({"layer": {"weight": VALUES}})))


class Books:
    """A ledger with one transfer."""

    def __init__(self, channel, chunks, checksum=True, **options):
        crossing = [0] if channel else []
        if channel is None:
            (channel := Channel()).rank = 2
        self._ledger = Ledger(channel, MANIFEST, ParseOptions(checksum=checksum), 1 << 20)
        self._receipts = Receipts(self._ledger.diagnosis, chunks, crossing=crossing, **options)
        self.enter = self._receipts.enter

    def suspects(self):
        found = self._ledger.audit(self._receipts, is_last=True)
        return found.chunks if found else []

    @property
    def statuses(self):
        return {self._ledger.findings.status} - {"unavailable"}


def ledger_for(spans, channel=None, **options):
    chunks = [Chunk(0, *span) for span in spans]
    receipts = [Receipt(*c, zlib.crc32(VALUES[c.start : c.stop].numpy())) for c in chunks]
    return Books(channel, chunks, **options), chunks, receipts


@settings(derandomize=True, deadline=None, database=None)
@given(st.sets(st.integers(1, 255), max_size=12), st.randoms(use_true_random=False), st.booleans())
def test_any_cut_in_any_order_passes_unless_a_crc_is_wrong(cuts, rng, spoil):
    ledger, chunks, receipts = ledger_for(pairwise([0, *sorted(cuts), 256]))
    rng.shuffle(receipts)
    if spoil:
        receipts[0] = receipts[0]._replace(crc=receipts[0].crc ^ 1)
    ledger.enter(chunks, receipts)
    assert ledger.suspects() == (chunks if spoil else [])
    assert (ledger.statuses == {"verified"}) is not spoil


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.sets(st.integers(1, 255), max_size=12), st.randoms(use_true_random=False), st.booleans())
def test_every_rank_reaches_the_verdict_on_a_record_that_crosses_them(cuts, rng, spoil):
    spans = {span: rng.randrange(4) for span in pairwise([0, *sorted(cuts), 256])}

    def judge(group):
        own = [span for span, rank in spans.items() if rank == group.rank()]
        ledger, chunks, receipts = ledger_for(own, channel_for(group))
        ledger.enter(chunks, [r._replace(crc=r.crc ^ (spoil and not r.start)) for r in receipts])
        return ledger.suspects() == (chunks if spoil else []), ledger.statuses

    assert run_ranks(4, judge) == [(True, set() if spoil else {"verified"})] * 4


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (lambda r: r[:1], "bytes 100-256 .* is missing"),
        (lambda r: [*r, r[0]], "bytes 0-100 .* arrived twice"),
        (lambda r: [r[0]._replace(stop=101), r[1]], "bytes 0-101 .* overlaps"),
        (lambda r: [r[0]._replace(stop=90), r[1]], "bytes 0-100 .* short: only 90"),
        (lambda r: [*r, r[0]._replace(start=9)], "bytes 9-100 .* not planned"),
    ],
)
def test_a_wrong_arrival_names_record_tensor_range_and_rank(tamper, message):
    ledger, chunks, receipts = ledger_for([(0, 100), (100, 256)])
    with pytest.raises(shardload.IncompleteLoadError, match=message) as caught:
        ledger.enter(chunks, tamper(receipts))
    caught.match(r"'data/0' \(tensor 'layer\.weight'\), on rank 2")


UNTILED = [
    [(0, 100)],
    [(16, 256)],
    [(0, 100), (90, 256)],
    [(0, 100), (116, 256)],
    [(0, 128), (64, 192)],  # as many bytes as the record has
]


@pytest.mark.parametrize("spans", UNTILED)
def test_a_plan_that_does_not_tile_a_record_is_caught_too(spans):
    ledger, chunks, receipts = ledger_for(spans, checksum=False)
    ledger.enter(chunks, receipts)
    with pytest.raises(shardload.IncompleteLoadError, match=r"missing|overlaps"):
        ledger.suspects()


@pytest.mark.parametrize("spans", [*UNTILED, [(0, 256), (0, 256)]])
def test_so_are_plans_of_several_ranks_that_do_not(spans):
    def judge(group):
        ledger, chunks, receipts = ledger_for(
            spans[group.rank() :][:1], channel_for(group), checksum=False
        )
        ledger.enter(chunks, receipts)
        ledger.suspects()

    for outcome in outcomes_of_ranks(2, judge):
        assert isinstance(outcome, shardload.IncompleteLoadError)
        assert "'layer.weight'), a part is missing or overlaps" in str(outcome)


def test_a_record_is_corrupt_only_once_it_reads_the_same_twice():
    ledger, chunks, [good] = ledger_for([(0, 256)])
    for crc in (1, 2):
        ledger.enter(chunks, [good._replace(crc=crc)])
        assert ledger.suspects() == chunks
    ledger.enter(chunks, [good._replace(crc=2)])
    with pytest.raises(shardload.CorruptCheckpointError) as caught:
        ledger.suspects()
    assert caught.value.tensors == ("layer.weight",)


def test_a_chunk_that_has_read_the_same_twice_is_not_read_again():
    ledger, chunks, [steady, other] = ledger_for([(0, 100), (100, 256)])
    for crc, suspects in ((1, chunks), (2, chunks[1:])):
        ledger.enter(chunks, [steady, other._replace(crc=crc)])
        assert ledger.suspects() == suspects


def test_only_the_chunk_with_a_bad_header_is_read_again():
    ledger, chunks, [first, second] = ledger_for([(0, 100), (100, 256)])
    ledger.enter(chunks, [first._replace(flaw="has a bad header"), second])
    assert ledger.suspects() == chunks[:1]
    ledger.enter(chunks[:1], [first._replace(flaw="has a bad header")])
    with pytest.raises(shardload.CorruptCheckpointError, match="has a bad header"):
        ledger.suspects()


def test_part_of_a_record_is_verified_only_against_a_known_digest():
    digest = digest_of(ledger_for([(16, 40), (40, 100)])[2], MANIFEST.records[0])
    for expected, suspects, statuses in [
        ({}, 0, {"partial"}),
        ({0: digest}, 0, {"verified"}),
        ({0: digest._replace(crc=digest.crc ^ 4)}, 1, set()),
    ]:
        ledger, chunks, receipts = ledger_for([(16, 100)], partial={0}, expected=expected)
        ledger.enter(chunks, receipts)
        assert (len(ledger.suspects()), ledger.statuses) == (suspects, statuses)

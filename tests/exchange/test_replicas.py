"""Bytes that several ranks want: how they travel, how often they are handled, and where to."""

import contextlib
import random
import threading
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from zlib_ng import zlib_ng

import shardload
from shardload import Config
from shardload._exchange import exchange, lanes, receiver, rounds
from shardload._formats.dcp import items as dcp_items
from shardload._memory.destinations import Destinations
from shardload._memory.ring import Buffer
from shardload._read import reader, session
from shardload._types.geometry import Box
from tests.exchange.test_many_ranks import (
    assert_each_has_its_part,
    load_boxes,
    load_layout,
    random_weights,
)
from tests.support import samples
from tests.support.late_copies import like_a_gpu, like_nccl
from tests.support.simulated import outcomes_of_ranks, run_ranks

TIGHT = Config(staging_bytes="256KiB")
SAVED = {
    f"t{n}": torch.randn(rows, 128, generator=torch.Generator().manual_seed(n))
    for n, rows in enumerate([400, 2, 2, 90, 2, 700, 50, 2])
}
NBYTES = sum(tensor.nbytes for tensor in SAVED.values())


@pytest.fixture
def path(tmp_path):
    torch.save(SAVED, tmp_path / "x.pt")
    return tmp_path / "x.pt"


@pytest.fixture(params=["gloo", "gloo to a GPU", "nccl"])
def backend(request):
    with contextlib.ExitStack() as stack:
        if request.param != "gloo":
            stack.enter_context(like_a_gpu("cpu"))
        if request.param == "nccl":
            stack.enter_context(like_nccl("cpu"))
        yield request.param


@pytest.fixture
def work(monkeypatch):
    """The bytes that all ranks checksum in the exchange, pack and place, and on which threads."""
    done, lock = SimpleNamespace(nbytes=Counter(), threads=set()), threading.Lock()

    def counted(kind, function, size):
        def call(*arguments):
            with lock:
                done.nbytes[kind] += int(size(*arguments))
                done.threads.add(threading.current_thread().name)
            return function(*arguments)

        return call

    crc32 = counted("checksummed", zlib_ng.crc32, len)
    pack = counted("packed", rounds.pack, lambda sent, *_: (sent.high - sent.low).sum())
    place = counted("placed", Destinations.place, lambda _, item, data, start: len(data))
    for module in (receiver, rounds):
        monkeypatch.setattr(module, "zlib_ng", SimpleNamespace(crc32=crc32))
    monkeypatch.setattr(rounds, "pack", pack)
    monkeypatch.setattr(Destinations, "place", place)
    return done


def fill(group, where, config=TIGHT, dtype=torch.float):
    state = {name: torch.zeros_like(tensor, dtype=dtype) for name, tensor in SAVED.items()}
    report = shardload.load_into(state, **where, group=group, config=config).report
    assert all(torch.equal(state[name], SAVED[name].to(dtype)) for name in SAVED)
    return report, group.collectives


@pytest.mark.parametrize("dtype", [torch.float, torch.half], ids=str)
def test_what_all_ranks_want_is_never_packed(backend, dtype, path, work):
    for report, collectives in run_ranks(4, lambda group: fill(group, {"uri": path}, dtype=dtype)):
        assert report.checksum == "verified"
        assert set(collectives) == {"all_gather" if backend == "nccl" else "broadcast"}
    assert work.nbytes["packed"] == 0
    # By the three that receive it. With a large piece, the read's own CRC is sent.
    least, most = (0, 0) if backend == "nccl" else (3 * NBYTES, 3.1 * NBYTES)
    assert least <= work.nbytes["checksummed"] <= most
    assert work.threads == {"shardload-exchange"}
    if (backend, dtype) == ("gloo", torch.float):  # only the small ones
        assert work.nbytes["placed"] < 0.1 * NBYTES
    else:
        assert work.nbytes["placed"] == 4 * NBYTES


@pytest.mark.parametrize("kind", ["unchecked", "swapped", "part", "safetensors", "dcp", "zero2"])
def test_a_reads_crc_is_sent_only_if_it_is_of_the_bytes_that_travel(kind, tmp_path):
    saved = {name: SAVED[name] for name in ("t0", "t1", "t3")}
    saved["t0"] = saved["t0"][5:-5] if kind == "part" else saved["t0"]
    if kind == "dcp":  # enough pieces for their CRCs to be read with them
        saved |= {f"p{n}": torch.randn(8, 128) for n in range(dcp_items._FEWEST_TO_PREDICT)}
    path = samples.write(kind if kind in samples.FORMATS else "torch", tmp_path, saved)
    if kind == "swapped":
        swapped = {name: torch.from_numpy(t.numpy().byteswap()) for name, t in saved.items()}
        with mock.patch("sys.byteorder", "big"):
            torch.save(swapped, path)

    def load(group):
        state = {name: torch.zeros_like(tensor) for name, tensor in saved.items()}
        config = Config(staging_bytes="256KiB", chunk_bytes="16KiB")
        shardload.load_into(state, path, group=group, config=config, checksum=kind != "unchecked")
        return all(torch.equal(state[name], saved[name]) for name in saved)

    assert run_ranks(2, load) == [True] * 2


def test_on_a_device_each_byte_is_uploaded_once(path, monkeypatch):
    copy, uploaded, stripes = torch.Tensor.copy_, [], []

    def of_size(*arguments, make=Buffer.of_size):
        stripes.append(buffer := make(*arguments))
        return buffer

    def watched(target, source, **keywords):
        if any(source.untyped_storage().data_ptr() == s.tensor.data_ptr() for s in stripes):
            uploaded.append(source.nbytes)
        return copy(target, source, **keywords)

    monkeypatch.setattr("shardload._exchange.exchange.Buffer", SimpleNamespace(of_size=of_size))
    monkeypatch.setattr(torch.Tensor, "copy_", watched)
    with like_a_gpu("cpu"), like_nccl("cpu"):
        run_ranks(4, lambda group: fill(group, {"uri": path}))
    assert sum(uploaded) == NBYTES


@pytest.mark.parametrize("dim", [0, 1])
def test_the_replicas_of_a_shard_are_packed_and_checksummed_once(backend, dim, path, work):
    def half_of(name, shape, rank):
        size = tuple(n // 2 if d == dim else n for d, n in enumerate(shape))
        origin = tuple(n * (rank % 2) * (d == dim) for d, n in enumerate(size))
        return size, [(Box(origin, size), (0, 0))]

    results = run_ranks(6, lambda group: load_boxes(group, {"uri": path}, half_of, TIGHT))
    for rank, (tensors, _, group) in enumerate(results):
        assert all(torch.equal(tensors[n], SAVED[n].chunk(2, dim)[rank % 2]) for n in SAVED)
        assert set(group.collectives) == {"all_to_all"}
    assert work.nbytes["packed"] == NBYTES
    received = 2.5 * NBYTES  # three replicas, less what each has read itself
    assert work.nbytes["checksummed"] <= (0 if backend == "nccl" else 1.02 * (NBYTES + received))
    assert work.threads == {"shardload-exchange"}


@pytest.mark.parametrize(
    ("size", "collectives"), [(4, {"all_to_all"}), (4000, {"all_to_all", "broadcast"})]
)
def test_only_a_long_run_of_replicas_among_shards_gets_its_own_collective(
    size, collectives, tmp_path
):
    saved = {f"t{n}": torch.randn(size) if n % 2 else torch.randn(64, 64) for n in range(8)}
    torch.save(saved, path := tmp_path / "x.pt")

    def columns(name, shape, rank):
        box = Box((0, 32 * rank), (64, 32)) if len(shape) == 2 else Box.whole(shape)
        return box.shape, [(box, (0,) * len(shape))]

    results = run_ranks(2, lambda group: load_boxes(group, {"uri": path}, columns, TIGHT))
    for rank, (tensors, _, group) in enumerate(results):
        for name, whole in saved.items():
            assert torch.equal(
                tensors[name], whole.chunk(2, 1)[rank] if whole.dim() == 2 else whole
            )
        assert set(group.collectives) == collectives


@pytest.mark.parametrize("seed", range(4))
def test_random_replicas_and_shards(backend, seed, tmp_path):
    rng, path = random.Random(seed), tmp_path / "x.pt"
    torch.save(saved := random_weights(rng, 10), path)
    config = Config(staging_bytes=rng.choice([1 << 15, 1 << 17]), stream_bytes=1 << 18)
    size, only = rng.choice([2, 3, 4]), rng.choice([None, "t[1-6]"])

    def load(group):
        streamed = dict(shardload.stream(path, group=group, config=config, include=only))
        assert len(streamed) == (6 if only else 10)
        assert all(torch.equal(tensor, saved[name]) for name, tensor in streamed.items())
        return load_layout(group, {"uri": path}, seed, config)

    assert_each_has_its_part(run_ranks(size, load), saved, seed)


def test_replicas_whose_bits_were_flipped_on_the_way_are_repaired(backend, bucket):
    bucket.put("x.pt", SAVED)
    bucket.faults = {"flip": 0.2}
    config = Config(staging_bytes="256KiB", chunk_bytes="16KiB", retries=30)
    for report, _ in run_ranks(3, lambda group: fill(group, bucket.at("x.pt", "http"), config)):
        assert (report.checksum, report.retries > 0) == ("verified", True)


@pytest.mark.parametrize("moment", [0, 7, -1])
def test_a_broadcast_that_is_spoiled_in_place_is_noticed(moment, path):
    def load(group, spoiled=None):
        def tamper(data):
            if len(data) and group.rank() == 1:
                arrived.append(data.add_(len(arrived) == spoiled).shape)

        group.tamper = tamper
        return fill(group, {"uri": path})

    arrived = []
    run_ranks(3, load)
    spoiled, arrived = moment % len(arrived), []
    for outcome in outcomes_of_ranks(3, lambda group: load(group, spoiled)):
        assert isinstance(outcome, shardload.IncompleteLoadError)


def test_no_read_of_an_exchange_that_was_cut_short_lands_after_the_next_run(path, monkeypatch):
    """As when Ray replaces a worker. The old read is never checked, so it must not come last."""
    is_reading, may_land, has_landed = (threading.Event() for _ in range(3))
    real_run, real_wait, first = reader.ChunkReader.run, session.wait, threading.Lock()

    def late_and_wrong(self):
        if not (self._into._homes and first.acquire(blocking=False)):
            return real_run(self)
        is_reading.set()
        assert may_land.wait(30)
        for home in self._into._homes.values():
            home[:] = bytes(len(home))
        has_landed.set()
        raise ConnectionError

    def wait(arrivals, *timeout):
        if not timeout and not all(arrival.done() for arrival in arrivals):
            may_land.set()
        return real_wait(arrivals, *timeout)

    def read_twice(self, *arguments, real=session.Session.read):
        cut_short.here = True
        with pytest.raises(shardload.WorldError):
            real(self, *arguments)
        cut_short.here = False
        report = real(self, *arguments)
        may_land.set()
        assert has_landed.wait(30)
        return report

    def finish(self, wait_for, real=exchange.Exchange.finish):
        if cut_short.here:
            assert is_reading.wait(30)
            raise shardload.WorldError("a rank was lost")
        return real(self, wait_for)

    cut_short = threading.local()
    monkeypatch.setattr(reader.ChunkReader, "run", late_and_wrong)
    monkeypatch.setattr(session, "wait", wait)
    monkeypatch.setattr(session.Session, "read", read_twice)
    monkeypatch.setattr(exchange.Exchange, "finish", finish)
    config = Config(staging_bytes="256KiB", concurrency=4)
    run_ranks(2, lambda group: fill(group, {"uri": path}, config))


def test_a_round_is_placed_and_the_next_one_packed_while_one_travels(path, monkeypatch):
    """Each step waits for an earlier one of the next round, so in turn they would hang."""
    begun = {
        (name, n): threading.Event() for name in ("prepare", "send", "land") for n in range(99)
    }

    def meeting(name, others):
        real = getattr(rounds.AllToAll, name)

        def method(self, *arguments):
            if self._channel.rank == 0:
                begun[name, self._index].set()
                if self._index + 1 < self._trade.rounds:
                    assert all(begun[other, self._index + 1].wait(20) for other in others)
            real(self, *arguments)

        monkeypatch.setattr(rounds.AllToAll, name, method)

    def most_of(name, shape, rank):
        box = Box((rank % 2, 0), (shape[0] - 1, shape[1]))
        return box.shape, [(box, (0, 0))]

    meeting("prepare", [])
    meeting("send", ["prepare"])
    meeting("land", ["send"])
    run_ranks(4, lambda g: load_boxes(g, {"uri": path}, most_of, Config(staging_bytes="1MiB")))
    assert begun["send", 2].is_set()


@pytest.mark.parametrize("split", ["replicate", "rows"])
def test_an_exchange_stays_within_its_staging(backend, split, path, monkeypatch):
    torch.save({name: tensor.T for name, tensor in SAVED.items()}, path)
    asked = {}

    def buffer(self, nbytes, real=lanes.Lane.buffer):
        asked[self] = max(nbytes, asked.get(self, 0))
        return real(self, nbytes)

    monkeypatch.setattr(lanes.Lane, "buffer", buffer)
    run_ranks(4, lambda group: shardload.load_shard(path, group=group, split=split, config=TIGHT))
    assert len(asked) == 2 * 4
    assert max(asked.values()) <= 1.01 * TIGHT.staging_bytes / 4

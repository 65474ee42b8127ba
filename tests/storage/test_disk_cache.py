import contextlib
import errno
import hashlib
import io
import json
import os
import shutil
import signal
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import fuzz.cache
import shardload
from shardload._base.checksums import Crc
from shardload._read.pipeline import Pipeline
from shardload._read.reader import ChunkReader
from shardload._storage.backends.disk import DiskStore
from shardload._storage.backends.presence import Presence
from shardload._storage.cache import lease, range_file
from tests.support import caches, samples
from tests.support.bucket import BucketHandler, patient
from tests.support.compare import assert_same
from tests.support.simulated import run_ranks

MIB = 1 << 20
STATE = caches.weights()
SIZE = 4 * MIB
NAMES = ["m.pt", "m.safetensors"]


@pytest.fixture(autouse=True)
def patient_with_others(monkeypatch):
    """On a busy machine, a downloader may pause for long without having been stopped."""
    monkeypatch.setattr("shardload._storage.cache.source._PATIENCE_S", 30)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def put(bucket):
    def put(name="m.pt", state=STATE, checksums="CRC32C"):
        path = bucket.put(name, state if name.endswith(".pt") else safetensors.torch.save(state))
        if checksums:
            bucket.keep_checksums(checksums)
        return path

    return put


@pytest.fixture
def load(bucket, folder):
    """Checks the tensors, and returns the report and the bytes served."""

    def load(name="m.pt", state=STATE, scheme="s3", settings=None, **keywords):
        config = patient(**{"cache_dir": folder, **(settings or {})})
        bucket.take_counts()
        shard = shardload.load_shard(**bucket.at(name, scheme), config=config, **keywords)
        if state is not None:
            assert_same(samples.by_name(dict(shard)), state, layout=False)
        return shard.report, served(bucket)

    return load


def served(bucket):
    return bucket.take_counts()["bytes"]


def flip_once(bucket, offset):
    def intercept(request):
        first, _, last = request.headers.get("Range", "bytes=0-0")[6:].partition("-")
        if int(first) <= offset <= int(last):
            request.flip_at, bucket.intercept = offset, None

    bucket.intercept = intercept


@pytest.mark.parametrize("kind", samples.FORMATS)
def test_a_second_load_of_any_format_asks_only_for_versions(kind, bucket, folder):
    path = samples.write(kind, bucket.folder / "x")
    bucket.keep_checksums()
    where = bucket.at(str(path.relative_to(bucket.folder))) | {"config": patient(cache_dir=folder)}
    first, asked = shardload.load_shard(**where), []
    bucket.intercept = lambda r: asked.append(r.headers["Range"] or "list-type" in r.query)
    second = shardload.load_shard(**where)
    assert_same(shardload.load(**where), shardload.load(path))
    assert set(asked) <= {"bytes=0-0", True}
    assert second.report.bytes_from_cache == second.report.bytes_read > 0
    assert (second.report.checksum, second.report.requests) == (first.report.checksum, 0)


@pytest.mark.parametrize("transport", ["auto", "fsspec"])
@pytest.mark.parametrize("scheme", ["s3", "gs", "http"])
def test_a_replaced_object_is_fetched_and_a_deleted_one_is_missed(scheme, transport, put, load):
    how = {"scheme": scheme, "settings": {"transport": transport}}
    put()
    load(**how)
    assert load(**how)[1] <= 1
    path = put(state=(other := caches.weights(1)))
    assert load(state=other, **how)[1] >= SIZE
    path.unlink()
    with pytest.raises(FileNotFoundError):
        load(**how)


def test_every_call_uses_it_but_verify(bucket, folder, put, load, tmp_path):
    config = patient(cache_dir=folder)
    dcp.save(STATE, checkpoint_id=bucket.folder / "step")
    put()
    where, step = bucket.at("m.pt") | {"config": config}, bucket.at("step") | {"config": config}
    model = torch.nn.ParameterDict({name: torch.empty_like(t) for name, t in STATE.items()})

    def read_with_dcp():
        reader = shardload.dcp.Reader(step["uri"], **{k: step[k] for k in step if k != "uri"})
        dcp.load(state := {n: torch.empty_like(t) for n, t in STATE.items()}, storage_reader=reader)
        return state

    def load_into():
        shardload.load_into(model, **where)
        return dict(model.state_dict())

    def export():
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        options = {"storage_options": where["storage_options"], "config": config}
        shardload.export(where["uri"], tmp_path / "out", **options)
        return shardload.load(tmp_path / "out")

    def with_lightning():
        plugin = shardload.lightning.CheckpointIO(
            storage_options=where["storage_options"], config=config
        )
        return plugin.load_checkpoint(where["uri"])

    calls = [lambda: shardload.load(**where), lambda: dict(shardload.stream(**where))]
    for call in (*calls, load_into, read_with_dcp, export, with_lightning):
        shutil.rmtree(folder, ignore_errors=True)
        for most in (1.02 * SIZE, 100):
            bucket.take_counts()
            assert_same(samples.by_name(call()), STATE, layout=False)
            assert served(bucket) <= most
    bucket.flip_at_rest("m.pt", MIB)
    with pytest.raises(shardload.CorruptCheckpointError):
        shardload.verify(**where)


def test_the_report_says_how_much_came_from_it(put, load):
    put()
    assert "disk cache" not in str(load(settings={"cache_dir": None})[0])
    load(include="t[0-3]", state=None)
    report, _ = load()
    assert report.bytes_from_cache == pytest.approx(SIZE / 2, rel=0.05)
    described = report.to_dict()
    assert described["bytes_from_cache"] == described["ranks"][0]["bytes_from_cache"] > 0
    assert "MiB from the disk cache" in str(report).splitlines()[0]


@pytest.mark.parametrize("name", NAMES)
def test_a_slice_caches_a_slice(name, put, load, folder):
    put(name)
    some = {"name": name, "state": {"t3": STATE["t3"]}, "include": "t3"}
    load(**some)
    assert caches.disk_bytes(folder) < SIZE / 5
    assert load(**some)[1] <= 1
    assert load(name)[1] < SIZE * 7 / 8


@pytest.mark.parametrize("name", NAMES)
def test_other_plans_and_entry_edges_read_the_same_ranges(name, put, load, monkeypatch):
    monkeypatch.setattr(lease, "ENTRY_BYTES", 1_300_001)
    monkeypatch.setattr(lease, "_MOST_HELD", 1)
    put(name)
    load(name, settings={"chunk_bytes": 700_000})
    for settings in ({"chunk_bytes": 90_000}, {"chunk_bytes": SIZE}):
        report, nbytes = load(name, settings=settings)
        assert (report.checksum, report.retries, nbytes) == ("verified", 0, 1)


def test_a_source_with_no_trustworthy_version_is_not_cached(put, load, folder, monkeypatch):
    dated = {"Last-Modified": "Wed, 21 Oct 2015 07:28:00 GMT"}
    monkeypatch.setattr(BucketHandler, "object_headers", lambda *_: dated)
    put()
    load(scheme="http"), load(scheme="file")
    assert not folder.exists()


def test_nothing_secret_is_written_and_a_new_signature_finds_the_entry(bucket, put, folder):
    put()
    url = bucket.at("m.pt", "http")["uri"] + "?X-Amz-Credential=hush&X-Amz-Signature=hush"
    for signature in "12":
        bucket.take_counts()
        shardload.load(url + signature, config=patient(cache_dir=folder))
    assert served(bucket) <= 1
    for path in caches.files(folder):
        assert b"hush" not in path.read_bytes() + bytes(path)
        assert path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("transport", ["auto", "fsspec"])
@pytest.mark.parametrize("chosen_by", ["query", "redirect", "header", "login"])
def test_one_url_may_give_two_objects_with_one_etag(chosen_by, transport, bucket, put, folder):
    """As nginx does, whose ETag is a file's date and size."""
    states = {"a": STATE, "b": caches.weights(1)}
    for name, state in states.items():
        os.utime(put(f"{name}.safetensors", state, checksums=""), (1, 1))

    def intercept(request):
        if request.path.startswith("/bucket/m") and chosen_by == "redirect":
            request.reply(302, "", {"Location": f"/bucket/{name}.safetensors"})
            return True
        return False

    def rank(group):
        return dict(shardload.load_shard(**where, config=config, group=group))

    bucket.intercept, config = intercept, patient(cache_dir=folder, transport=transport)
    for name in "aba":
        bucket.aliases["m"] = bucket.folder / f"{name}.safetensors"
        where = {"uri": (url := f"{bucket.url}/bucket/m")} | {
            "query": {"uri": f"{url}?id={name}&Signature=1"},
            "header": {"storage_options": {"headers": {"X-Tenant": name}}},
            "login": {"uri": url.replace("://", f"://{name}:password@")},
        }.get(chosen_by, {})
        bucket.take_counts()
        one, other = run_ranks(2, rank)
        assert_same(dict(sorted((one | other).items())), states[name], layout=False)
    assert served(bucket) < 10


DAMAGE = {
    "flipped": lambda path, size: caches.flip(path, size // 2),
    "last byte": lambda path, size: caches.flip(path, size - 1),
    "truncated": lambda path, size: os.truncate(path, size // 2),
    "emptied": lambda path, size: os.truncate(path, 0),
    "never reached the disk": lambda path, size: path.write_bytes(bytes(size)),
}


@pytest.mark.parametrize("how", DAMAGE)
@pytest.mark.parametrize(("name", "checksums"), [("m.pt", ""), (NAMES[1], ""), (NAMES[1], "CRC32")])
def test_a_damaged_entry_is_fetched_again_and_not_blamed(name, checksums, how, put, load, folder):
    put(name, checksums=checksums)
    status = load(name)[0].checksum
    for path in caches.files(folder):
        if size := path.stat().st_size:
            DAMAGE[how](path, size)
    report, nbytes = load(name, settings={"retries": 0})
    assert (report.checksum, report.retries) == (status, 0)
    assert nbytes >= SIZE
    assert load(name)[1] <= 1


@pytest.mark.parametrize("kind", ["dcp", "deflated", "safetensors"])
def test_no_damaged_byte_reaches_a_stream_or_an_unchecked_load(kind, bucket, folder):
    path = samples.write(kind, bucket.folder / "x", STATE)
    where = bucket.at(str(path.relative_to(bucket.folder)), "http")
    where["config"] = patient(cache_dir=folder, stream_bytes=MIB, staging_bytes=1 << 16)
    for read in (shardload.stream, shardload.load):
        shardload.load(**where)
        for cached in caches.published(folder):
            caches.flip(cached, cached.stat().st_size * 2 // 3)
        got = dict(read(**where, dtype=torch.float64, checksum=False))
        assert_same(samples.by_name(got), {n: t.double() for n, t in STATE.items()}, layout=False)


def test_a_file_from_another_entry_is_not_taken(put, load, folder):
    put(NAMES[1], checksums="")
    load(NAMES[1])
    [old] = (folder / "v1").iterdir()
    put(NAMES[1], other := caches.weights(1), checksums="")
    load(NAMES[1], other)
    [new] = set((folder / "v1").iterdir()) - {old}
    shutil.copytree(old, new, dirs_exist_ok=True)
    load(NAMES[1], other)


@pytest.mark.parametrize("name", NAMES)
def test_what_was_repaired_is_kept_as_repaired(name, bucket, put, load):
    put(name)
    flip_once(bucket, MIB + 5000)
    assert load(name)[0].retries
    assert load(name, checksum=False)[1] < 4096


@pytest.mark.parametrize("name", NAMES)
def test_a_load_that_fails_or_checks_nothing_keeps_nothing(name, bucket, put, load, folder):
    put(name)
    flip_once(bucket, MIB + 5000)
    load(name, state=None, checksum=False)
    where = bucket.at(name) | {"config": patient(cache_dir=folder, stream_bytes=MIB)}
    shardload.inspect(**where)
    with contextlib.closing(shardload.stream(**where)) as tensors:
        next(tensors)
    bucket.flip_at_rest(name, 3 * MIB + 5000)
    with pytest.raises(shardload.CorruptCheckpointError):
        load(name)
    assert caches.disk_bytes(folder) == 0
    bucket.flip_at_rest(name, 3 * MIB + 5000)
    assert load(name)[0].retries == 0


@pytest.mark.parametrize("where", ["data", "header"])
def test_a_flip_that_a_partial_load_kept_is_found_and_replaced(where, bucket, put, load):
    path = put(NAMES[1])
    flip_once(bucket, MIB + 5000 if where == "data" else path.read_bytes().index(b"t7"))
    assert load(NAMES[1], state=None, include="t2")[0].checksum == "partial"
    report, _ = load(NAMES[1])
    assert (report.checksum, report.retries > 0) == ("verified", True)
    report, nbytes = load(NAMES[1])
    assert (report.retries, nbytes) == (0, 1)


def test_such_a_flip_goes_even_where_nothing_is_read_again(bucket, put, load):
    put(NAMES[1])
    flip_once(bucket, MIB + 5000)
    load(NAMES[1], state=None, include="t2")
    with pytest.raises(shardload.IncompleteLoadError):
        load(NAMES[1], settings={"retries": 0})
    load(NAMES[1], settings={"retries": 0})


def test_a_checksum_that_an_object_gains_is_found_when_required(bucket, put, load):
    put(NAMES[1], checksums="")
    assert [load(NAMES[1])[0].checksum for _ in range(2)] == ["unavailable"] * 2
    bucket.keep_checksums("SHA256")
    report, nbytes = load(NAMES[1], checksum="required")
    assert (report.checksum, nbytes) == ("verified", 1)


@pytest.mark.parametrize(("name", "checksums"), [("m.pt", ""), (NAMES[1], "CRC32C")])
def test_one_crc_pass_serves_the_cache_and_the_load(name, checksums, put, load, monkeypatch):
    put(name, checksums=checksums)
    extend, again = Crc.extend, []

    def watched(self, crc, data, known):
        again.append(len(data) * (known is None))
        return extend(self, crc, data, known)

    monkeypatch.setattr(Crc, "extend", watched)
    load(name), load(name)
    assert again
    assert sum(again) < SIZE / 2


@pytest.mark.parametrize("name", NAMES)
def test_three_processes_download_once(name, bucket, put, folder):
    put(name)
    bucket.latency_s = 0.05

    def load(chunk_bytes):
        config = patient(cache_dir=folder, chunk_bytes=chunk_bytes)
        loaded = shardload.load(**bucket.at(name, "http"), config=config)
        assert_same(samples.by_name(loaded), STATE)

    for most in (1.02 * SIZE, 3):
        with contextlib.ExitStack() as stack:
            others = [stack.enter_context(caches.forked(load, n)) for n in (None, None, 300_000)]
            assert list(map(caches.exit_code, others)) == [0, 0, 0]
        assert served(bucket) <= most


def test_groups_that_wait_for_each_others_ranges_all_end(bucket, put, folder):
    """Each validates only once all of its ranks have read, and each has a single buffer."""
    put()
    bucket.latency_s = 0.02
    config = patient(cache_dir=folder, staging_bytes=1 << 16, chunk_bytes=1 << 17)
    where = bucket.at("m.pt", "http") | {"config": config, "dtype": torch.float64}

    def group(split):
        def rank(group):
            return shardload.load_shard(**where, group=group, split=split).report.checksum

        assert run_ranks(2, rank) == ["verified"] * 2

    with caches.forked(group, "rows") as one, caches.forked(group, "records") as other:
        assert (caches.exit_code(one), caches.exit_code(other)) == (0, 0)
    assert served(bucket) <= 1.02 * SIZE


@contextlib.contextmanager
def held_up(bucket, load):
    """Another process, once it has downloaded some ranges and claimed the next."""
    arrived, leave = threading.Event(), threading.Event()

    def intercept(request):
        if 2 * MIB < int(request.headers["Range"][6:].partition("-")[0]) < 3 * MIB:
            bucket.intercept = None
            arrived.set()
            leave.wait(50)

    bucket.intercept = intercept
    settings = {"concurrency": 1, "chunk_bytes": MIB // 2}
    with caches.forked(lambda: load(scheme="http", settings=settings)) as process:
        assert arrived.wait(50)
        try:
            yield process, leave
        finally:
            leave.set()


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_downloader_that_is_killed_or_stopped_holds_nobody_up(fate, bucket, put, load, folder):
    put()
    settings = {"timeout_s": 1 if fate == signal.SIGSTOP else 20}
    with held_up(bucket, load) as (process, _), ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(load, scheme="http", settings=settings)
        os.kill(process.pid, fate)
        waiter.result()
    load(scheme="http")
    assert load(scheme="http")[1] <= 1
    assert not [path for path in caches.files(folder) if path.name.startswith(("tmp", "reserved"))]


def test_what_a_killed_load_left_is_never_read(bucket, put, load):
    put()
    with held_up(bucket, load) as (process, _):
        process.kill()
        process.join()
    assert load(scheme="http")[1] >= SIZE


def test_the_folder_may_be_deleted_under_a_load(bucket, put, load, folder):
    put()
    with held_up(bucket, load) as (process, leave):
        shutil.rmtree(folder)
        leave.set()
        assert caches.exit_code(process) == 0
    load()
    assert load()[1] <= 1
    config = patient(cache_dir=folder, stream_bytes=MIB)
    tensors = shardload.stream(**bucket.at("m.pt"), config=config)
    first = next(tensors)
    shutil.rmtree(folder, ignore_errors=True)  # the stream may be adding files
    assert_same(dict([first, *tensors]), STATE)


@pytest.mark.parametrize("call", ["pwrite", "mkdir", "ftruncate", "rename", "preadv"])
def test_a_full_or_failing_disk_costs_only_speed(call, put, load, monkeypatch, caplog):
    put()
    load(state=None, include="t1")

    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, call, fail)
        assert load()[0].retries == 0
    assert "disk cache" in caplog.text
    load(), load()
    assert load()[1] <= 1


def test_a_folder_that_is_not_private_is_left_alone(put, load, folder, caplog):
    put()
    folder.mkdir()
    folder.chmod(0o777)
    load()
    assert not list(folder.iterdir())
    assert caplog.text.count("can be written by every user") == 1


def test_a_file_of_another_user_or_a_link_is_not_read(put, load, folder, tmp_path, monkeypatch):
    put()
    load()
    for number, path in enumerate(caches.published(folder)):
        path.symlink_to(path.rename(tmp_path / str(number)))
    assert load()[1] >= SIZE
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(PermissionError, match="belongs to another user"):
        range_file.RangeFileReader(caches.published(folder)[0], 0, 1, DiskStore())


def test_a_load_from_it_has_a_disks_threads(put, load, monkeypatch):
    put()
    limits, close = [], Pipeline.close
    monkeypatch.setattr(Pipeline, "close", lambda p: (limits.append(p._pool.limit), close(p)))
    monkeypatch.setattr(DiskStore, "is_cached", lambda *_: True)
    load(), load(), load(scheme="file")
    assert limits[1] == limits[2]


@pytest.mark.parametrize("is_cold", [False, True])
def test_a_load_from_it_has_a_disks_blocks(is_cold, put, load, monkeypatch):
    put()
    seen, run = set(), ChunkReader.run
    monkeypatch.setattr(ChunkReader, "run", lambda r: seen.add(r._context.is_cold) or run(r))
    monkeypatch.setattr(DiskStore, "is_cached", lambda *_: not is_cold)
    load()
    assert seen == {False}
    seen.clear()
    load()
    assert seen == {is_cold}


def test_it_stays_under_its_limit_and_evicts_the_least_recently_used(put, load, folder):
    small = {"settings": {"cache_bytes": 2.5 * SIZE}}
    for name in ("a.pt", "b.pt", "c.pt"):
        put(name)
    for name in ("a.pt", "b.pt", "a.pt", "c.pt"):
        load(name, **small)
        assert caches.disk_bytes(folder) <= 2.5 * SIZE
    assert [load(name, **small)[1] > 1 for name in ("a.pt", "c.pt", "b.pt")] == [False, False, True]


def test_a_checkpoint_larger_than_the_cache_keeps_a_part(put, load, folder):
    put()
    # One thread, since what another has just written may be counted twice for a moment.
    settings = {"cache_bytes": SIZE // 2, "chunk_bytes": MIB // 4, "concurrency": 1}
    served = [load(settings=settings)[1] for _ in range(3)]
    assert SIZE / 4 < caches.disk_bytes(folder) <= SIZE / 2
    assert max(served[1:]) < SIZE * 3 / 4
    load(settings={"cache_bytes": 1, "cache_dir": folder / "tiny"})
    assert caches.disk_bytes(folder / "tiny") == 0


def test_layout_version_1(bucket, folder):
    """Written by hand, and read; and what a load writes is the same. Never change this."""
    data = safetensors.torch.save({"x": torch.arange(3)})
    status = bucket.put("m.safetensors", data).stat()
    version = f'"{status.st_mtime_ns:016x}{status.st_size:016x}"'
    key = [f"{bucket.url}/bucket/m.safetensors", version, len(data), 0]
    entry = f"ranges-{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}"

    def seal(text):
        return struct.pack("<I", zlib.crc32(entry.encode() + text))

    def range_file(start, stop):
        table = struct.pack("<QQQQI", stop, zlib.crc32(data[start:stop]), start, stop, 0)
        return bytes(start % 4096) + data[start:stop] + table + seal(table)

    text = json.dumps(["S3", "CRC-32", [[0, len(data), f"{zlib.crc32(data):08x}"]]]).encode()
    bucket.keep_checksums("CRC32")
    where = bucket.at("m.safetensors") | {"config": patient(cache_dir=folder)}
    shardload.load(**where)
    assert {str(p.relative_to(folder)): p.read_bytes() for p in caches.files(folder)} == {
        f"v1/{entry}/0-{len(data)}": range_file(0, len(data)),
        f"v1/{entry}/checksum": seal(text) + text,
        f"v1/{entry}/lock": b"",
    }
    (folder / f"v1/{entry}/0-{len(data)}").unlink()
    (folder / f"v1/{entry}/0-20").write_bytes(range_file(0, 30))
    (folder / f"v1/{entry}/20-{len(data)}").write_bytes(range_file(20, len(data)))
    bucket.take_counts()
    assert shardload.load(**where)["x"].tolist() == [0, 1, 2]
    assert bucket.take_counts()["requests"] == 1


@pytest.mark.parametrize("seed", range(4))
def test_a_seeded_run_with_kills_damage_and_replacements(seed, bucket, folder):
    fuzz.cache.run(seed, bucket, folder)


def test_loads_from_the_cache_see_each_other_and_use_their_pages_again(
    put, load, folder, monkeypatch
):
    def open_range(disk, *span):
        if disk._presence:  # not while the manifest is read
            seen.add((id(disk), disk._presence.sees_others()))
        return real(disk, *span)

    put()
    load()
    seen, real = set(), DiskStore.open
    [lock] = folder.rglob("lock")
    with contextlib.closing(Presence(io.FileIO(lock), 1)):
        monkeypatch.setattr(DiskStore, "open", open_range)
        load(settings={"chunk_bytes": MIB})
    assert [sees_others for _, sees_others in seen] == [True]

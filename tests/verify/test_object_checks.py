"""Formats with no checksum of their own, checked against the store's."""

import random

import pytest
import safetensors.torch
import torch
from huggingface_hub import constants

import shardload
from shardload import Config
from tests.support import samples
from tests.support.bucket import Bucket, patient
from tests.support.cases import save
from tests.support.compare import assert_same
from tests.support.hub import Hub
from tests.support.simulated import run_ranks

SMALL = patient(chunk_bytes="32KiB", concurrency=4, stream_bytes="200KiB", retries=20)
PART_BYTES = 50_001


@pytest.fixture(scope="module")
def shared_bucket(tmp_path_factory):
    """One endpoint, since making a client for each would take most of the time."""
    with Bucket(tmp_path_factory.mktemp("store")) as served:
        yield served


@pytest.fixture
def bucket(shared_bucket):
    shared_bucket.reset()
    return shared_bucket


def weights():
    seeded = torch.Generator().manual_seed(0)
    sizes = [3, 40_000, 0, 9, 30_000, 500, 50_000, 7]
    return {f"t{n}": torch.randn(size, generator=seeded) for n, size in enumerate(sizes)}


def without_crcs(state):
    torch.serialization.set_crc32_options(False)
    try:
        return save(state)
    finally:
        torch.serialization.set_crc32_options(True)


def put(bucket, kind="safetensors", algorithm="CRC32C", part_bytes=None, state=None):
    """Returns the name to load."""
    state = state or weights()
    if kind == "zip without CRCs":
        path = bucket.put("run/model.pt", without_crcs(state))
    else:
        path = samples.write(kind, bucket.folder / "run", state)
    if algorithm:
        bucket.keep_checksums(algorithm, part_bytes)
    return path.relative_to(bucket.folder).as_posix()


def load(where, config=SMALL, **options):
    reports = []
    loaded = shardload.load(**where, config=config, on_report=reports.append, **options)
    return samples.by_name(loaded), reports[0]


def stream(where, config=SMALL, **options):
    with shardload.stream(**where, config=config, **options) as tensors:
        return samples.by_name(dict(tensors)), tensors.report


def offset_of(bucket, name, tensor):
    return (bucket.folder / name).read_bytes().index(weights()[tensor][:4].numpy().tobytes())


def flip_once(bucket, name, offset):
    """In the next reply that holds this byte."""

    def intercept(request):
        first, _, last = (request.headers["Range"] or "=0-").partition("=")[2].partition("-")
        if request.command != "GET" or not int(first) <= offset <= int(last or offset):
            return False
        if not request.headers["Range"] and offset >= 65536:  # the client will hang up before it
            return False
        bucket.intercept, request.flip_at = None, offset
        return False

    bucket.intercept = intercept


KINDS = ["safetensors", "safetensors-shards", "legacy", "paddle", "zip without CRCs"]
each_kind = pytest.mark.parametrize("kind", KINDS)
each_layout = pytest.mark.parametrize("part_bytes", [None, PART_BYTES], ids=["full", "composite"])
each_call = pytest.mark.parametrize("call", [load, stream])


@each_call
@each_layout
@pytest.mark.parametrize("kind", [*KINDS, "dcp-safetensors"])
def test_a_whole_load_is_verified(kind, part_bytes, call, bucket):
    loaded, report = call(bucket.at(put(bucket, kind, "CRC32C", part_bytes)))
    assert_same(loaded, weights())
    assert (report.checksum, report.retries) == ("verified", 0)
    assert report.checked_with == ("S3's CRC-32C" + " of each part" * bool(part_bytes),)
    assert report.checked_with[0] in str(report)


@pytest.mark.parametrize("transport", ["auto", "fsspec"])
@pytest.mark.parametrize(
    ("scheme", "algorithm", "shown"),
    [
        ("s3", "CRC32", "S3's CRC-32"),
        ("s3", "CRC64NVME", "S3's CRC-64/NVME"),
        ("gs", "CRC32C", "GCS's CRC-32C"),
    ],
)
def test_a_full_object_checksum_costs_no_request(scheme, algorithm, shown, transport, bucket):
    where = bucket.at(put(bucket, algorithm=algorithm), scheme)
    config = patient(transport=transport)
    assert load(where, config, checksum=False)[1].checksum == "off"
    unchecked = bucket.take_counts()["requests"]
    assert load(where, config)[1].to_dict()["checked_with"] == [shown]
    if (scheme, transport) != ("gs", "fsspec"):  # gcsfs races two requests for each `info`
        assert bucket.take_counts()["requests"] == unchecked


def test_gcs_is_asked_if_its_reply_holds_no_hash(bucket):
    bucket.sends_goog_hash = False
    assert load(bucket.at(put(bucket), "gs"))[1].checked_with == ("GCS's CRC-32C",)


def test_a_files_own_checksums_come_first(bucket):
    assert load(bucket.at(put(bucket, "torch")))[1].checked_with == ("the file's CRC-32s",)


@each_call
@each_layout
@each_kind
def test_a_bit_changed_at_rest(kind, part_bytes, call, bucket):
    name = put(bucket, kind, "CRC32", part_bytes)
    victim = "run/model-00001-of-00002.safetensors" if "shards" in kind else name
    bucket.flip_at_rest(victim, offset_of(bucket, victim, "t4") + 60_000)
    with pytest.raises(shardload.CorruptCheckpointError, match="S3's CRC-32") as caught:
        call(bucket.at(name))
    assert f"s3://bucket/{victim} is damaged" in str(caught.value)
    assert caught.value.tensors == ("t4",) if part_bytes else "t4" in caught.value.tensors


def test_a_name_changed_at_rest(bucket):
    name = put(bucket)
    bucket.flip_at_rest(name, (bucket.folder / name).read_bytes().index(b'"t1"') + 1)
    with pytest.raises(shardload.CorruptCheckpointError):
        load(bucket.at(name))


def test_only_the_bad_part_is_read_again(bucket):
    name = put(bucket, part_bytes=PART_BYTES)
    clean = load(bucket.at(name))[1].bytes_read
    flip_once(bucket, name, offset_of(bucket, name, "t6") + 100_000)
    loaded, report = load(bucket.at(name))
    assert_same(loaded, weights())
    assert clean < report.bytes_read <= clean + PART_BYTES + 2 * SMALL.chunk_bytes


@pytest.mark.parametrize("kind", ["safetensors", "legacy", "zip without CRCs"])
def test_a_name_flipped_on_the_way_is_not_handed_over(kind, bucket):
    name = put(bucket, kind)
    flip_once(bucket, name, (bucket.folder / name).read_bytes().index(b"t1"))
    loaded, report = load(bucket.at(name))
    assert_same(loaded, weights())
    assert (bucket.intercept, report.checksum) == (None, "verified")


def test_bits_flipped_on_the_way_in_200_seeded_loads(bucket):
    """Some files are mostly header, so that flips land there too."""
    repaired = 0
    for seed in range(200):
        rng = random.Random(seed)
        count, size = rng.choice([(3, 30_000), (60, 2), (8, 3000)])
        state = {f"t{n:02}": torch.full((size,), seed + n / 64) for n in range(count)}
        bucket.reset()
        scheme, algorithm, part_bytes = rng.choice(
            [("gs", "CRC32C", None), ("s3", "CRC64NVME", None), ("s3", "CRC32", PART_BYTES)]
        )
        name = put(bucket, rng.choice(KINDS[::2]), algorithm, part_bytes, state)
        bucket.faults = {"flip": 0.2}
        bucket.random.seed(seed)
        loaded, report = load(bucket.at(name, scheme))
        assert_same(loaded, state)
        assert report.checksum == "verified", seed
        repaired += bucket.take_counts()["faults"] > 0
    assert repaired > 100


@pytest.mark.parametrize("seed", range(3))
def test_skipped_bytes_that_take_many_requests_are_repaired_request_by_request(seed, bucket):
    """Fewer than one pass in 100,000 over all of them is free of flips."""
    name = put(bucket)
    bucket.faults = {"flip": 0.15}
    bucket.random.seed(seed)
    config = patient(chunk_bytes="4KiB", concurrency=4, retries=20)
    loaded, report = load(bucket.at(name), config, include="t0", checksum="required")
    assert_same(loaded, {"t0": weights()["t0"]})
    assert report.checksum == "verified"
    assert report.bytes_read < 5 * (bucket.folder / name).stat().st_size


def test_damage_at_rest_in_skipped_bytes_takes_one_more_reading(bucket):
    name = put(bucket)
    bucket.flip_at_rest(name, offset_of(bucket, name, "t6"))
    with pytest.raises(shardload.CorruptCheckpointError):
        load(
            bucket.at(name),
            patient(chunk_bytes="32KiB", retries=1),
            checksum="required",
            include="t0",
        )


def test_a_link_that_never_gives_the_same_bytes_twice(bucket):
    where, bucket.faults = bucket.at(put(bucket)), {"flip": 1}
    with pytest.raises(
        shardload.IncompleteLoadError, match=r"model\.safetensors.*not the same twice"
    ):
        load(where, Config(retries=2, chunk_bytes="32KiB"))


@pytest.mark.parametrize(("where", "hit"), [("t1", "'t1'"), ("header", "header")])
def test_a_stream_raises_if_what_it_handed_over_was_wrong(where, hit, bucket):
    name, seen = put(bucket), []
    header = (bucket.folder / name).read_bytes().index(b"t1")
    flip_once(bucket, name, header if where == "header" else offset_of(bucket, name, "t1") + 99_999)
    with pytest.raises(shardload.IncompleteLoadError, match=f"{hit}.*(Discard|discard)"):
        seen.extend(shardload.stream(**bucket.at(name), config=SMALL))
    assert 0 < len(seen) < len(weights())


def test_a_stream_repairs_what_it_has_not_handed_over(bucket):
    name = put(bucket, part_bytes=PART_BYTES)
    flip_once(bucket, name, offset_of(bucket, name, "t1") + 80_000)
    loaded, report = stream(bucket.at(name))
    assert_same(loaded, weights())
    assert (report.checksum, report.retries > 0) == ("verified", True)


@each_call
@each_layout
@each_kind
def test_a_load_that_skips_some_is_partial_unless_a_check_is_required(
    kind, part_bytes, call, bucket
):
    name = put(bucket, kind, "CRC32C", part_bytes)
    _, report = call(bucket.at(name), include="t4")
    assert report.checksum == "partial"
    assert "the load skips" in report.unchecked[0]
    loaded, required = call(bucket.at(name), include="t4", checksum="required")
    assert_same(loaded, {"t4": weights()["t4"]})
    assert (required.checksum, required.unchecked) == ("verified", ())
    assert (
        report.bytes_read
        < required.bytes_read
        < (250_000 if part_bytes and kind != "paddle" else 490_000)
    )


def test_required_finds_damage_through_the_bytes_that_it_skips(bucket):
    name = put(bucket)
    bucket.flip_at_rest(name, offset_of(bucket, name, "t4"))
    assert load(bucket.at(name), include="t4")[1].checksum == "partial"
    with pytest.raises(shardload.CorruptCheckpointError):
        load(bucket.at(name), include="t4", checksum="required")


def test_required_repairs_a_flip_in_the_bytes_that_it_skips(bucket):
    name = put(bucket)
    flip_once(bucket, name, offset_of(bucket, name, "t6") + 5000)
    report = load(bucket.at(name), include="t4", checksum="required")[1]
    assert (bucket.intercept, report.checksum) == (None, "verified")


@each_call
def test_required_reads_a_zips_record_whole(call, bucket):
    flat = torch.arange(200_000.0)
    bucket.put("x.pt", {"a": flat[:1000], "b": flat[1000:]})
    assert call(bucket.at("x.pt"), include="a")[1].checksum == "partial"
    loaded, report = call(bucket.at("x.pt"), include="a", checksum="required")
    assert (torch.equal(loaded["a"], flat[:1000]), report.checksum) == (True, "verified")


def test_an_object_with_more_after_its_checkpoint(bucket):
    bucket.put("x.pt", save(weights(), legacy=True) + bytes(2 << 20))
    bucket.keep_checksums()
    assert load(bucket.at("x.pt"))[1].checksum == "partial"
    assert load(bucket.at("x.pt"), checksum="required")[1].checksum == "verified"


def refuse(bucket, status, code, is_refused):
    def intercept(request):
        if refused := is_refused(request):
            request.refuse(status, code)
        return refused

    bucket.intercept = intercept


@pytest.mark.parametrize("transport", ["auto", "fsspec"])
@pytest.mark.parametrize(
    ("case", "why"),
    [
        ("none", "uploaded without one"),
        ("denied", "may not ask"),
        ("unknown", "refuses to be asked"),
        ("parts denied", "would not describe"),
        ("malformed", "malformed"),
    ],
)
def test_with_no_usable_checksum_it_loads_and_says_why(case, why, transport, bucket):
    name = put(bucket, algorithm=case != "none" and "CRC32", part_bytes=PART_BYTES)
    if case == "parts denied":
        refuse(
            bucket, 403, "AccessDenied", lambda r: bool({"attributes", "partNumber"} & {*r.query})
        )
    elif case == "malformed":
        bucket.kept = {path: kept._replace(value="AAA=") for path, kept in bucket.kept.items()}
    elif case != "none":
        refusal = (403, "AccessDenied") if case == "denied" else (501, "NotImplemented")
        refuse(bucket, *refusal, lambda request: "x-amz-checksum-mode" in request.headers)
    loaded, report = load(bucket.at(name), Config(transport=transport))
    assert_same(loaded, weights())
    assert (report.checksum, report.checked_with) == ("unavailable", ())
    assert why in report.unchecked[0]
    assert name in report.unchecked[0]


@pytest.mark.parametrize("scheme", ["s3", "http", "file"])
def test_required_refuses_before_reading_if_nothing_can_verify(scheme, bucket):
    where, model = bucket.at(put(bucket, algorithm=None), scheme), weights()
    for call in (shardload.load, shardload.stream, shardload.load_shard):
        with pytest.raises(shardload.MismatchError, match=r"model\.safetensors.*'required'"):
            call(**where, checksum="required", config=patient())
        assert bucket.take_counts()["requests"] <= 1
    with pytest.raises(shardload.MismatchError, match="'required'"):
        shardload.load_into(model, **where, checksum="required")


def test_checksum_takes_no_other_word(bucket):
    with pytest.raises(ValueError, match="True, False or 'required', not 'require'"):
        load(bucket.at(put(bucket)), checksum="require")


def test_parts_are_asked_for_one_by_one_without_the_right_to_list_them(bucket):
    name = put(bucket, part_bytes=PART_BYTES)
    refuse(bucket, 403, "AccessDenied", lambda request: "attributes" in request.query)
    assert load(bucket.at(name))[1].checksum == "verified"


def test_more_parts_than_one_page_lists(bucket):
    name = put(bucket, part_bytes=400)
    refuse(bucket, 403, "AccessDenied", lambda request: "partNumber" in request.query)
    assert load(bucket.at(name))[1].checksum == "verified"


def test_parts_that_do_not_add_up_to_the_objects_checksum_are_not_used(bucket):
    name = put(bucket, part_bytes=PART_BYTES)
    bucket.kept[bucket.folder / name].parts[3] = PART_BYTES, "AAAAAA=="
    assert load(bucket.at(name))[1].checksum == "unavailable"


@pytest.mark.parametrize("case", ["head", "parts", "gcs"])
def test_the_checksum_is_that_of_the_pinned_version(case, bucket):
    part_bytes, bucket.sends_goog_hash = PART_BYTES if case == "parts" else None, False
    name = put(bucket, "safetensors" if case == "parts" else "legacy", "CRC32C", part_bytes)

    def replace(request):
        if request.command == "HEAD" or {"attributes", "generation"} & {*request.query}:
            bucket.intercept = None
            bucket.put(name, (bucket.folder / name).read_bytes()[::-1])
            bucket.keep_checksums("CRC32C", part_bytes)

    bucket.intercept = replace
    with pytest.raises(shardload.SourceChangedError):
        shardload.inspect(**bucket.at(name, "gs" if case == "gcs" else "s3"))


def test_the_cache_remembers_how_far_its_tensors_were_checked(bucket):
    where, cache = bucket.at(put(bucket)), shardload.TensorCache()
    reports = [load(where, cache=cache)[1] for _ in range(2)]
    assert [(r.checksum, r.bytes_read > 0) for r in reports] == [
        ("verified", True),
        ("verified", False),
    ]
    cache.clear()
    assert load(where, cache=cache, include="t4")[1].checksum == "partial"
    assert load(where, cache=cache, include="t4")[1].checksum != "verified"
    assert load(where, cache=cache, include="t4", checksum="required")[1].checksum == "verified"


@pytest.fixture(params=["SHA1", "SHA256 in parts", "the Hub"])
def hashed(request, bucket, tmp_path, monkeypatch):
    """A store, the keywords that load from it, and the name of its hash."""
    if request.param != "the Hub":
        kind, _, parts = request.param.partition(" ")
        name = put(bucket, "safetensors", kind, parts and PART_BYTES)
        yield bucket, name, f"S3's SHA-{kind[3:]}" + " of each part" * bool(parts)
        return
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    with Hub(tmp_path / "hub") as hub:
        hub.put("model.safetensors", safetensors.torch.save(weights()))
        shardload.inspect(**hub.at("model.safetensors"))  # it takes the hash now
        yield hub, "model.safetensors", "the Hub's SHA-256"


def test_verify_reads_a_hashed_object_once_and_in_order(hashed):
    store, name, shown = hashed
    report = shardload.verify(**store.at(name), config=SMALL)
    assert (report.checksum, report.checked_with) == ("verified", (shown,))
    assert report.bytes_read == (store.folder / name).stat().st_size
    flip_once(store, name, offset_of(store, name, "t4"))
    assert shardload.verify(**store.at(name), config=SMALL).retries > 0
    store.flip_at_rest(name, offset_of(store, name, "t4"))
    with pytest.raises(shardload.CorruptCheckpointError, match=f"{name} is damaged.*{shown}"):
        shardload.verify(**store.at(name), config=SMALL)


def test_a_load_uses_a_hash_only_if_a_check_is_required(hashed):
    store, name, shown = hashed
    report = load(store.at(name))[1]
    assert report.checksum == "unavailable"
    assert shown in report.unchecked[0]
    # The hash is of a second reading, so it must vouch for the first too.
    flip_once(store, name, offset_of(store, name, "t4"))
    loaded, report = load(store.at(name), checksum="required")
    assert_same(loaded, weights())
    assert (store.intercept, report.checksum, report.checked_with) == (None, "verified", (shown,))


@pytest.mark.parametrize(
    ("kind", "algorithm", "sentence"),
    [
        ("torch", "CRC32", "A load checks the file's CRC-32s."),
        ("safetensors-shards", "CRC32", "A load of whole objects checks S3's CRC-32."),
        ("safetensors", "SHA1", "Only verify and checksum='required' check S3's SHA-1"),
        ("safetensors", None, "uploaded without one"),
    ],
)
def test_inspect_says_what_a_load_could_verify(kind, algorithm, sentence, bucket):
    [said] = shardload.inspect(**bucket.at(put(bucket, kind, algorithm))).checksums
    assert sentence in said


@pytest.mark.parametrize("seed", range(16))
def test_ranks_add_up_their_terms(seed, bucket):
    rng, state = random.Random(seed), weights()
    algorithm, part_bytes = rng.choice([("CRC64NVME", None), ("CRC32", PART_BYTES), ("SHA1", None)])
    where = bucket.at(put(bucket, rng.choice(KINDS), algorithm, part_bytes))
    split = rng.choice(["records", "rows", "replicate", "stream"])
    options = {**where, "config": SMALL, "include": rng.choice([None, "t[14]"])}
    options["checksum"] = "required" if options["include"] or algorithm == "SHA1" else True
    if split != "stream" and algorithm != "SHA1":
        bucket.faults = {"flip": 0.1}
        bucket.random.seed(seed)

    def on_a_rank(group):
        if split == "stream":
            with shardload.stream(**options, group=group) as tensors:
                return dict(tensors), tensors.report
        shard = shardload.load_shard(**options, group=group, split=split, device="cpu")
        return dict(shard), shard.report

    shards, reports = zip(*run_ranks(rng.randint(2, 5), on_a_rank), strict=True)
    assert {report.checksum for report in reports} == {"verified"}
    for name in ("t1", "t4") if options["include"] else state:
        held = [shard[name] for shard in shards if name in shard]
        assert held
        for tensor in [torch.cat(held)] if split == "rows" else held:
            assert torch.equal(tensor, state[name])


def test_a_checksum_that_arrived_wrong_does_not_make_a_sound_object_damaged(bucket):
    path = bucket.folder / (name := put(bucket))
    right = bucket.kept[path]

    def only_at_first(request):
        bucket.kept[path] = wrong.pop() if wrong else right

    wrong, bucket.intercept = [right._replace(value="AAAAAA==")], only_at_first
    loaded, report = load(bucket.at(name))
    assert_same(loaded, weights())
    assert (report.checksum, report.retries > 0) == ("verified", True)

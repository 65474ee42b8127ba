"""What Amazon S3 does and MinIO does not, on an emulator that checks each signature."""

import base64
import hashlib
import types

import pyarrow.fs
import pytest
import s3fs
import torch

import shardload
from integration.support.workers import once_under_way
from shardload import Config
from shardload._storage.backends.signed import SignedStore
from shardload._storage.location import Location
from tests.support import samples
from tests.support.aws import Aws
from tests.support.bucket import Kept, patient
from tests.support.compare import assert_same

STATE = {"w": torch.arange(300_000.0)}
NO_RETRY = Config(retries=0)
IN_STEPS = {"chunk_bytes": "32KiB", "concurrency": 2}
both_transports = pytest.mark.parametrize("transport", ["auto", "fsspec"])


@pytest.fixture
def aws(tmp_path):
    with Aws(tmp_path) as served:
        served.put("x.pt", STATE)
        yield served


def load(options, uri="s3://models/x.pt", **keywords):
    return shardload.load(uri, storage_options=options, **keywords)


@pytest.mark.parametrize("region", ["eu-west-1", "af-south-1"])
@pytest.mark.parametrize(
    ("bucket", "host"),
    [("models", "models.s3.{}"), ("my.models", "s3.{}")],
    ids=["plain", "dotted"],
)
def test_requests_go_to_the_regional_host(region, bucket, host, aws):
    aws.region = region
    assert_same(load(aws.options(), f"s3://{bucket}/x.pt", config=NO_RETRY), STATE)
    assert aws.hosts == {f"{host.format(region)}.amazonaws.com"}


@pytest.mark.parametrize(
    ("believed", "region"),
    [("us-west-2", "eu-west-1"), ("aws-global", "eu-west-1"), ("us-west-2", "af-south-1")],
)
def test_a_bucket_is_followed_to_its_region(believed, region, aws):
    aws.region = region
    config = Config(retries=0, chunk_bytes="64KiB")
    assert_same(load(aws.options(believed), config=config), STATE)


@both_transports
@pytest.mark.parametrize(
    ("bucket", "host"),
    [
        ("models--usw2-az1--x-s3", "models--usw2-az1--x-s3.s3express-usw2-az1"),
        ("arn:aws:s3:us-west-2:123456789012:accesspoint/ap", "ap-123456789012.s3-accesspoint"),
    ],
    ids=["directory bucket", "access point"],
)
def test_other_kinds_of_bucket(bucket, host, transport, aws):
    aws.region, config = "us-west-2", Config(transport=transport, retries=0)
    samples.write("safetensors-shards", aws.folder / "run")
    assert_same(load(aws.options(), f"s3://{bucket}/x.pt", config=config), STATE)
    assert_same(load(aws.options(), f"s3://{bucket}/run", config=config), samples.weights())
    assert aws.hosts == {f"{host}.us-west-2.amazonaws.com"}


def test_a_policy_that_denies_presigned_urls(aws):
    aws.allows_presigned = False
    assert_same(load(aws.options()), STATE)


def test_a_public_bucket(aws):
    with pytest.raises(PermissionError):
        load(aws.options(key=None, anon=True))
    aws.is_public = True
    assert_same(load(aws.options(key=None, anon=True)), STATE)


@both_transports
def test_requester_pays_and_customer_keys(transport, aws):
    key = "k" * 32
    aws.required_headers = {
        "x-amz-request-payer": "requester",
        "x-amz-server-side-encryption-customer-key-MD5": base64.b64encode(
            hashlib.md5(key.encode()).digest()
        ).decode(),
    }
    extra = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": key}
    options = aws.options(requester_pays=True, s3_additional_kwargs=extra)
    assert_same(load(options, config=Config(transport=transport)), STATE)


@both_transports
def test_an_archived_object_is_not_a_matter_of_permission(transport, aws):
    aws.archived.add("x.pt")
    with pytest.raises(shardload.ShardloadError, match=r"x\.pt is archived.*restore-object"):
        load(aws.options(), config=Config(transport=transport))


@both_transports
@pytest.mark.parametrize("kind", ["dcp", "safetensors-shards"])
def test_a_folder_opens_without_the_right_to_list(kind, transport, aws):
    aws.allows_listing, config = False, Config(transport=transport)
    samples.write(kind, aws.folder / "run")
    loaded = load(aws.options(), "s3://models/run", config=config)
    assert_same(samples.by_name(loaded), samples.weights())
    with pytest.raises(PermissionError, match=r"absent: access denied.*a missing object looks"):
        load(aws.options(), "s3://models/absent", config=config)


@both_transports
@pytest.mark.parametrize("when", ["before the load", "during it"])
def test_expired_credentials_are_refreshed(when, transport, aws, tmp_path, monkeypatch):
    def log_in(key):
        lines = f"[job]\naws_access_key_id={key}\naws_secret_access_key=secret-of-{key}\n"
        (tmp_path / "credentials").write_text(lines)

    def rotate():
        log_in("second")
        aws.expired.add("first")

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    log_in("first")
    options, config = aws.options(key=None, profile="job"), Config(**IN_STEPS, transport=transport)
    if when == "before the load":
        shardload.inspect("s3://models/x.pt", storage_options=options, config=config)
        rotate()
    aws.latency_s, reports = 0.03, []
    loaded = load(options, config=config, progress=once_under_way(rotate), on_report=reports.append)
    assert_same(loaded, STATE)
    assert reports[0].retries > 0


def test_credentials_that_stay_expired(aws):
    aws.expired.add("first")
    with pytest.raises(PermissionError, match=r"gave up after 2 tries.*ExpiredToken"):
        load(aws.options(), config=Config(retries=1))


def test_a_request_is_signed_again_before_its_signature_is_too_old(aws, monkeypatch):
    signed = set()
    aws.intercept = lambda request: signed.add(request.headers["amz-sdk-invocation-id"])
    load(aws.options(), config=Config(**IN_STEPS))
    assert len(signed) <= 2
    monkeypatch.setattr(SignedStore, "request_lifetime_s", 0)
    load(aws.options(), config=Config(**IN_STEPS))
    assert len(signed) > 30


def test_the_stores_reason_is_shown_without_credentials(aws):
    def deny(request):
        message = "first-key is not authorized to perform: kms:Decrypt on &quot;k&quot;"
        request.reply(403, f"<Error><Code>AccessDenied</Code><Message>{message}</Message></Error>")
        return True

    aws.intercept = deny
    with pytest.raises(PermissionError, match=r'\*\*\* is not authorized.*kms:Decrypt on "k"'):
        load(aws.options(key="first-key"))


def arrow_s3(bucket):
    login = {"access_key": "demo-key", "secret_key": "demo-secret", "region": "us-east-1"}
    host = bucket.url.removeprefix("http://")
    return pyarrow.fs.S3FileSystem(**login, scheme="http", endpoint_override=host)


ARROW = {
    "s3": lambda bucket: (arrow_s3(bucket), "bucket/run"),
    "subtree": lambda bucket: (pyarrow.fs.SubTreeFileSystem("bucket", arrow_s3(bucket)), "run"),
    "s3fs": lambda bucket: (
        pyarrow.fs.PyFileSystem(
            pyarrow.fs.FSSpecHandler(s3fs.S3FileSystem(**bucket.storage_options("s3")))
        ),
        "bucket/run",
    ),
    "gcs": lambda bucket: (
        pyarrow.fs.GcsFileSystem(
            anonymous=True, scheme="http", endpoint_override=bucket.url.removeprefix("http://")
        ),
        "bucket/run",
    ),
}


@pytest.mark.parametrize("kind", ARROW)
def test_a_ray_train_checkpoint_is_read_pinned(kind, bucket):
    """pyarrow's own version of an object is its time to the second, which a rewrite may keep."""
    filesystem, path = ARROW[kind](bucket)
    checkpoint = types.SimpleNamespace(filesystem=filesystem, path=path)
    bucket.put("run/x.pt", STATE)
    assert isinstance(Location.of(checkpoint).connect(Config()), SignedStore)
    assert_same(shardload.load(checkpoint), STATE)
    bucket.latency_s = 0.03
    replace = once_under_way(lambda: bucket.put("run/x.pt", {"w": -STATE["w"]}))
    with pytest.raises(shardload.SourceChangedError):
        shardload.load(checkpoint, checksum=False, config=Config(**IN_STEPS), progress=replace)


@both_transports
def test_a_store_that_answers_a_listing_of_parts_with_the_object(transport, bucket):
    def ignore_attributes(request):
        request.query.pop("attributes", None)

    size = samples.write("safetensors", bucket.folder, STATE).stat().st_size
    bucket.keep_checksums("CRC32", 500_000)
    config, where = patient(transport=transport), bucket.at("model.safetensors")
    bucket.intercept, reports = ignore_attributes, []
    assert_same(shardload.load(**where, config=config, on_report=reports.append), STATE)
    assert (reports[0].checksum, reports[0].retries) == ("verified", 0)
    assert bucket.take_counts()["bytes"] < 2 * size


@both_transports
@pytest.mark.parametrize("kind", ["MD5", "XXHASH64", "XXHASH3", "XXHASH128"])
def test_a_checksum_that_cannot_be_checked_is_named(kind, transport, bucket):
    path = samples.write("safetensors", bucket.folder, STATE)
    bucket.kept[path] = Kept(kind, "AAAAAAAAAAA=", [])
    report = shardload.verify(**bucket.at(path.name), config=Config(transport=transport))
    assert f"S3 keeps its {kind}," in report.unchecked[0]

"""Writing under Amazon's and Google's own rules, and to stores that only look like S3."""

import pytest

from shardload import Config
from shardload._storage.location import Location
from shardload._storage.sink import Sink
from shardload._storage.uploads.sequential import FilesystemUploader
from tests.support.aws import Aws
from tests.support.gcs import Gcs
from tests.support.sinks import DATA, Place, contents, write_all

LARGE = DATA * 3000  # three parts, and more than a socket holds


@pytest.fixture
def aws(tmp_path):
    with Aws(tmp_path / "aws") as served:
        yield served


@pytest.fixture
def gcs(tmp_path):
    with Gcs(tmp_path / "gcs") as served:
        yield served


def sink_of(options, bucket="models", **settings):
    return Sink(Location.of(f"s3://{bucket}", options), Config(chunk_bytes=1000, **settings))


@pytest.mark.parametrize("region", ["eu-west-1", "af-south-1"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_each_rank_finds_the_region_of_a_bucket(aws, region, overwrite):
    aws.region, aws.allows_listing = region, False
    options = aws.options("us-east-1", skip_instance_cache=True)
    with sink_of(options, retries=0) as first, sink_of(options, retries=0) as second:
        upload = first.begin("a b/ü+.pt", len(LARGE), overwrite=overwrite)
        first.commit(upload, write_all(second, upload, LARGE))
    assert contents(aws.folder) == {"a b/ü+.pt": LARGE}


def test_a_directory_bucket(aws):
    with sink_of(aws.options(), "name--use1-az4--x-s3") as sink:
        sink.put("x", DATA)
    assert contents(aws.folder) == {"x": DATA}


def test_credentials_that_expire_between_parts_are_read_again(aws, tmp_path, monkeypatch):
    def log_in(key):
        text = f"[default]\naws_access_key_id={key}\naws_secret_access_key=secret-of-{key}\n"
        (tmp_path / "credentials").write_text(text)

    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    log_in("first")
    with sink_of(aws.options(key=None)) as sink:
        upload = sink.begin("x", len(LARGE))
        aws.expired.add("first")
        log_in("second")
        receipts = write_all(sink, upload, LARGE)
        aws.expired.add("second")
        log_in("third")
        sink.commit(upload, receipts)
    assert contents(aws.folder) == {"x": LARGE}


def test_options_are_taken_as_s3fs_takes_them(aws):
    extra = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "ours", "acl": "private"}
    extra |= {"StorageClass": "STANDARD_IA", "Metadata": {"a": "b"}, "ChecksumAlgorithm": "SHA1"}
    aws.required_headers = {"x-amz-request-payer": "requester"}
    with sink_of(aws.options(s3_additional_kwargs=extra, requester_pays=True)) as sink:
        sink.put("x", DATA)
    [begun] = aws.writes.sent("begin")
    names = ["server-side-encryption", "server-side-encryption-aws-kms-key-id", "acl"]
    names += ["storage-class", "meta-a", "checksum-algorithm"]
    values = ["aws:kms", "ours", "private", "STANDARD_IA", "b", "CRC64NVME"]
    assert [begun.headers[f"x-amz-{name}"] for name in names] == values


def test_a_payload_is_signed_if_that_is_asked_for(aws):
    options = aws.options()
    options["config_kwargs"]["s3"] = {"payload_signing_enabled": True}
    with sink_of(options) as sink:
        sink.put("x", DATA)
    assert aws.writes.sent("part")[0].headers["X-Amz-Content-SHA256"] != "UNSIGNED-PAYLOAD"


@pytest.mark.parametrize("answer", ["ignored", "refused"])
def test_a_look_alike_without_crcs_or_conditions(bucket, answer):
    place, bucket.writes.checksums, bucket.writes.conditions = Place(bucket, "s3"), answer, answer
    bucket.writes.fail("part", "flip")
    with place.sink() as sink:
        first, second = sink.stage("x", LARGE), sink.stage("x", b"second")
        sink.commit(*first)
        with pytest.raises(FileExistsError):
            sink.commit(*second)
    assert place.contents() == {"x": LARGE}


def test_a_conflict_at_the_commit_is_not_tried_again(bucket):
    def conflict(request):
        if request.command == "POST" and "uploadId" in request.query:
            request.refuse(409, "ConditionalRequestConflict")
            return True
        return False

    place, bucket.intercept = Place(bucket, "s3"), conflict
    with place.sink() as sink, pytest.raises(FileExistsError, match="at the same moment"):
        sink.put("x", DATA)
    assert (place.contents(), sink.retries) == ({}, 0)


def test_an_early_success_is_not_believed(bucket):
    def answer_at_once(request):
        if request.command == "PUT":
            bucket.intercept = None
            request.reply(200, "", {"ETag": '"made up"'})
        return request.command == "PUT"

    place, bucket.intercept = Place(bucket, "s3"), answer_at_once
    with Sink(place.location, Config()) as sink:
        sink.put("x", LARGE)
    assert place.contents() == {"x": LARGE}


def test_gcs_composes_many_parts_with_a_token_that_is_revoked(gcs):
    place, gcs.allows_listing = Place(gcs, "gs"), False
    with Sink(place.location, Config(chunk_bytes=50)) as sink:
        upload, receipts = sink.stage("a/x", DATA)
        gcs.token = None
        sink.commit(upload, receipts)
    assert (place.contents(), len(gcs.writes.sent("join"))) == ({"a/x": DATA}, 3)


def test_gcs_bills_the_requester(bucket):
    options = bucket.storage_options("gs") | {"requester_pays": "ours"}
    with Sink(Location.of("gs://bucket/x", options), Config()) as sink:
        sink.put("", DATA)
    assert {request.query["userProject"] for request in bucket.writes.log} == {"ours"}


def test_a_zonal_bucket_is_left_to_gcsfs(bucket):
    bucket.writes.location_type = "zone"
    with Place(bucket, "gs").sink() as sink:
        assert isinstance(sink._uploader, FilesystemUploader)

"""GCS with a login: google-auth's real refresh, against a token server of our own."""

import pytest
import torch
from google.auth import _exponential_backoff
from google.oauth2.credentials import Credentials

import shardload
from integration.support.workers import once_under_way
from shardload import Config
from tests.support import samples
from tests.support.compare import assert_same
from tests.support.gcs import Gcs

STATE = {"w": torch.arange(300_000.0)}
# google-auth tries three times by itself.
OUTAGES = {"none": [], "503": ["temporarily_unavailable"] * 3, "reset": ["reset"]}


@pytest.fixture
def gcs(tmp_path, monkeypatch):
    monkeypatch.setattr(
        _exponential_backoff._BaseExponentialBackoff, "_calculate_jitter", lambda _: 0
    )
    with Gcs(tmp_path) as served:
        served.put("x.pt", STATE)
        yield served


@pytest.mark.parametrize("transport", ["auto", "fsspec"])
@pytest.mark.parametrize("outage", OUTAGES)
def test_the_first_token_outlasts_an_outage(outage, transport, gcs):
    gcs.token_failures = list(OUTAGES[outage])
    assert_same(shardload.load(**gcs.at("x.pt", "gs"), config=Config(transport=transport)), STATE)


@pytest.mark.parametrize("outage", OUTAGES)
def test_a_token_is_refreshed_during_the_load(outage, gcs):
    def revoke():
        gcs.token_failures, gcs.token = list(OUTAGES[outage]), None

    gcs.latency_s, config = 0.03, Config(chunk_bytes="16KiB", concurrency=4)
    loaded = shardload.load(**gcs.at("x.pt", "gs"), config=config, progress=once_under_way(revoke))
    assert_same(loaded, STATE)
    assert gcs.granted == 2  # not one for each reader


def test_a_revoked_login_fails_at_once(gcs):
    gcs.token_failures = ["invalid_grant"] * 2
    with pytest.raises(PermissionError, match=r"x\.pt: access denied.*invalid_grant"):
        shardload.load(**gcs.at("x.pt", "gs"))
    assert len(gcs.token_failures) == 1


def test_a_bare_token_that_is_refused_stays_the_callers(gcs):
    login = Credentials("ya29.bare")
    with pytest.raises(PermissionError):
        shardload.load(
            "gs://bucket/x.pt", storage_options={"token": login, "endpoint_url": gcs.url}
        )
    assert login.token == "ya29.bare"


@pytest.mark.parametrize("form", ['{{"error": {{"message": "{}"}}}}', "{}"], ids=["json", "text"])
def test_the_stores_reason_is_shown_without_the_token(form, gcs):
    def refuse(request):
        reason = f"Bucket is a requester pays bucket; you sent {request.headers['Authorization']}"
        request.reply(400, form.format(reason))
        return True

    gcs.intercept = refuse
    with pytest.raises(shardload.ShardloadError, match=r"requester pays bucket.*Bearer \*\*\*"):
        shardload.load(**gcs.at("x.pt", "gs"))


def test_a_folder_opens_without_the_right_to_list(gcs):
    gcs.allows_listing = False
    samples.write("safetensors-shards", gcs.folder / "run")
    assert_same(shardload.load(**gcs.at("run", "gs")), samples.weights())

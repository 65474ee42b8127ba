from dataclasses import replace

import pytest

from shardload import Config
from shardload._storage.location import Location
from shardload._storage.secrets import unsigned
from shardload._storage.source import Source
from tests.support.bucket import Bucket


def identity(uri, storage_options=None, transport="auto", **changes):
    with Source(Location.of(uri, storage_options), Config(transport=transport)) as source:
        return source.identity(replace(source.stat(source.location.path, 1)[0], **changes))


@pytest.mark.parametrize("transport", ["auto", "fsspec"])
@pytest.mark.parametrize("scheme", ["s3", "gs", "http"])
def test_it_tells_apart_stores_objects_and_versions(scheme, transport, bucket):
    path = bucket.put("a", b"one")
    path.with_name("b").hardlink_to(path)
    with Bucket(bucket.root) as other:
        places = bucket.at("a", scheme), bucket.at("b", scheme), other.at("a", scheme)
        found = [identity(**where, transport=transport) for where in places]
    assert identity(**places[0], transport=transport) == found[0]
    bucket.put("a", b"two")
    assert len({None, *found, identity(**places[0], transport=transport)}) == 5


def test_it_has_no_credentials(bucket):
    bucket.put("a", b"one")
    where = bucket.at("a")
    other = where["storage_options"] | {"key": "other", "secret": "other"}
    assert identity(**where) == identity(where["uri"], other)
    url = bucket.at("a", "http")["uri"]
    assert identity(url + "?Expires=1&Signature=x") == identity(url)
    mine, yours = (identity(url.replace("//", f"//{user}:word@")) for user in ("me", "you"))
    assert mine != yours  # a server may choose the object by who asks
    assert "word" not in repr(mine)


def test_a_query_that_may_name_the_object_stays():
    assert unsigned("http://h/x?X-Amz-Date=1&versionId=2&X-Amz-Signature=3") == (
        "http://h/x?versionId=2"
    )
    assert unsigned("http://h/get?sp=shard-1") == "http://h/get?sp=shard-1"


@pytest.mark.parametrize("version", ["", 'W/"1"', "Wed, 21 Oct 2015 07:28:00 GMT"])
def test_a_weak_version_gives_none(version, bucket):
    bucket.put("a", b"one")
    assert identity(**bucket.at("a", "http"), version=version) is None
    assert identity(**bucket.at("a", "file")) is None

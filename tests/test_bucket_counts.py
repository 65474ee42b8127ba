"""Many tests count the bytes that the bucket has served."""

import time
from urllib.request import urlopen


def test_bytes_that_have_arrived_are_counted_however_slow_the_server(bucket, monkeypatch):
    count = bucket.count
    monkeypatch.setattr(bucket, "count", lambda **amounts: (time.sleep(0.1), count(**amounts)))
    bucket.put("small", bytes(1000))
    with urlopen(bucket.at("small", "http")["uri"]) as answer:
        answer.read()
    assert bucket.take_counts()["bytes"] == 1000


def test_a_client_that_stops_reading_does_not_hold_the_count_up(bucket):
    bucket.put("large", bytes(16 << 20))
    with urlopen(bucket.at("large", "http")["uri"]) as answer:
        answer.read(1)
        first = bucket.take_counts()["bytes"]
        answer.read()
    assert 0 < first < first + bucket.take_counts()["bytes"] == 16 << 20

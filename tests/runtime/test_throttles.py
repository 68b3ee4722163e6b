import pytest

from reconciler.runtime import clock
from reconciler.runtime.throttles import Throttles

NOW = 1_000_000_000  # Sun, 09 Sep 2001 01:46:40 GMT.


@pytest.fixture(autouse=True)
def _frozen(monkeypatch):
    monkeypatch.setattr(clock, "timestamp", lambda: NOW)


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"Retry-After": "120"}, 120),
        (503, {"Retry-After": "Sun, 09 Sep 2001 01:47:40 GMT"}, 60),
        (503, {"Retry-After": "Mon, 01 Jan 1990 00:00:30 GMT", "Date": "Mon, 01 Jan 1990 00:00:00 GMT"}, 30),
        (429, {"Retry-After": "9" * 5000}, 3600),
        (429, {"Retry-After": "soon"}, 5),
        (429, {}, 5),
        (429, {"Retry-After": "0"}, None),
        (503, {}, None),
        (404, {"Retry-After": "120"}, None),
    ],
)
def test_how_long_a_server_is_left_alone(status, headers, seconds):
    throttles = Throttles()
    throttles.note("one", status, headers)
    assert throttles.current("one") == (seconds and (status, NOW + seconds))
    assert throttles.current("another") is None


def test_a_later_answer_does_not_shorten_the_wait():
    throttles = Throttles()
    for seconds in ("120", "1"):
        throttles.note("one", 429, {"Retry-After": seconds})
    assert str(throttles.current("one")) == "answered 429, and gets no request until 01:48:40 UTC"

from datetime import datetime

import pytest

from reconciler.api.config import Schedule
from reconciler.api.rollout import parse_cron
from reconciler.rollout.windows import closure


def schedule(cron, duration="1h", **more):
    spec = {
        "schedule": cron,
        "duration": duration,
        "targets": {"clusters": [{"clusterSelector": {}}]},
        **more,
    }
    return Schedule.model_validate({"metadata": {"name": "nightly"}, "spec": spec})


def at(text):
    return datetime.fromisoformat(text).timestamp()


def open_days(cron):
    """Of the week that starts on Sunday, 3 January 2027."""
    return [day for day in range(3, 10) if not closure([schedule(cron)], at(f"2027-01-0{day}T02:30Z"))[0]]


@pytest.mark.parametrize(
    ("cron", "days"),
    [
        ("0 2 * * 1-5", [4, 5, 6, 7, 8]),
        ("0 2 * * 0", [3]),
        ("0 2 * * 7", [3]),
        ("0 2 * * 5-7", [3, 8, 9]),
        ("0 2 * * SUN-THU", [3, 4, 5, 6, 7]),
        ("0 2 * * fri-mon", [3, 4, 8, 9]),
        ("0 2 * * */2", [3, 5, 7, 9]),
        ("0 2 6 * MON", [4, 6]),  # Either day field suffices.
        ("0 0 2 ? * 1", [3]),  # Quartz counts from Sunday = 1.
        ("0 0 2 ? * 2-6", [4, 5, 6, 7, 8]),
        ("0 0 2 * * ? 2028", []),
    ],
)
def test_days_mean_what_they_do_in_cron_and_quartz(cron, days):
    assert open_days(cron) == days


@pytest.mark.parametrize("cron", ["", "0 2 * *", "61 2 * * *", "0 2 * * 8", "0 0 2 ? * 0", "0 2 * * someday"])
def test_a_bad_expression_is_refused(cron):
    with pytest.raises(ValueError, match="cron expression"):
        parse_cron(cron, "UTC")


def test_a_window_includes_its_start_but_not_its_end_in_its_own_zone():
    berlin = [schedule("0 22 * * *", "4h", location="Europe/Berlin")]
    assert closure(berlin, at("2027-07-01T19:59:59Z")) == (
        "it is outside the window nightly, which next opens 2027-07-01 20:00:00 UTC",
        at("2027-07-01T20:00Z"),
    )
    assert closure(berlin, at("2027-07-01T20:00Z")) == ("", at("2027-07-02T00:00Z"))
    assert closure(berlin, at("2027-07-02T00:00Z"))[0]
    assert closure(berlin, at("2027-01-01T20:30Z"))[0]  # An hour later in winter.


def test_any_window_opens_and_any_freeze_closes():
    windows = [schedule("0 2 * * *"), schedule("0 14 * * *")]
    freeze = schedule("0 0 24 12 *", "72h", freeze=True)
    assert closure([*windows, freeze], at("2027-12-23T14:30Z"))[0] == ""
    assert "freeze nightly lasts until 2027-12-27" in closure([*windows, freeze], at("2027-12-25T14:30Z"))[0]
    assert closure([freeze], at("2027-06-01T00:00Z"))[0] == ""

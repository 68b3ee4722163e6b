import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reconciler.api.durations import parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"), [("0", 0), ("200ms", 0.2), ("1.5h", 5400), (".5m", 30), ("2µs", 2e-6)]
)
def test_units(text, seconds):
    assert parse_duration(text) == pytest.approx(seconds)


@settings(derandomize=True)
@given(st.integers(0, 999), st.integers(0, 999), st.integers(0, 999))
def test_terms_add_up(hours, minutes, seconds):
    assert parse_duration(f"{hours}h{minutes}m{seconds}s") == hours * 3600 + minutes * 60 + seconds


@pytest.mark.parametrize(
    "text", ["", "15", 15, None, "-1s", "1d", "1 s", "1h30", "s", "1e3s", "9" * 400 + "s"]
)
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match="with a unit"):
        parse_duration(text)

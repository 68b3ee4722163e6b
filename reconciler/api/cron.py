"""Cron expressions, classic or Quartz, translated for APScheduler.

APScheduler counts weekdays from Monday, and needs both day fields to match where cron needs either.
"""

import re
from functools import lru_cache
from typing import Any

_DAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
_ADVICE = (
    "should be a cron expression such as '30 1 * * MON-FRI', or with seconds first, '0 30 1 * * MON-FRI'"
)


@lru_cache(maxsize=1024)
def parse_cron(text: str, zone: str) -> Any:
    """An APScheduler trigger. Raises ValueError."""
    from apscheduler.triggers.combining import OrTrigger
    from apscheduler.triggers.cron import CronTrigger

    fields = _SHORTHANDS.get(text.strip(), text).lower().replace("?", "*").split()
    if len(fields) not in (5, 6, 7):
        raise ValueError(_ADVICE)
    quartz = len(fields) > 5
    second, minute, hour, day, month, weekday, year = [*([] if quartz else ["0"]), *fields, "*"][:7]
    common = {
        "second": second,
        "minute": minute,
        "hour": hour,
        "month": month,
        "year": year,
        "timezone": zone,
    }
    try:
        days = [{"day": "last" if day == "l" else day}] if day != "*" else []
        days += [{"day_of_week": _weekdays(weekday, sunday=int(quartz))}] if weekday != "*" else []
        return OrTrigger([CronTrigger(**common, **each) for each in days or [{}]])
    except ValueError:
        raise ValueError(_ADVICE) from None


def _weekdays(field: str, *, sunday: int) -> str:
    """Sunday is 1 in Quartz, and 0 or 7 in cron."""

    def number(word: str) -> int:
        value = _DAYS.index(word) if word in _DAYS else int(word) - sunday
        if not 0 <= value <= 7 - sunday:
            raise ValueError
        return value

    days: list[int] = []
    for part in field.split(","):
        if not (match := re.fullmatch(r"(?:\*|(\w+)(?:-(\w+))?)(?:/([1-7]))?", part)):
            raise ValueError
        first = number(match[1]) if match[1] else 0
        last = number(match[2]) if match[2] else 6 if match[3] or not match[1] else first
        days += range(first, (last if last >= first else last + 7) + 1, int(match[3] or 1))
    return ",".join(sorted({_DAYS[day % 7] for day in days}))

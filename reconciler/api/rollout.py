"""`rolloutStrategy` and `Schedule`: how fast, in what order and when a change may spread."""

import re
from typing import Annotated, Self
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from reconciler.api.cron import parse_cron
from reconciler.api.schema import Seconds, Spec
from reconciler.api.selectors import Criteria


def _amount(value: object) -> object:
    if type(value) is int or (
        isinstance(value, str) and re.fullmatch(r"[1-9][0-9]{0,17}|[0-9]{1,18}(\.[0-9]+)?%", value)
    ):
        return value
    raise ValueError('should be a whole number, or a percentage such as "25%"')


Amount = Annotated[int | str, BeforeValidator(_amount)]


class Partition(Criteria):
    max_unavailable: Amount | None = None
    approval: bool = False  # Before it starts.
    soak: Seconds = 0  # For which it must be healthy before the next starts.
    query: str = ""  # PromQL that must hold meanwhile.


class Strategy(Spec):
    closed = True  # A misspelt gate would be an open one.

    max_unavailable: Amount | None = None
    max_unavailable_partitions: Amount | None = None
    auto_partition_size: Amount | None = None
    auto_partition_threshold: int = 200
    max_new: int = Field(default=50, gt=0)
    partitions: list[Partition] = []
    progress_deadline: Seconds = 0
    auto_rollback: bool = False

    @model_validator(mode="after")
    def _rollback_has_a_deadline(self) -> Self:
        if self.auto_rollback and not self.progress_deadline:
            raise ValueError("should have a progressDeadline, such as 10m, to go with autoRollback")
        return self


def _zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ValueError("should be a time zone such as Europe/Berlin") from None
    return name


def _cron(text: str) -> str:
    parse_cron(text, "UTC")
    return text


class ScheduleTargets(Spec):
    clusters: list[Criteria] = Field(min_length=1)


class ScheduleSpec(Spec):
    closed = True

    schedule: Annotated[str, AfterValidator(_cron)]
    duration: Seconds = Field(gt=0)
    location: Annotated[str, AfterValidator(_zone)] = "UTC"
    freeze: bool = False  # The window forbids changes, rather than being the only time for them.
    targets: ScheduleTargets

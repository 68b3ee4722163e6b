"""Where the outcome of a rollout is announced."""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, model_validator

from reconciler.api.schema import Spec, matching

Event = Literal["deployed", "failed", "waiting", "rolledBack"]
EVENTS: tuple[Event, ...] = get_args(Event)


class NotificationSpec(Spec):
    closed = True  # A misspelt `repos` would announce every repository.

    type: Literal["slack", "webhook", "github", "gitlab"]
    secret_name: str = Field(min_length=1)
    repos: list[str] = []
    events: list[Event] = []
    project: Annotated[str, matching(r"\w[\w.-]*(/\.?\w[\w.-]*)*", "a path such as owner/name")] = ""
    context: str = Field(default="reconciler", min_length=1, max_length=100)

    @property
    def sets_statuses(self) -> bool:
        return self.type in ("github", "gitlab")

    @model_validator(mode="after")
    def _fits_its_type(self) -> Self:
        if self.sets_statuses and self.events:
            raise ValueError("should not list events, because a commit status follows them all")
        if self.project and not self.sets_statuses:
            raise ValueError("should set project only for github and gitlab")
        return self

"""What a chart asks its cluster while it renders, and the answers that it gets.

The ledger keeps the answers. If an object then stops being rendered, the new chart is rendered once more with
the old answers. That shows whether the edit removed the object, or the cluster did.
"""

from collections.abc import Collection, Mapping, Sequence
from http import HTTPStatus

import orjson

from reconciler.kube.client import JSON
from reconciler.model.annotations import REPO_LABEL
from reconciler.model.data import dig, digest
from reconciler.render.job import ANY_API, IS_UPGRADE, KUBE_VERSION, Answer, ClusterView

# A question is an API version such as `apps/v1/Deployment`, the path of a `lookup`, or a name from `job`.
Answers = Mapping[str, str]

PRESENT, ABSENT = "present", "absent"


class AnsweringView:
    """A cluster as one render sees it. The `given` answers take the place of the cluster's own."""

    def __init__(self, cluster: ClusterView, given: Answers) -> None:
        self._cluster, self._given = cluster, given
        self._looked_up: dict[str, str] = {}

    @property
    def version(self) -> str:
        return self._given.get(KUBE_VERSION, self._cluster.version)

    @property
    def api_versions(self) -> Sequence[str]:
        given = {question: answer for question, answer in self._given.items() if _is_api(question)}
        if not given:
            return self._cluster.api_versions
        served = {*self._cluster.api_versions, *(api for api, answer in given.items() if answer == PRESENT)}
        absent = {api for api, answer in given.items() if answer == ABSENT}
        return sorted(api for api in served if api not in absent and api.rpartition("/")[0] not in absent)

    async def get(self, path_and_query: str, accept: str = JSON) -> Answer:
        if self._given.get(path_and_query) == ABSENT:
            return _NOT_FOUND
        answer = await self._cluster.get(path_and_query, accept)
        if answer.status in (HTTPStatus.OK, HTTPStatus.NOT_FOUND):
            self._looked_up[path_and_query] = _gist(answer)
        return answer

    def answers(self, questions: Collection[str], *, upgrade: bool) -> dict[str, str]:
        """To the `questions` that the chart's text asks, and to the lookups that it has made."""
        answers = dict(self._looked_up)
        served = set(self.api_versions) if questions else set()
        for question in questions:
            if question == KUBE_VERSION:
                answers[question] = self.version
            elif question == IS_UPGRADE:
                answers[question] = PRESENT if upgrade else ABSENT
            elif _is_api(question):
                answers[question] = PRESENT if question in served else ABSENT
        return answers


_NOT_FOUND = Answer(
    HTTPStatus.NOT_FOUND,
    JSON,
    orjson.dumps(
        {"kind": "Status", "apiVersion": "v1", "status": "Failure", "reason": "NotFound", "code": 404}
    ),
)


def _is_api(question: str) -> bool:
    return not question.startswith("/") and question not in (ANY_API, IS_UPGRADE, KUBE_VERSION)


def _gist(answer: Answer) -> str:
    """It leaves out what changes by itself, a Secret's data, and the content of what Git deploys."""
    if answer.status == HTTPStatus.NOT_FOUND:
        return ABSENT
    body = orjson.loads(answer.body)
    if "items" in body:
        return digest(sorted(item["metadata"]["name"] for item in body["items"] or () if not _is_ours(item)))
    if body.get("kind") in ("Secret", "APIResourceList") or _is_ours(body):
        return PRESENT
    return digest(body.get("spec"), body.get("data"), dig(body, "metadata", "labels"))


def _is_ours(obj: object) -> bool:
    return dig(obj, "metadata", "labels", REPO_LABEL) is not None


def unanswerable(questions: Collection[str], failing_groups: Collection[str]) -> bool:
    """Whether the chart may ask about an aggregated API that is failing, and so is neither there nor absent."""
    if not failing_groups:
        return False
    return ANY_API in questions or any(_group(question) in failing_groups for question in questions)


def last_known(old: Answers, failing_groups: Collection[str]) -> Answers:
    """The earlier answers about failing APIs, which stand until those can be asked again."""
    return {question: answer for question, answer in old.items() if _group(question) in failing_groups}


def _group(question: str) -> str | None:
    return question.partition("/")[0] if _is_api(question) else None


def changed(old: Answers, new: Answers) -> Answers:
    """The earlier answers to the questions that now get another."""
    return {question: answer for question, answer in old.items() if new.get(question, answer) != answer}


def can_be_given_again(answers: Answers) -> bool:
    """The ledger keeps no object that a `lookup` found, so it can repeat only that there was none."""
    return all(answer == ABSENT for question, answer in answers.items() if question.startswith("/"))

"""Records what a chart asks its cluster while it renders, and the answers that it gets.

The ledger keeps the answers. If an object then stops being rendered, the new chart is rendered once more with the
old answers. That shows whether the edit removed the object, or the cluster did.
"""

from collections.abc import Collection, Mapping, Sequence
from http import HTTPStatus

import orjson

from reconciler.api.annotations import REPO_LABEL
from reconciler.api.data import Object, dig, digest, encode
from reconciler.api.kinds import BUILT_IN_GROUPS
from reconciler.apply.ownership import LAST_APPLIED
from reconciler.kube.client import JSON
from reconciler.render.job import ANY_API, IS_UPGRADE, KUBE_VERSION, Answer, ClusterView

# A question is an API version such as `apps/v1/Deployment`, the path of a `lookup`, or a name from `job`.
Answers = Mapping[str, str]

PRESENT = "present"
ABSENT = "absent"

_LARGEST_COPY_BYTES = 16 * 1024  # A larger answer to a `lookup` is kept as a digest.
_MOST_COPIED_BYTES = 64 * 1024  # This limits all the copies of one render together.
_HIDDEN = "aGlkZGVu"  # "hidden" in base64, in place of each value of a Secret.


class AnsweringView:
    """Shows a cluster to one render, with the `given` answers in place of the cluster's own.

    The view owns the record of that render's lookups. It keeps the first answer to each, within a size limit, and
    never records the values of a Secret.
    """

    def __init__(self, cluster: ClusterView, given: Answers) -> None:
        self._cluster = cluster
        self._given = given
        self._looked_up: dict[str, str] = {}
        self._room = _MOST_COPIED_BYTES

    @property
    def version(self) -> str:
        return self._given.get(KUBE_VERSION, self._cluster.version)

    @property
    def api_versions(self) -> Sequence[str]:
        served = self._cluster.api_versions
        if ANY_API in self._given:
            added = set(self._given[ANY_API].split())
            served = [*added, *(api for api in served if not _is_added(api) or _group_version(api) in added)]
        given = {question: answer for question, answer in self._given.items() if _is_api(question)}
        if not given and served is self._cluster.api_versions:
            return served
        served = [*served, *(api for api, answer in given.items() if answer == PRESENT)]
        absent = {api for api, answer in given.items() if answer == ABSENT}
        return sorted({api for api in served if api not in absent and api.rpartition("/")[0] not in absent})

    async def get(self, path_and_query: str, accept: str = JSON) -> Answer:
        given = self._given.get(path_and_query, "")
        if given == ABSENT:
            return NOT_FOUND
        if _is_copy(given):
            return Answer(HTTPStatus.OK, JSON, given.encode())
        answer = await self._cluster.get(path_and_query, accept)
        if answer.status in (HTTPStatus.OK, HTTPStatus.NOT_FOUND) and path_and_query not in self._looked_up:
            recorded = _recorded_form(answer, min(self._room, _LARGEST_COPY_BYTES))
            self._looked_up[path_and_query] = recorded
            self._room -= len(recorded)
        return answer

    def answers(self, questions: Collection[str], *, upgrade: bool) -> dict[str, str]:
        """Returns the answers to the `questions` in the chart's text, and to the lookups that it has made."""
        answers = dict(self._looked_up)
        served = set(self.api_versions) if questions else set()
        for question in questions:
            if question == KUBE_VERSION:
                answers[question] = self.version
            elif question == IS_UPGRADE:
                answers[question] = PRESENT if upgrade else ABSENT
            elif question == ANY_API:
                added = {_group_version(api) for api in served if _is_added(api)}
                answers[question] = " ".join(sorted(added))
            elif _is_api(question):
                answers[question] = PRESENT if question in served else ABSENT
        return answers


NOT_FOUND = Answer(
    HTTPStatus.NOT_FOUND,
    JSON,
    orjson.dumps(
        {"kind": "Status", "apiVersion": "v1", "status": "Failure", "reason": "NotFound", "code": 404}
    ),
)


def _is_api(question: str) -> bool:
    return not question.startswith("/") and question not in (ANY_API, IS_UPGRADE, KUBE_VERSION)


def _is_added(api: str) -> bool:
    """Returns whether a CRD or an aggregated server brings the API, which can then vanish at any time."""
    group = api.partition("/")[0]
    return "." in group and group not in BUILT_IN_GROUPS


def _group_version(api: str) -> str:
    return "/".join(api.split("/")[:2])


def _recorded_form(answer: Answer, room: int) -> str:
    """Returns a copy that the chart can be given again, or a digest if the copy needs over `room` bytes."""
    if answer.status == HTTPStatus.NOT_FOUND:
        return ABSENT
    body = orjson.loads(answer.body)
    if "metadata" not in body:  # It describes the API, and is no object.
        return PRESENT
    is_secret = body.get("kind") in ("Secret", "SecretList")
    is_list = "items" in body
    items = (body["items"] or []) if is_list else [body]
    objects = [lasting_part(obj, is_secret=is_secret) for obj in items]
    copy = encode(body | {"metadata": {}, "items": objects} if is_list else objects[0])
    if len(copy) <= room:
        return copy.decode()
    # A digest cannot be given again, so it leaves out all that often changes without meaning anything.
    foreign = [obj for obj in objects if dig(obj, "metadata", "labels", REPO_LABEL) is None]
    if is_list:
        return digest(sorted(obj["metadata"]["name"] for obj in foreign))
    return digest([(obj.get("spec"), obj.get("data"), dig(obj, "metadata", "labels")) for obj in foreign])


def lasting_part(obj: Object, *, is_secret: bool) -> Object:
    """Returns the object without the server's bookkeeping and, if it is a Secret, without its values."""
    metadata = {k: v for k, v in obj["metadata"].items() if k not in ("managedFields", "resourceVersion")}
    if annotations := metadata.get("annotations"):
        metadata["annotations"] = {
            key: _HIDDEN if is_secret else value for key, value in annotations.items() if key != LAST_APPLIED
        }
    hidden = {"data": dict.fromkeys(obj["data"], _HIDDEN)} if is_secret and obj.get("data") else {}
    return obj | {"metadata": metadata} | hidden


def _is_copy(answer: str) -> bool:
    return answer.startswith("{")


def unanswerable(questions: Collection[str], failing_groups: Collection[str]) -> bool:
    """Returns whether the chart may ask about a failing aggregated API, which is neither present nor absent."""
    if not failing_groups:
        return False
    return ANY_API in questions or any(_group(question) in failing_groups for question in questions)


def last_known(old: Answers, failing_groups: Collection[str]) -> Answers:
    """Returns the earlier answers about failing APIs, which stand until those APIs can be asked again."""
    return {question: answer for question, answer in old.items() if _group(question) in failing_groups}


def _group(question: str) -> str | None:
    return question.partition("/")[0] if _is_api(question) else None


def changed(old: Answers, new: Answers) -> Answers:
    """Returns the earlier answers to the questions that are now answered differently."""
    return {question: answer for question, answer in old.items() if new.get(question, answer) != answer}


def can_be_given_again(answers: Answers) -> bool:
    """Returns whether every lookup was recorded in full, so that a render can be repeated with the answers."""
    lookups = (answer for question, answer in answers.items() if question.startswith("/"))
    return all(answer == ABSENT or _is_copy(answer) for answer in lookups)

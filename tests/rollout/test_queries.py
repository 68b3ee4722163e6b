"""Which answers of Prometheus open a gate."""

import asyncio
import json

import pytest

from reconciler.api.config import Prometheus
from reconciler.rollout.queries import query_objection
from tests.support.git_servers import HttpServer


def success(kind, result, **more):
    return {"status": "success", "data": {"resultType": kind, "result": result}, **more}


def vector(*values, **more):
    return success("vector", [{"metric": {}, "value": [0, value]} for value in values], **more)


@pytest.fixture
def ask(tmp_path):
    with HttpServer(tmp_path) as server:

        def answer_with(answer, status=200, **settings):
            body = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
            server.intercept = lambda request: (status, {}, body)
            return asyncio.run(query_objection("up", Prometheus(url=server.origin, **settings), {}))

        yield answer_with


@pytest.mark.parametrize(
    "answer",
    [
        vector("1", "-0.5"),
        success("scalar", [0, "1"]),
        vector("1", warnings=[], isPartial=False),
        vector("1", infos=["PromQL info: metric might not be a counter"]),
    ],
)
def test_a_complete_answer_opens_the_gate(ask, answer):
    assert ask(answer) == ""


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (vector("1", warnings=["store eu is down"]), "may be incomplete: store eu is down"),
        (success("scalar", [0, "1"], warnings=[""]), "may be incomplete"),
        (vector("1", isPartial=True), "partial"),
        (vector("1", error="timeout"), "refused it: timeout"),
        (vector("1", status="error"), "refused"),
        (vector(), "no sample"),
        (success("vector", None), "no sample"),
        (vector("1", "0"), "0 or NaN"),
        (vector("-0"), "0 or NaN"),
        (vector("1", "NaN"), "0 or NaN"),
        (vector("1", "+Inf"), "infinity"),
        (success("scalar", [0, "-Inf"]), "infinity"),
        (success("vector", [{"metric": {}, "histogram": [0, {"count": "1"}]}]), "histogram"),
        (success("matrix", [{"values": [[0, "1"]]}]), "not an instant vector"),
        (success("string", [0, "1"]), "not an instant vector"),
        (vector(None), "no usable answer"),
        ({"status": "success"}, "no usable answer"),
        ([], "refused"),
        (b"<html>Sign in</html>", "no usable answer"),
        (json.dumps(vector("1")).encode()[:-1], "no usable answer"),
    ],
)
def test_an_answer_that_is_no_evidence_leaves_it_shut(ask, answer, words):
    assert words in ask(answer)


@pytest.mark.parametrize("status", [206, 302, 400, 422, 503])
def test_only_status_200_counts(ask, status):
    assert ask(vector("1"), status).startswith("Prometheus")


def test_a_missing_secret_leaves_it_shut(ask):
    assert "no Secret absent" in ask(vector("1"), secretName="absent")

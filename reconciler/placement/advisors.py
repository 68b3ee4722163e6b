"""Runs the advisors that need more than names and labels: `cel`, `capacity` and `http`."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence, Set

import aiohttp
import orjson
from yarl import URL

from reconciler.api import limits
from reconciler.api.config import PlacementRule, Ref, SecretData
from reconciler.api.data import Json, Object
from reconciler.api.errors import ReconcilerError
from reconciler.api.placement import Advisor
from reconciler.interpret.cel import program
from reconciler.interpret.operations import InterpreterError
from reconciler.interpret.quantities import parse
from reconciler.placement.bindings import Binding, Candidate
from reconciler.placement.capacity import Capacity
from reconciler.placement.rules import Scores
from reconciler.runtime import http

Capacities = Callable[[Collection[Ref]], Awaitable[Mapping[Ref, Capacity]]]

_MOST_BYTES = 16 * limits.MIB


async def advice(
    rule: PlacementRule,
    candidates: Sequence[Candidate],
    incumbents: Set[Binding],
    secrets: Mapping[str, SecretData],
    capacities: Capacities,
) -> dict[str, Scores]:
    """Returns the scores that each such advisor of the rule gives, by the advisor's name."""
    if not candidates:
        return {}
    answers = {}
    for advisor in rule.spec.advisors:
        try:
            if advisor.kind == "cel":
                answers[advisor.name] = await asyncio.to_thread(by_expression, advisor, candidates)
            elif advisor.kind == "capacity":
                known = await capacities({candidate.binding.cluster for candidate in candidates})
                answers[advisor.name] = by_capacity(advisor, candidates, incumbents, known)
            elif advisor.kind == "http":
                answers[advisor.name] = await _by_service(advisor, rule, candidates, incumbents, secrets)
        except ReconcilerError as error:
            error.args = (f"advisor {advisor.name} failed: {error}",)
            raise
    return answers


def by_expression(advisor: Advisor, candidates: Sequence[Candidate]) -> Scores:
    evaluate = program(advisor.rules.expression)
    scores = {}
    for candidate in candidates:
        try:
            value = evaluate({"metadata": _described(candidate)})
            if value is not False:
                scores[candidate.binding] = 100 if value is True else _score(value)
        except (InterpreterError, ValueError) as error:
            raise ReconcilerError(f"on {candidate.name}: {error}; correct its expression") from None
    return scores


def by_capacity(
    advisor: Advisor, candidates: Sequence[Candidate], incumbents: Set[Binding], known: Mapping[Ref, Capacity]
) -> Scores:
    """Scores each candidate by its free resources, relative to the candidate that has most.

    An incumbent is never refused: its own Pods use the room, and being unreadable is no reason to move.
    """
    minimum = {name: parse(amount).value for name, amount in advisor.rules.minimum.items()}
    resources = list(minimum or ("cpu", "memory"))
    free = {ref: {name: capacity.free(name) for name in resources} for ref, capacity in known.items()}
    most = {name: max((amounts[name] for amounts in free.values()), default=0) or 1 for name in resources}
    scores: dict[Binding, float] = {}
    for binding in (candidate.binding for candidate in candidates):
        amounts = free.get(binding.cluster)
        if amounts and (
            binding in incumbents or all(amounts[name] >= least for name, least in minimum.items())
        ):
            fractions = [float(amounts[name]) / float(most[name]) for name in resources]
            scores[binding] = 100 * sum(fractions) / len(resources)
        elif binding in incumbents:
            scores[binding] = 100
    return scores


async def _by_service(
    advisor: Advisor,
    rule: PlacementRule,
    candidates: Sequence[Candidate],
    incumbents: Set[Binding],
    secrets: Mapping[str, SecretData],
) -> Scores:
    bindings = {candidate.binding.id: candidate.binding for candidate in candidates}
    request = {
        "rule": {"name": rule.name, "namespace": rule.workspace, "replicas": rule.spec.replicas},
        "candidates": [
            {"id": c.binding.id, **_described(c), "chosen": c.binding in incumbents} for c in candidates
        ],
    }
    body = await _post(advisor, request, secrets)
    try:
        listed = orjson.loads(body)["recommendations"]
        if not isinstance(listed, list):
            raise TypeError
        return {bindings[e["id"]]: _score(e.get("score", 100)) for e in listed if e["id"] in bindings}
    except (ValueError, LookupError, TypeError):
        expected = '{"recommendations": [{"id": "...", "score": 0 to 100}]}'
        raise ReconcilerError(f"its answer is not of the form {expected}") from None


async def _post(advisor: Advisor, request: Object, secrets: Mapping[str, SecretData]) -> bytes:
    rules = advisor.rules
    headers = {}
    if rules.secret_name:
        if not (token := secrets.get(rules.secret_name, {}).get("token")):
            raise ReconcilerError(f"there is no Secret {rules.secret_name} with the key token; declare it")
        headers["Authorization"] = f"Bearer {token.decode(errors='replace').strip()}"
    timeout = aiohttp.ClientTimeout(total=rules.timeout)
    try:
        async with (
            http.Session() as session,
            session.request(
                "POST", URL(rules.url), json=request, headers=headers, timeout=timeout
            ) as response,
        ):
            if response.status != 200:
                raise ReconcilerError(f"it answered with status {response.status}")
            return await http.read_at_most(response, _MOST_BYTES)
    except http.TooLarge:
        raise ReconcilerError(f"its answer is over {_MOST_BYTES // limits.MIB} MiB") from None
    except TimeoutError:
        raise ReconcilerError(f"it did not answer within {rules.timeout:g}s") from None
    except (aiohttp.ClientError, ValueError) as error:  # Their messages may quote the URL or the token.
        raise ReconcilerError(f"it cannot be reached ({type(error).__name__})") from None


def _described(candidate: Candidate) -> Object:
    return {"name": candidate.name, "namespace": candidate.namespace, "labels": dict(candidate.labels)}


def _score(value: Json) -> float:
    if type(value) not in (int, float) or not 0 <= value <= 100:
        raise ValueError("the result should be true, false, or a number from 0 to 100")
    return float(value)

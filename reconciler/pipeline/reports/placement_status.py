"""Placement decisions and their reasons, as plain data for the API and the command line."""

from collections.abc import Iterable
from datetime import UTC, datetime

from reconciler.api.data import Object
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.placing.placer import Deliberation
from reconciler.pipeline.repository import Repository
from reconciler.plan.placement.seating import Topic
from reconciler.plan.placement.seats import Assignment, Seat


def describe_placements(engine: Engine) -> list[Object]:
    return [
        _describe(repository, topic, placer.deliberations.get(topic) or Deliberation())
        for repository, placer in engine.placers.items()
        for topic in (repository.revision.questions if repository.revision else ())
        if topic.stage != "spared"
    ]


def _describe(repository: Repository, topic: Topic, deliberation: Deliberation) -> Object:
    revision, verdict = repository.revision, deliberation.verdict
    assert revision
    answer = revision.answers.get(topic) or Assignment()
    return {
        "repo": repository.identity.name,
        "workspace": repository.identity.workspace,
        "rule": topic.name if topic.is_rule else "",
        "bundles": sorted(revision.questions[topic].bundles),
        "decisions": _ids(sorted(answer.chosen)),
        "decidedAtCommit": answer.commit,
        "leaving": _ids(sorted(answer.leaving)),
        "replicas": answer.shares,
        "shortfall": verdict.shortfall,
        "candidates": _ids(verdict.candidates),
        "eliminators": _ids(verdict.eliminators),
        "recommendations": {
            advisor: {seat.id: score for seat, score in scores.items()}
            for advisor, scores in verdict.recommendations.items()
        },
        "reasons": {seat.id: reason for seat, reason in verdict.reasons.items()},
        "commit": deliberation.commit,
        "lastUpdateTime": f"{datetime.fromtimestamp(deliberation.at, UTC):%FT%TZ}" if deliberation.at else "",
        "error": repository.troubles.get(topic, ""),
    }


def _ids(seats: Iterable[Seat]) -> list[str]:
    return [seat.id for seat in seats]

"""Metrics that describe the present state, computed at each scrape."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, get_args

from prometheus_client.core import GaugeMetricFamily

from reconciler.model.fleet import State
from reconciler.pipeline.engine import Engine
from reconciler.pipeline.status import targets

_NAMED_CLUSTERS = 50


def _gauge(name: str, text: str, labels: list[str], values: Mapping[Any, float]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"reconciler_{name}", text, labels=labels)
    for label_values, value in values.items():
        family.add_metric(label_values, value)
    return family


def gauges(engine: Engine, *, config_failed: bool) -> Iterator[GaugeMetricFamily]:
    names = [repository.identity.name for repository in engine.repositories.values()]
    states = Counter[tuple[str, ...]]({(name, state): 0 for name in names for state in get_args(State)})
    held = Counter[tuple[str, ...]]({(name,): 0 for name in names})
    for target in targets(engine):
        states[target.repository.identity.name, target.state] += 1
        held[(target.repository.identity.name,)] += len(target.report.held)
    yield _gauge("targets", "Bundles on clusters, by state.", ["repo", "state"], states)
    yield _gauge("held_objects", "Removals and takeovers that wait for approval.", ["repo"], held)

    failing = {(r.identity.name,): float(bool(r.problems())) for r in engine.repositories.values()}
    yield _gauge("repo_failing", "1 while a repository cannot be fetched or scanned.", ["repo"], failing)
    yield _gauge(
        "config_failing", "1 while the last edit of the configuration is refused.", [], {(): config_failed}
    )

    down = [member.cluster.name for member in engine.members.values() if member.error]
    counts = {("reachable",): len(engine.members) - len(down), ("unreachable",): len(down)}
    yield _gauge("clusters", "Clusters, by whether they answer.", ["state"], counts)
    named: dict[tuple[str, ...], float] = {(name,): 1 for name in islice(down, _NAMED_CLUSTERS)}
    yield _gauge(
        "cluster_unreachable",
        f"1 for each of up to {_NAMED_CLUSTERS} clusters that fail.",
        ["cluster"],
        named,
    )

"""Targeting and choosing among a large fleet. These are pure functions, so no cluster takes part."""

import time
from collections.abc import Callable, Iterator
from statistics import median

from benchmarks.table import Row
from reconciler.api.config import Cluster, ClusterGroup, Configuration, GitRepo
from reconciler.api.fleet import FleetFile
from reconciler.api.placement import PlacementRuleSpec
from reconciler.placement import tenancy
from reconciler.placement.advisors import by_expression
from reconciler.placement.bindings import Binding
from reconciler.placement.options import options_for
from reconciler.placement.rules import decide, eligible, offered
from reconciler.placement.targets import place
from tests.support.documents import by_ref, parsed, resource

_ROUNDS = 3
_REPO = resource(GitRepo, "shop", repo="/shop", targets=[{"clusterGroup": "all"}])


def run(apps: int) -> Iterator[Row]:
    size, count = 10 * apps, max(1, apps // 10)
    labels = (
        {"env": f"env-{n % 3}", "zone": f"zone-{n % 20}", "site": f"site-{n % 500}"} for n in range(size)
    )
    config = Configuration(
        clusters=by_ref(*(resource(Cluster, f"c{n:05}", labels=own) for n, own in enumerate(labels))),
        groups=by_ref(resource(ClusterGroup, "all", selector={})),
    )
    bundles = [_bundle(n) for n in range(count)]
    yield Row(
        f"Targeting {count:,} bundles on {size:,} clusters", _seconds(lambda: _target(config, bundles)), "s"
    )
    measure = f"Choosing {count:,} of {size:,} clusters with veto, cel and spread"
    yield Row(measure, _seconds(lambda: _choose(config, count)), "s")


def _bundle(number: int) -> FleetFile:
    """One selector of each is its own, so that a cache cannot answer for all."""
    selectors = [{"site": f"site-{number}"}, {"env": "env-0"}, {"zone": f"zone-{number % 20}"}]
    customizations = [{"clusterSelector": {"matchLabels": s}, "helm": {"values": s}} for s in selectors]
    return parsed(FleetFile, {"targetCustomizations": customizations})


def _target(config: Configuration, bundles: list[FleetFile]) -> None:
    workspace = tenancy.workspace(config, "default")
    for bundle in bundles:
        placed = place(bundle, _REPO.spec, workspace)
        for applied, _ in placed:
            options_for(bundle, applied, _REPO.spec)
        assert sum(len(clusters) for _, clusters in placed) == len(config.clusters)


def _choose(config: Configuration, count: int) -> None:
    advisors = [
        {"name": "cel", "rules": {"expression": "self.metadata.labels.env == 'env-0' ? 100 : 40"}},
        {"name": "veto", "rules": {"resources": [{"name": f"c{n:05}"} for n in range(3)]}},
        {"name": "spread", "rules": {"label": "zone"}},
    ]
    rule = parsed(PlacementRuleSpec, {"replicas": count, "advisors": advisors})
    found, _ = offered(rule, map(Binding, config.clusters), config, {}, _REPO, trusted=True)
    fit, _ = eligible(rule, found, config, set(), lambda *_: False)
    assert len(decide(rule, fit, set(), {"cel": by_expression(rule.advisors[0], fit)}).decisions) == count


def _seconds(work: Callable[[], None]) -> float:
    times = []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return median(times)

"""Renders a chart again once its `dependsOn` is met, since it may ask for the APIs and objects that brings."""

from collections.abc import Mapping

from reconciler.api.ledger import Entry
from reconciler.converge.bundles.report import Report
from reconciler.converge.site import Site
from reconciler.converge.tenant import Tenant
from reconciler.pipeline.delivery import Delivery
from reconciler.pipeline.revision import Variant
from reconciler.plan.dependencies import names
from reconciler.plan.succession import RENDER_AGAIN


class Dependants:
    def __init__(self, site: Site, deliveries: Mapping[str, Delivery]) -> None:
        self._site, self._deliveries = site, deliveries
        self._asked: dict[tuple[str, str], tuple[str, float]] = {}
        self._awaited: set[tuple[str, str]] = set()

    def reported(self, tenant: Tenant, bundle: str, before: Report | None, after: Report | None) -> None:
        node, entry = (tenant.identity.label, bundle), tenant.ledger.entries.get(bundle)
        if entry and entry.noted(RENDER_AGAIN):
            self._render_again(node, entry)
        if before and after and (before.state, before.degraded) == (after.state, after.degraded):
            return
        on_its_way = False
        if entry and after and after.state not in ("WaitApplied", "ErrApplied"):
            retried = [self._retry(delivery, bundle, entry) for delivery in self._deliveries.values()]
            on_its_way = any(retried) and after.state == "NotReady" and not after.degraded
        self._await(node, on_its_way)

    def _render_again(self, node: tuple[str, str], entry: Entry) -> None:
        """For one that is in the ledger, and whose step holds it back until this is done."""
        delivery, run = self._deliveries.get(node[0]), (entry.run, entry.released_at)
        if delivery and self._asked.get(node) != run:
            self._asked[node] = run
            delivery.wishes.forget(among={node[1]})
            delivery.wake()

    def _retry(self, delivery: Delivery, bundle: str, entry: Entry) -> bool:
        """For those that have not reached the ledger, perhaps because they failed for want of `bundle`."""
        found = []

        def is_due(variant: Variant, outcome: object) -> bool:
            name, needs = variant.bundle.name, variant.bundle.spec.depends_on
            if name == bundle or not any(names(each, bundle, entry.labels) for each in needs):
                return False
            present = delivery.tenant.ledger.entries.get(name)
            if isinstance(outcome, Entry) and present and present.origin.input == outcome.origin.input:
                return False
            if variant.recipe is None or variant.recipe.uses_helm:
                found.append(name)
            return name in found

        delivery.wishes.forget(is_due, delivery.wishes.dependants(bundle))
        if found:
            delivery.wake()
        return bool(found)

    def _await(self, node: tuple[str, str], on_its_way: bool) -> None:
        """Counts as work under way, so that `sync` stays for it as it does for any dependency."""
        if on_its_way != (node in self._awaited):
            self._awaited ^= {node}
            self._site.activity(1 if on_its_way else -1)
        if on_its_way:
            self._site.observer.start_watching()

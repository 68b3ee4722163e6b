"""Holds a bundle back until the bundles that it depends on are in an accepted state on the same cluster."""

from collections.abc import Iterator, Mapping

from reconciler.api.fleet import Dependency, State
from reconciler.api.ledger import Entry
from reconciler.converge.bundles.step import Early
from reconciler.converge.scope import Blocked, Refused
from reconciler.converge.tenant import Tenant
from reconciler.plan.dependencies import find_cycle, names

Node = tuple[Tenant, str]


class Gates:
    def __init__(self, tenants: Mapping[str, Tenant]) -> None:
        self._tenants = tenants
        # Who is waiting, by the name that they wait for; by "" if they wait for a selector.
        self._waiting: dict[str, set[Node]] = {}

    def check(self, tenant: Tenant, bundle: str, entry: Entry) -> Blocked | None:
        for dependency in entry.depends_on if entry.release else ():
            if blocked := self._check((tenant, bundle), dependency):
                self._waiting.setdefault(dependency.name, set()).add((tenant, bundle))
                early = _is_new_chart(tenant, bundle, entry) and not isinstance(blocked, Refused)
                return Early(str(blocked), hopeful=blocked.hopeful) if early else blocked
        return None

    def changed(self, bundle: str | None = None) -> None:
        for name in list(self._waiting) if bundle is None else (bundle, ""):
            for tenant, waiter in self._waiting.pop(name, ()):
                tenant.wake(waiter)

    def _check(self, node: Node, dependency: Dependency) -> Blocked | None:
        found = list(self._matches(node, dependency))
        if not found:
            wanted = f"bundle {dependency.name}" if dependency.name else "a bundle that matches its selector"
            return Blocked(f"it depends on {wanted}, and there is none on this cluster")
        for tenant, name in found:
            state, hopeful = _standing(tenant, name)
            if state in dependency.accepted_states:
                continue
            if cycle := find_cycle(node, self._needs):
                return Refused(
                    f"dependsOn forms a cycle: {' -> '.join(name for _, name in cycle)}; remove one link"
                )
            return Blocked(f"it depends on bundle {name}, which is {state}", hopeful=hopeful)
        return None

    def _matches(self, node: Node, dependency: Dependency) -> Iterator[Node]:
        for tenant in self._tenants.values():
            if tenant.identity.workspace != node[0].identity.workspace:
                continue
            entries, unknown = tenant.ledger.entries, tenant.desired.unknown if tenant.desired else {}
            for name in [dependency.name] if dependency.name else entries:
                entry = entries.get(name)
                if entry and entry.release:
                    # A selector that fits the bundle itself means the others.
                    if names(dependency, name, entry.labels) and (dependency.name or (tenant, name) != node):
                        yield tenant, name
                elif name in unknown:
                    yield tenant, name

    def _needs(self, node: Node) -> Iterator[Node]:
        entry = node[0].ledger.entries.get(node[1])
        return (
            needed for each in (entry.depends_on if entry else ()) for needed in self._matches(node, each)
        )


def _is_new_chart(tenant: Tenant, bundle: str, entry: Entry) -> bool:
    """Only before its very first step. After that, a new render could replace a password that is in use."""
    moved = tenant.desired is None or bundle in tenant.desired.moves
    untouched = bundle in tenant.landing and bundle in tenant.brought and not moved
    return untouched and bool(entry.origin.chart) and entry.event != "rollback"


def _standing(tenant: Tenant, name: str) -> tuple[State, bool]:
    """A bundle's state, and whether waiting for it can help."""
    if tenant.desired and (unknown := tenant.desired.unknown.get(name)):
        if unknown.withheld:
            return "OutOfSync", False
        return ("ErrApplied", False) if unknown.error else ("Pending", True)
    report = tenant.runs[name].report
    return report.state, report.hopeful or (report.state == "NotReady" and not report.degraded)

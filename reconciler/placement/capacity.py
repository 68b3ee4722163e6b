"""Measures a cluster's room: what its ready nodes can allocate, less what Pods have requested."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

from reconciler.api.data import Json, Object, dig
from reconciler.interpret import pods
from reconciler.interpret.quantities import parse
from reconciler.kube.client import Client

Amounts = dict[str, Fraction]

_RUNNING = {"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}


@dataclass(frozen=True, slots=True)
class Node:
    labels: Mapping[str, str]
    taints: list[Object]
    free: Amounts


@dataclass(frozen=True, slots=True)
class Capacity:
    nodes: list[Node]

    def free(self, resource: str) -> Fraction:
        return sum((max(Fraction(), node.free.get(resource, Fraction())) for node in self.nodes), Fraction())

    def room(self, requirements: Object | None) -> int:
        """Returns how many more replicas fit. They are counted node by node, since a Pod cannot span two."""
        needs = _needs(requirements)
        claim = dig(requirements, "nodeClaim") or {}
        usable = (node for node in self.nodes if _admits(node, claim))
        return sum(
            max(0, min(node.free.get(name, 0) // amount for name, amount in needs.items())) for node in usable
        )


async def read_capacity(client: Client) -> Capacity:
    nodes = {}
    async for page in client.pages("/api/v1/nodes", {}):
        for node in filter(_is_schedulable, page["items"]):
            free = defaultdict(Fraction, _amounts(dig(node, "status", "allocatable")))
            taints = [t for t in dig(node, "spec", "taints") or () if t["effect"] != "PreferNoSchedule"]
            nodes[node["metadata"]["name"]] = Node(node["metadata"].get("labels") or {}, taints, free)
    async for page in client.pages("/api/v1/pods", _RUNNING):
        for pod in page["items"]:
            if host := nodes.get(pod["spec"].get("nodeName")):
                for name, amount in _needs(pods.requirements(pod["spec"])).items():
                    host.free[name] -= amount
    return Capacity(list(nodes.values()))


def _is_schedulable(node: Object) -> bool:
    conditions = dig(node, "status", "conditions") or ()
    ready = any(each["type"] == "Ready" and each["status"] == "True" for each in conditions)
    return ready and not dig(node, "spec", "unschedulable")


def _amounts(quantities: Json) -> Amounts:
    return {name: parse(amount).value for name, amount in (quantities or {}).items()}


def _needs(requirements: Object | None) -> Amounts:
    requested = _amounts(dig(requirements, "resourceRequest"))
    return {name: amount for name, amount in requested.items() if amount > 0} | {"pods": Fraction(1)}


def _admits(node: Node, claim: Object) -> bool:
    """Returns whether the node matches a Pod's node selector, and the Pod tolerates the node's taints."""

    def tolerated(taint: Object) -> bool:
        return any(
            all(dig(each, field) in (None, "", taint[field]) for field in ("key", "effect"))
            and (dig(each, "operator") == "Exists" or (dig(each, "value") or "") == taint.get("value", ""))
            for each in claim.get("tolerations") or ()
        )

    selector = claim.get("nodeSelector") or {}
    return selector.items() <= node.labels.items() and all(map(tolerated, node.taints))

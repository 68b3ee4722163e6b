"""Where each configured cluster is, and whether two of them are the same place."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Mapping

from reconciler.kube.kubeconfig import Address, select
from reconciler.model.config import Cluster, Configuration, Ref
from reconciler.model.errors import ReconcilerError, UsageError
from reconciler.pipeline.configuration.inputs import Inputs


def address_of(cluster: Cluster, config: Configuration, inputs: Inputs) -> Address:
    spec = cluster.spec
    if not spec.kube_config_secret:
        default_context = "" if spec.kubeconfig else inputs.context
        return Address(paths=spec.kubeconfig or inputs.kubeconfig, context=spec.context or default_context)
    secret = config.secrets.get(
        (spec.kube_config_secret_namespace or cluster.workspace, spec.kube_config_secret)
    )
    if not (content := secret and secret.values.get("value")):
        problem = f"Cluster {cluster.name} needs the key 'value' of Secret {spec.kube_config_secret}"
        raise UsageError(f"{problem}; add it to the configuration")
    return Address(content=content, context=spec.context)


def _spelt_one_way(server: str) -> str:
    address = re.sub(r":443(?=/|$)", "", server.lower().removeprefix("https://").rstrip("/"))
    return re.sub(r"^(127\.0\.0\.1|\[::1\])(?=[:/]|$)", "localhost", address)


def twins(addresses: Mapping[Ref, Address], config: Configuration) -> dict[Ref, ReconcilerError]:
    """Two Clusters for one server and namespace would share a ledger, and each undo the other's work."""
    places: defaultdict[tuple[str, str], list[Ref]] = defaultdict(list)
    for ref, address in addresses.items() if len(addresses) > 1 else ():
        with contextlib.suppress(ReconcilerError):  # Connecting reports it.
            context = select(address)
            places[
                _spelt_one_way(str(context and context.cluster.get("server"))),
                config.clusters[ref].spec.namespace,
            ].append(ref)
    refusals: dict[Ref, ReconcilerError] = {}
    for refs in (refs for refs in places.values() if len(refs) > 1):
        for ref in refs:
            other = refs[refs[0] == ref][1]
            refusals[ref] = ReconcilerError(
                f"it is the same cluster as {other}; give each its own context or namespace"
            )
    return refusals

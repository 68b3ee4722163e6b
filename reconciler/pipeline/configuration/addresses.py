"""Where each configured cluster is, and whether two of them are the same place."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Mapping

from reconciler.api.config import Cluster, Configuration, Ref
from reconciler.api.data import digest
from reconciler.api.errors import ReconcilerError, UsageError
from reconciler.kube.kubeconfig import Address, select


class Addresses:
    """Finds each Cluster's credentials. `kubeconfig` and `context` are the daemon's own options."""

    def __init__(self, kubeconfig: str, context: str) -> None:
        self._kubeconfig = kubeconfig
        self._context = context
        # The current context of each kubeconfig is read once, so that `kubectl config use-context` moves no
        # cluster, also when that is connected to again.
        self._current_contexts: dict[str, str] = {}

    def of(self, cluster: Cluster, config: Configuration) -> Address:
        spec = cluster.spec
        if not spec.kube_config_secret:
            paths = spec.kubeconfig or self._kubeconfig
            default_context = "" if spec.kubeconfig else self._context
            context = spec.context or default_context or self._current_context(paths)
            return Address(paths=paths, context=context)
        secret = config.secrets.get(
            (spec.kube_config_secret_namespace or cluster.workspace, spec.kube_config_secret)
        )
        if not (content := secret and secret.values.get("value")):
            problem = f"Cluster {cluster.name} needs the key 'value' of Secret {spec.kube_config_secret}"
            raise UsageError(f"{problem}; add it to the configuration")
        return Address(content=content, context=spec.context)

    def _current_context(self, paths: str) -> str:
        if paths not in self._current_contexts:
            self._current_contexts[paths] = ""
            with contextlib.suppress(ReconcilerError):  # Connecting reports it.
                if context := select(Address(paths=paths)):
                    self._current_contexts[paths] = context.name
        return self._current_contexts[paths]


def server_of(address: Address) -> str:
    """The server's address, spelt one way. It is empty for the Pod's own cluster."""
    context = select(address)
    return _spelt_one_way(str(context.cluster.get("server"))) if context else ""


def _spelt_one_way(server: str) -> str:
    address = re.sub(r":443(?=/|$)", "", server.lower().removeprefix("https://").rstrip("/"))
    return re.sub(r"^(127\.0\.0\.1|\[::1\])(?=[:/]|$)", "localhost", address)


def twins(addresses: Mapping[Ref, Address], config: Configuration) -> dict[Ref, ReconcilerError]:
    """The Clusters whose connections are alike in every respect, and which are therefore refused at once.

    An address alone identifies no cluster: a gateway may serve many under one, and a server may have several.
    Other pairs that reach one server meet at its ledger, which lets only one of them write.
    """
    places: defaultdict[str, list[Ref]] = defaultdict(list)
    for ref, address in addresses.items() if len(addresses) > 1 else ():
        with contextlib.suppress(ReconcilerError):  # Connecting reports it.
            context = select(address)
            connection = context and (context.cluster | {"server": server_of(address)}, context.user)
            places[digest(connection, config.clusters[ref].spec.namespace)].append(ref)
    refusals: dict[Ref, ReconcilerError] = {}
    for refs in (refs for refs in places.values() if len(refs) > 1):
        for ref in refs:
            _, other = next(each for each in refs if each != ref)
            refusals[ref] = ReconcilerError(
                f"it is the same cluster as {other}; give each its own context or namespace"
            )
    return refusals

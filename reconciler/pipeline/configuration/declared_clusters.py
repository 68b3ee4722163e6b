"""Keeps a configuration that loses a Cluster, or part of one, from deploying to a cluster that it never named.

What a configuration leaves out falls back to the daemon's own kubeconfig and its current context, or to the
Pod's cluster. That default is only for what was never stated, so each accepted Cluster is remembered in the
record of decisions, which outlasts a restart and is shared by replicas.
"""

from collections.abc import Mapping

from reconciler.api.config import Cluster, ClusterSpec, Configuration
from reconciler.api.data import Json, digest
from reconciler.api.decisions import Subject
from reconciler.api.errors import ReconcilerError, UsageError
from reconciler.pipeline.configuration.addresses import Addresses, server_of
from reconciler.pipeline.decisions import Decisions, cluster_name
from reconciler.sources import urls

_DECLARED = "declared-cluster"
_LOCATING_FIELDS = {"context", "kubeconfig", "kube_config_secret", "kube_config_secret_namespace", "pull"}

Location = Mapping[str, Json]


def location_of(spec: ClusterSpec) -> Location:
    """The fields that say where the cluster is, without those that are left to their defaults."""
    return spec.model_dump(include=_LOCATING_FIELDS, exclude_defaults=True, by_alias=True)


def lost_fields(before: Location, after: Location) -> list[str]:
    """The fields that an edit took away. An edit that adds a field in their place has lost none."""
    if after.keys() - before.keys():
        return []
    return sorted(before.keys() - after.keys())


class DeclaredClusters:
    """The Clusters that one configuration has ever declared, each with its last location."""

    def __init__(self, source: str, paths: tuple[str, ...], decisions: Decisions) -> None:
        # Several configurations may use one state directory.
        self._id = digest(urls.normalise(urls.absolute(source)), sorted(paths))[:16]
        self._decisions = decisions

    def any(self) -> bool:
        return self._decisions.get(Subject(_DECLARED, detail=self._id)) is not None

    def remember(self, config: Configuration) -> None:
        if config.implied_cluster or not config.clusters:
            return
        self._decisions.set(Subject(_DECLARED, detail=self._id), True)
        for cluster in config.clusters.values():
            self._decisions.set(self._subject(cluster), location_of(cluster.spec) or None)

    def check(self, config: Configuration, addresses: Addresses) -> None:
        """Raises UsageError if the loss of a field would send a Cluster's objects to another server."""
        for cluster in config.clusters.values():
            before = self._decisions.get(self._subject(cluster)) or {}
            lost = lost_fields(before, location_of(cluster.spec))
            if lost and not _same_server(cluster, before, config, addresses):
                problem = f"has lost spec.{lost[0]}, and would fall back to another cluster"
                remedy = "put it back, name the new context, or rename the Cluster if the fallback is meant"
                raise UsageError(str(config.error(cluster, problem, remedy)))

    def _subject(self, cluster: Cluster) -> Subject:
        return Subject(_DECLARED, cluster=cluster_name(cluster.ref), detail=self._id)


def _same_server(cluster: Cluster, before: Location, config: Configuration, addresses: Addresses) -> bool:
    earlier = cluster.model_copy(update={"spec": ClusterSpec.model_validate(before)})
    if earlier.spec.pull:
        return False  # Only the daemon inside that cluster knows its server.
    try:
        return server_of(addresses.of(earlier, config)) == server_of(addresses.of(cluster, config))
    except ReconcilerError:
        return False

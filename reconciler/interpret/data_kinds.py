"""Lists the kinds whose deletion destroys what Git cannot bring back: data, or something outside the cluster."""

from collections.abc import Callable
from fnmatch import fnmatchcase

from reconciler.api.data import Object, dig

# Patterns for an API group, and for the kinds in it that always count.
_KINDS = {
    # Clusters and machines
    "cluster.x-k8s.io": "Cluster Machine MachineDeployment MachinePool MachineSet",
    "controlplane.cluster.x-k8s.io": "*ControlPlane",
    "infrastructure.cluster.x-k8s.io": "*Cluster",
    "core.gardener.cloud": "Shoot",
    "hive.openshift.io": "ClusterDeployment",
    "hypershift.openshift.io": "HostedCluster",
    "management.cattle.io": "Cluster",
    "provisioning.cattle.io": "Cluster",
    "kubevirt.io": "VirtualMachine",
    # Cloud resources
    "*.azure.com": "*",
    "*.cnrm.cloud.google.com": "*",
    "*.services.k8s.aws": "*",
    "apiextensions.crossplane.io": "CompositeResourceDefinition",
    # Databases and queues
    "acid.zalan.do": "postgresql",
    "apps.kubeblocks.io": "Cluster",
    "atlas.mongodb.com": "AtlasDeployment AtlasProject",
    "cassandra.datastax.com": "CassandraDatacenter",
    "clickhouse.altinity.com": "ClickHouseInstallation",
    "crdb.cockroachlabs.com": "CrdbCluster",
    "databases.spotahome.com": "RedisFailover",
    "elasticsearch.k8s.elastic.co": "Elasticsearch",
    "k8s.mariadb.com": "MariaDB Database",
    "k8ssandra.io": "K8ssandraCluster",
    "kafka.strimzi.io": "Kafka KafkaNodePool KafkaTopic",
    "kubedb.com": "*",
    "moco.cybozu.com": "MySQLCluster",
    "mongodb.com": "MongoDB",
    "mongodbcommunity.mongodb.com": "MongoDBCommunity",
    "mysql.oracle.com": "InnoDBCluster",
    "opensearch.opster.io": "OpenSearchCluster",
    "*.percona.com": "Percona*",
    "pingcap.com": "TidbCluster",
    "postgres-operator.crunchydata.com": "PostgresCluster",
    "postgresql.cnpg.io": "Cluster Database",
    "rabbitmq.com": "RabbitmqCluster Queue Vhost",
    "redis.redis.opstreelabs.in": "Redis RedisCluster RedisReplication",
    "scylla.scylladb.com": "ScyllaCluster",
    "stackgres.io": "SGCluster SGShardedCluster",
    # Storage
    "cdi.kubevirt.io": "DataVolume",
    "ceph.rook.io": "CephBlockPool CephCluster CephFilesystem CephObjectStore",
    "longhorn.io": "Volume",
    "minio.min.io": "Tenant",
    "objectbucket.io": "ObjectBucketClaim",
    "snapshot.storage.k8s.io": "VolumeSnapshot VolumeSnapshotContent",
    # Other deployment tools, which uninstall what they have deployed
    "helm.cattle.io": "HelmChart",
}
_CROSSPLANE_GROUPS = ("*.crossplane.io", "*.upbound.io")
_CROSSPLANE_FINALIZERS = {
    "finalizer.managedresource.crossplane.io",
    "finalizer.apiextensions.crossplane.io",
    "composite.apiextensions.crossplane.io",
}
_CROSSPLANE_FIELDS = {
    "forProvider",
    "compositionRef",
    "compositionSelector",
    "compositeDeletePolicy",
    "crossplane",
}


def _finalizers(obj: Object) -> list[str]:
    return dig(obj, "metadata", "finalizers") or []


def _application_cascades(obj: Object) -> bool:
    return any(name.startswith("resources-finalizer.argocd.argoproj.io") for name in _finalizers(obj))


def _kustomization_prunes(obj: Object) -> bool:
    if dig(obj, "spec", "suspend"):
        return False
    policy = dig(obj, "spec", "deletionPolicy") or "MirrorPrune"
    return bool(dig(obj, "spec", "prune")) if policy == "MirrorPrune" else policy != "Orphan"


def crossplane_deletes(obj: Object) -> bool:
    """Whether Crossplane deletes an outside resource with the object.

    This is also asked of any kind with no rule, since claims and composite resources are in their authors' own
    API groups, and are known only by their shape.
    """
    spec = obj["spec"] if isinstance(obj.get("spec"), dict) else {}
    if _CROSSPLANE_FINALIZERS.isdisjoint(_finalizers(obj)) and _CROSSPLANE_FIELDS.isdisjoint(spec):
        return False
    policies = spec.get("managementPolicies") or ["*"]
    if "*" not in policies:
        return "Delete" in policies
    return spec.get("deletionPolicy") != "Orphan"


_CONDITIONS: dict[tuple[str, str], Callable[[Object], bool]] = {
    ("argoproj.io", "Application"): _application_cascades,
    ("argoproj.io", "ApplicationSet"): lambda obj: (
        not dig(obj, "spec", "syncPolicy", "preserveResourcesOnDeletion")
    ),
    ("fleet.cattle.io", "GitRepo"): lambda obj: not dig(obj, "spec", "keepResources"),
    ("helm.toolkit.fluxcd.io", "HelmRelease"): lambda obj: not dig(obj, "spec", "suspend"),
    ("infra.contrib.fluxcd.io", "Terraform"): lambda obj: bool(
        dig(obj, "spec", "destroyResourcesOnDeletion")
    ),
    ("kustomize.toolkit.fluxcd.io", "Kustomization"): _kustomization_prunes,
}


def shipped_condition(group: str, kind: str) -> Callable[[Object], bool] | None:
    """Returns the test of whether an object of the kind holds data, or None if the kind is not known to."""
    if condition := _CONDITIONS.get((group, kind)):
        return condition
    for groups, kinds in _KINDS.items():
        if fnmatchcase(group, groups) and any(fnmatchcase(kind, each) for each in kinds.split()):
            return lambda obj: True
    if any(fnmatchcase(group, groups) for groups in _CROSSPLANE_GROUPS):
        return crossplane_deletes
    return None

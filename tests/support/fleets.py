"""Several Clusters, each confined to a namespace of one real server, with health that the test controls."""

import uuid

from reconciler.api.yaml_writer import write_documents
from tests.support import objects


def document(kind, name, labels=None, **spec):
    metadata = {"name": name, **({"labels": labels} if labels else {})}
    return {"apiVersion": "reconciler.gitops/v1", "kind": kind, "metadata": metadata, "spec": spec}


def gated(version, name="app"):
    """A ConfigMap that is healthy while its `healthy` key, which Git does not set, equals its version."""
    check = {"reconciler.gitops/readiness": "self.data.healthy == self.data.version"}
    return objects.config_map(name, annotations=check, version=version)


class Fleet:
    def __init__(self, server, folder, repo, labels):
        self.server, self.repo, self.labels = server, repo, labels
        self.path = folder / "config.yaml"
        prefix = uuid.uuid4().hex[:8]
        self.namespaces = {name: f"{prefix}-{name}" for name in labels}
        self.cluster_specs = {name: {} for name in labels}
        self.repo_spec, self.extra = {}, []
        for namespace in self.namespaces.values():
            server.create(objects.namespace(namespace))
        self.write()

    def write(self):
        documents = [
            document("Cluster", name, labels, namespace=self.namespaces[name], **self.cluster_specs[name])
            for name, labels in self.labels.items()
        ]
        spec = {"repo": self.repo.url, "targets": [{"clusterSelector": {}}], **self.repo_spec}
        draft = self.path.with_suffix(".new")
        draft.write_text(write_documents([*documents, document("GitRepo", "shop", **spec), *self.extra]))
        draft.replace(self.path)

    def get(self, cluster, name="app"):
        return self.server.get("ConfigMap", name, self.namespaces[cluster])

    def versions(self, name="app"):
        return {
            cluster: (self.get(cluster, name) or {}).get("data", {}).get("version") for cluster in self.labels
        }

    def heal(self, version, *clusters, name="app"):
        for cluster in clusters or self.labels:
            self.server.patch("ConfigMap", name, self.namespaces[cluster], {"data": {"healthy": version}})

    def writes(self, mark, cluster):
        return [
            request for request in self.server.writes(mark) if request.namespace == self.namespaces[cluster]
        ]

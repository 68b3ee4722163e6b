"""The smallest valid manifests. Each builder takes `namespace`, `labels` and `annotations`."""

import base64


def manifest(api_version, kind, name, namespace=None, *, labels=None, annotations=None, **fields):
    metadata = {"name": name, "namespace": namespace, "labels": labels, "annotations": annotations}
    metadata = {key: value for key, value in metadata.items() if value}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def config_map(name, namespace=None, *, labels=None, annotations=None, data=None, **more_data):
    data = {**(data or {}), **more_data}
    return manifest("v1", "ConfigMap", name, namespace, labels=labels, annotations=annotations, data=data)


def secret(name, namespace=None, *, labels=None, annotations=None, data=None, **more_data):
    """Values are given as plain text."""
    values = {**(data or {}), **more_data}
    data = {key: base64.b64encode(value.encode()).decode() for key, value in values.items()}
    return manifest("v1", "Secret", name, namespace, labels=labels, annotations=annotations, data=data)


def namespace(name, **metadata):
    return manifest("v1", "Namespace", name, **metadata)


def service_account(name, namespace=None, **metadata):
    return manifest("v1", "ServiceAccount", name, namespace, **metadata)


def deployment(name, namespace=None, *, replicas=1, image="nginx:1.27", container=None, **metadata):
    """`container` adds fields to the one container, named `app`. `replicas=None` leaves the field out."""
    template = {
        "metadata": {"labels": {"app": name}},
        "spec": {"containers": [{"name": "app", "image": image, **(container or {})}]},
    }
    spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
    if replicas is not None:
        spec["replicas"] = replicas
    return manifest("apps/v1", "Deployment", name, namespace, spec=spec, **metadata)


def job(name, namespace=None, *, image="busybox:1.37", **metadata):
    pod = {"restartPolicy": "Never", "containers": [{"name": "app", "image": image}]}
    return manifest("batch/v1", "Job", name, namespace, spec={"template": {"spec": pod}}, **metadata)


def service(name, namespace=None, *, port=80, **metadata):
    spec = {"selector": {"app": name}, "ports": [{"port": port}]}
    return manifest("v1", "Service", name, namespace, spec=spec, **metadata)


def ingress(name, namespace=None, **metadata):
    backend = {"service": {"name": name, "port": {"number": 80}}}
    paths = [{"path": "/", "pathType": "Prefix", "backend": backend}]
    spec = {"rules": [{"host": f"{name}.example.com", "http": {"paths": paths}}]}
    return manifest("networking.k8s.io/v1", "Ingress", name, namespace, spec=spec, **metadata)


def pvc(name, namespace=None, *, size="1Gi", **metadata):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}
    return manifest("v1", "PersistentVolumeClaim", name, namespace, spec=spec, **metadata)


def crd(kind="Widget", group="example.com", *, versions=("v1",), scope="Namespaced", **metadata):
    """A kind that accepts any fields and has a status subresource. The first version is the stored one."""
    plural = f"{kind.lower()}s"
    served = [
        {
            "name": version,
            "served": True,
            "storage": version == versions[0],
            "subresources": {"status": {}},
            "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
        }
        for version in versions
    ]
    spec = {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": served}
    name = f"{plural}.{group}"
    return manifest("apiextensions.k8s.io/v1", "CustomResourceDefinition", name, spec=spec, **metadata)

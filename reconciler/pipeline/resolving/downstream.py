"""`downstreamResources`: Secrets and ConfigMaps of the configuration that go to the cluster with a bundle."""

from collections.abc import Container, Iterator

from reconciler.api.annotations import PREFIX
from reconciler.api.config import Configuration, Ref
from reconciler.api.data import Object
from reconciler.api.errors import InputError
from reconciler.pipeline.revision import Variant


def copies(
    variant: Variant, namespace: str, config: Configuration, own_secrets: Container[Ref]
) -> Iterator[Object]:
    for wanted in variant.options.downstream_resources:
        ref, path = (variant.access.repo.workspace, wanted.name), variant.bundle.options_path
        metadata = {
            "name": wanted.name,
            "namespace": namespace,
            "annotations": {PREFIX + "shared": "true"},
        }
        copy = {"apiVersion": "v1", "metadata": metadata}
        if wanted.kind.lower() == "configmap" and (config_map := config.config_maps.get(ref)):
            yield (
                copy
                | {"kind": "ConfigMap"}
                | config_map.model_dump(include={"data", "binary_data"}, by_alias=True, exclude_defaults=True)
            )
        elif wanted.kind.lower() == "secret" and ref in own_secrets:
            problem = f"downstreamResources names Secret {wanted.name}, one of the daemon's own credentials"
            raise InputError(path, None, problem, remedy="declare a separate Secret for the cluster")
        elif wanted.kind.lower() == "secret" and (secret := config.secrets.get(ref)):
            yield copy | {"kind": "Secret", "type": secret.type, "data": secret.encoded}
        else:
            problem = (
                f"downstreamResources names {wanted.kind} {wanted.name}, which is not in the configuration"
            )
            raise InputError(path, None, problem, remedy=f"declare it in workspace {ref[0]}")

"""Recognises Flux's own installation, which is passed over, and reads the limits that it puts on tenants."""

import posixpath
from collections.abc import Iterable
from dataclasses import dataclass

from reconciler.api.data import Object, dig

# The installation binds these accounts to cluster-admin. Without it, the daemon's own rights take their place.
CONTROLLER_ACCOUNTS = ("kustomize-controller", "helm-controller", "flux-operator")
_ARTIFACTS = (
    "flux2",
    "flux2-sync",
    "flux-manifests",
    "flux-operator",
    "flux-operator-manifests",
    "flux-instance",
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Lockdown:
    default_account: str = ""  # An object that names no account gets the one of this name in its namespace.
    no_cross_namespace_refs: bool = False
    no_remote_bases: bool = False


def is_installation(obj: Object) -> bool:
    """Returns whether `flux install` has written the object. Its Namespace stays, since other objects lie in it."""
    labels = dig(obj, "metadata", "labels")
    is_labelled = dig(labels, "app.kubernetes.io/part-of") == "flux" and dig(
        labels, "app.kubernetes.io/instance"
    )
    return bool(is_labelled) and obj["kind"] != "Namespace"


def installs_flux(name_or_url: object) -> bool:
    """Returns whether a chart, an OCI artifact or a ResourceSet of this name installs Flux."""
    return posixpath.basename(str(name_or_url).rstrip("/")) in _ARTIFACTS


def lockdown_in(objects: Iterable[Object]) -> Lockdown:
    """Reads the flags of the installation's controllers, or the settings of the Flux Operator's FluxInstance."""
    flags: dict[str, str] = {}
    for obj in objects:
        if obj["kind"] == "Deployment" and obj["metadata"]["name"] in CONTROLLER_ACCOUNTS:
            containers = dig(obj, "spec", "template", "spec", "containers")
            arguments = dig(containers[0], "args") if containers and isinstance(containers, list) else None
            for argument in arguments if isinstance(arguments, list) else ():
                flag, _, value = str(argument).partition("=")
                flags[flag] = value or "true"
        elif obj["kind"] == "FluxInstance" and dig(obj, "spec", "cluster", "multitenant"):
            account = dig(obj, "spec", "cluster", "tenantDefaultServiceAccount") or "default"
            return Lockdown(default_account=str(account), no_cross_namespace_refs=True, no_remote_bases=True)
    return Lockdown(
        default_account=flags.get("--default-service-account", ""),
        no_cross_namespace_refs=flags.get("--no-cross-namespace-refs") == "true",
        no_remote_bases=flags.get("--no-remote-bases") == "true",
    )

"""Where the API server differs from the definitions that Kubernetes publishes. Tests hold each table to a real one."""

import re

from reconciler.api.data import Object

# The definitions require these fields, but the server is not seen to refuse an object without them.
NOT_REQUIRED = {
    "CSIDriver": "spec",
    "CSINode": "spec",
    "CSINodeSpec": "drivers",
    "ClusterTrustBundleProjection": "path",
    "ConfigMapNodeConfigSource": "kubeletConfigKey name namespace",
    "ContainerResizePolicy": "resourceName restartPolicy",
    "ContainerRestartRule": "action",
    "ContainerRestartRuleOnExitCodes": "operator",
    "ControllerRevision": "revision",
    "CounterSet": "counters name",
    "CustomResourceDefinitionVersion": "served",
    "DeviceClass": "spec",
    "DeviceCounterConsumption": "counterSet counters",
    "DeviceTaint": "effect key",
    "EndpointSlice": "endpoints",
    "Event": "involvedObject",
    "EventSeries": "count lastObservedTime",
    "FileKeySelector": "key path volumeName",
    "ForZone": "name",
    "GroupSubject": "name",
    "HTTPHeader": "value",
    "HTTPIngressPath": "backend",
    "ISCSIPersistentVolumeSource": "lun",
    "ISCSIVolumeSource": "lun",
    "LimitRangeSpec": "limits",
    "LimitResponse": "type",
    "MutatingWebhook": "clientConfig",
    "OwnerReference": "apiVersion kind name uid",
    "PersistentVolumeClaimTemplate": "spec",
    "PodCertificateProjection": "keyType signerName",
    "PodFailurePolicy": "rules",
    "PodFailurePolicyOnPodConditionsPattern": "status",
    "PreferredSchedulingTerm": "preference",
    "PriorityClass": "value",
    "ResourceClaim": "name spec",
    "ResourceClaimTemplate": "spec",
    "ResourceClaimTemplateSpec": "spec",
    "ResourcePool": "generation",
    "RoleRef": "apiGroup",
    "ScaleIOPersistentVolumeSource": "secretRef",
    "ScaleIOVolumeSource": "secretRef",
    "SelectableField": "jsonPath",
    "ServiceAccountSubject": "name namespace",
    "ServiceReference": "name namespace",
    "SleepAction": "seconds",
    "Sysctl": "value",
    "TokenRequest": "audience",
    "TypedLocalObjectReference": "kind name",
    "UserSubject": "name",
    "ValidatingWebhook": "clientConfig",
    "VolumeAttachmentSpec": "source",
    "WebhookConversion": "conversionReviewVersions",
}
# The definitions leave these optional, but the server refuses an object without them.
ALSO_REQUIRED = {
    "Container": "image",
    "CronJob": "spec",
    "DaemonSet": "spec",
    "Deployment": "spec",
    "Job": "spec",
    "StatefulSet": "spec",
}

_PROTOCOLS = "TCP UDP SCTP"
# The published definitions have no enums. These are the ones that are written often and do not grow.
CHOICES = {
    "Container": {"imagePullPolicy": "Always IfNotPresent Never"},
    "ContainerPort": {"protocol": _PROTOCOLS},
    "CronJobSpec": {"concurrencyPolicy": "Allow Forbid Replace"},
    "DeploymentStrategy": {"type": "Recreate RollingUpdate"},
    "HTTPGetAction": {"scheme": "HTTP HTTPS"},
    "HTTPIngressPath": {"pathType": "Exact Prefix ImplementationSpecific"},
    "NetworkPolicyPort": {"protocol": _PROTOCOLS},
    "NetworkPolicySpec": {"policyTypes": "Ingress Egress"},
    "PersistentVolumeClaimSpec": {"accessModes": "ReadWriteOnce ReadWriteOncePod ReadWriteMany ReadOnlyMany"},
    "PodSpec": {
        "dnsPolicy": "ClusterFirst ClusterFirstWithHostNet Default None",
        "restartPolicy": "Always OnFailure Never",
    },
    "ServicePort": {"protocol": _PROTOCOLS},
    "ServiceSpec": {
        "type": "ClusterIP NodePort LoadBalancer ExternalName",
        "sessionAffinity": "ClientIP None",
    },
    "StatefulSetSpec": {"podManagementPolicy": "OrderedReady Parallel"},
    "StorageClass": {"volumeBindingMode": "Immediate WaitForFirstConsumer"},
    "Toleration": {"effect": "NoSchedule PreferNoSchedule NoExecute"},
    "TopologySpreadConstraint": {"whenUnsatisfiable": "DoNotSchedule ScheduleAnyway"},
}

_UNSTABLE = re.compile(r"\.v\d+(alpha|beta)\d+\.")


def correct(definition: str, schema: Object) -> None:
    """Edits the structural schema of a definition, such as `io.k8s.api.core.v1.Container`."""
    name = definition.rpartition(".")[2]
    properties = schema.get("properties", {})
    required = [*schema.get("required", ()), *ALSO_REQUIRED.get(name, "").split()]
    # A test server does not serve alpha and beta versions, so nothing confirms what those require.
    unconfirmed = required if _UNSTABLE.search(definition) else NOT_REQUIRED.get(name, "").split()
    schema["required"] = [field for field in required if field not in unconfirmed]
    for field, choices in CHOICES.get(name, {}).items():
        node = properties[field]
        node.get("items", node)["enum"] = ["", *choices.split()]  # An empty one gets the default.
    if "env" in properties:  # The applier keeps only the last of a repeated variable.
        properties["env"].pop("x-kubernetes-list-map-keys", None)

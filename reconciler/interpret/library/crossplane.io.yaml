apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: package}
spec:
  target: {apiVersion: pkg.crossplane.io/*, kind: [Provider, Configuration, Function]}
  health:
    - {status: Progressing, condition: Installed=False}
    - {status: Healthy, condition: Healthy}
    - {status: Progressing, condition: Healthy=False}  # Also while its Pod starts.
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: definition}
spec:
  target: {apiVersion: apiextensions.crossplane.io/*, kind: CompositeResourceDefinition}
  health:
    - {status: Healthy, condition: Established}
    - {status: Progressing, condition: Established=False}
---
apiVersion: reconciler.gitops/v1
kind: Interpreter
metadata: {name: managed-resource}
spec:
  target: {apiVersion: "*.io/*", kind: "*"}
  health:
    - {status: Suspended, condition: Synced=False, reason: ReconcilePaused}
    - {status: Degraded, condition: Synced=False}
    - {status: Degraded, condition: LastAsyncOperation=False}
    - {status: Healthy, condition: Ready}
    - {status: Progressing, condition: Ready=False}
    # Compositions, provider settings and the like never get a Ready condition.
    - {status: Healthy, when: "!self.?spec.?forProvider.hasValue()"}
